# Prometheus alert rules for trtd. They expect the two jobs of `trtctl files prometheus.yml`.
# Each `runbook` is a place in trtd's manual.
#
# Each member reports the whole deployment, and one that is cut off knows the least. So these
# rules go by the best-informed member, and fire once for a deployment.

groups:
  - name: trtd
    rules:
      # Raise `for` above your model's load time if a single restart should wake no one.
      # `last_over_time` lets the alert fire even when all of the deployment's daemons are down.
      - alert: TrtdNotServing
        expr: >
          group by (deployment) (last_over_time(trtd_ready[1h]))
          unless on (deployment) trtd_state{state="serving"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.deployment }} is not serving."
          description: "`trtctl status` on any of its hosts says what it waits for."
          runbook: docs/runbooks.md#trtdnotserving

      # A moment of service starts TrtdNotServing's five minutes anew. So this one counts the
      # outages of an hour, planned or not: three of any length, or two that add up to five minutes.
      - alert: TrtdRepeatedOutages
        expr: >
          resets((max by (deployment) (trtd_state{state="serving"}))[1h:15s]) >= 3
          or resets((max by (deployment) (trtd_state{state="serving"}))[1h:15s]) >= 2
          and 15 * count_over_time((max by (deployment) (trtd_state{state="serving"}) == 0)[1h:15s]) >= 300
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.deployment }} has had {{ $value }} outages in an hour."
          description: "`trtctl incidents` has those that a fault caused. The others were planned changes."
          runbook: docs/runbooks.md#trtdrepeatedoutages

      # For Triton, the worst model counts. A Python model's errors are successes to Triton, so trtd
      # counts them. vLLM has sent status 200 before an error in a stream, so its engine counts those.
      - alert: TrtdRequestErrors
        expr: >
          max by (deployment) (
            sum by (deployment, model) (rate(nv_inference_request_failure{job="trtd-servers", reason!="CANCELED"}[5m]))
            / (
              sum by (deployment, model) (rate(nv_inference_request_failure[5m]))
              + sum by (deployment, model) (rate(nv_inference_request_success[5m]))
            ) > 0.05
            or sum by (deployment, model) (rate(trtd_python_model{job="trtd-servers", count="errors"}[5m]))
            / (sum by (deployment, model) (rate(nv_inference_request_success[5m])) > 0) > 0.05
            or sum by (deployment) (rate(http_requests_total{job="trtd-servers", status="5xx"}[5m]))
            / sum by (deployment) (rate(http_requests_total{job="trtd-servers"}[5m])) > 0.05
            or sum by (deployment) (rate(vllm:request_success_total{job="trtd-servers", finished_reason="error"}[5m]))
            / sum by (deployment) (rate(vllm:request_success_total[5m])) > 0.05
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.deployment }} fail."
          description: "`trtctl logs --rank 0` has the server's own log."
          runbook: docs/runbooks.md#trtdrequesterrors

      # Some replicas serve, or TrtdNotServing would fire. A rollout may have one down at a time.
      - alert: TrtdReplicaDown
        expr: >
          max by (deployment) (trtd_replicas_wanted) - (max by (deployment) (trtd_replicas_ready) > 0)
          > max by (deployment) (trtd_rollout_state{state=~"going-on|going-back"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.deployment }} lacks {{ $value }} of its replicas."
          description: "The others serve. `trtctl status` says what each waits for."
          runbook: docs/runbooks.md#trtdreplicadown

      - alert: TrtdNoReadyHead
        expr: >
          sum by (deployment) (trtd_ready) == 0
          and on (deployment) trtd_state{state="serving"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.deployment }} serves, but no member answers that it is ready."
          description: "A load balancer may find no head either. Check the head's health port."
          runbook: docs/runbooks.md#trtdnoreadyhead

      - alert: TrtdSeveralReadyHeads
        expr: sum by (deployment) (trtd_ready) > 1 unless on (deployment) trtd_replicas_wanted
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.deployment }} has {{ $value }} ready heads."
          description: "Its hosts cannot all reach one another. Check the network and the keys."
          runbook: docs/runbooks.md#trtdseveralreadyheads

      # A minute of serving resets trtd_failures, so the second condition catches a slower loop.
      - alert: TrtdRestartLoop
        expr: >
          (
            max by (deployment) (trtd_failures) >= 3
            or max by (deployment) (sum without (cause) (increase(trtd_restarts_total[1h]))) >= 3
          ) unless on (deployment) last_over_time(trtd_replicas_wanted[1h])
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.deployment }} keeps failing."
          description: "`trtctl incidents` has the cause of each failure."
          runbook: docs/runbooks.md#trtdrestartloop

      # The ranks serve on through this, so nothing else would show it.
      - alert: TrtdDaemonRestarted
        expr: increase(trtd_daemon_restarts_total{reason=~"killed|crashed|frozen"}[30m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The daemon of {{ $labels.deployment }} at {{ $labels.instance }} was restarted: {{ $labels.reason }}."
          description: "Its log says why, under `daemon-restarted`."
          runbook: docs/runbooks.md#trtddaemonrestarted

      - alert: TrtdReplicaRestartLoop
        expr: >
          max by (deployment, replica) (trtd_replica_failures) >= 3
          or max by (deployment, replica) (
            sum without (cause) (increase(trtd_replica_restarts_total[1h]))
          ) >= 3
        labels:
          severity: warning
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.deployment }} keeps failing."
          description: "`trtctl incidents --replica {{ $labels.replica }}` has the causes."
          runbook: docs/runbooks.md#trtdreplicarestartloop

      - alert: TrtdMemberAbsent
        expr: min by (deployment) (trtd_members{role="absent"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.deployment }} lacks {{ $value }} of its hosts."
          description: "`trtctl status` names them."
          runbook: docs/runbooks.md#trtdmemberabsent

      # This one stays quiet for a deployment that was never given a spare, or has drained it.
      - alert: TrtdNoSpareLeft
        expr: >
          max by (deployment) (trtd_members{role="spare"}) == 0
          and on (deployment) (
            trtd_members{role=~"absent|waiting"} > 0
            and on (deployment, instance) (trtd_ready == 1 or trtd_leader == 1)
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.deployment }} has no spare left."
          description: "Nothing can replace the next host that fails. `trtctl status` says what the others lack."
          runbook: docs/runbooks.md#trtdnospareleft

      - alert: TrtdSpareUnfit
        expr: max by (deployment) (trtd_findings{cause="spare-unfit"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "A spare of {{ $labels.deployment }} could not take over."
          description: "`trtctl status` names it, and says why."
          runbook: docs/runbooks.md#trtdspareunfit

      - alert: TrtdHostSetAside
        expr: max by (deployment) (trtd_findings{cause="host-set-aside"}) > 0
        labels:
          severity: warning
        annotations:
          summary: "Launches of {{ $labels.deployment }} keep failing on one of its hosts."
          description: "`trtctl status` names it. Once it is repaired, run `trtctl resume` for it."
          runbook: docs/runbooks.md#trtdhostsetaside

      - alert: TrtdRolloutStuck
        expr: max by (deployment) (trtd_rollout_state{state="stuck"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A rollout of {{ $labels.deployment }} is stuck."
          description: "`trtctl status` says what holds it up. It goes on once that is repaired."
          runbook: docs/runbooks.md#trtdrolloutstuck

      - alert: TrtdRolledBack
        expr: >
          max by (deployment) (trtd_findings{cause="reload-rolled-back"}) > 0
          or max by (deployment) (trtd_rolled_back) > 0
        labels:
          severity: warning
        annotations:
          summary: "An update of {{ $labels.deployment }} failed, and was rolled back."
          description: "`trtctl status` says why. The old revision stays until the next reload."
          runbook: docs/runbooks.md#trtdrolledback

      - alert: TrtdGpuInQuarantine
        expr: trtd_gpu_healthy == 0
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.index }} of {{ $labels.instance }} is in quarantine."
          description: "`trtctl quarantine list` says why. Clear it once it is repaired."
          runbook: docs/runbooks.md#trtdgpuinquarantine

      - alert: TrtdStateUnwritable
        expr: max by (deployment) (trtd_findings{cause="state-unwritable"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A host of {{ $labels.deployment }} cannot save its state or logs."
          description: "Serving goes on. `trtctl status` names the folder that is full or read-only."
          runbook: docs/runbooks.md#trtdstateunwritable

      # A drained host may be switched off. Its last scrape gives its name, for up to a week.
      - alert: TrtdDaemonDown
        expr: >
          up{job="trtd"} == 0
          unless on (instance) (
            last_over_time(trtd_host[7d]) and on (deployment, host) trtd_host_drained
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "trtd does not answer at {{ $labels.instance }}."
          description: "Check that host, and `systemctl status 'trtd@*'` on it."
          runbook: docs/runbooks.md#trtddaemondown
