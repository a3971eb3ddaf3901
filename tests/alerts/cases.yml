# For `promtool test rules`. Each case names all the alerts that fire, so a stray one fails it too.

rule_files: [../../examples/alerts.yml]

tests:
  - name: a healthy deployment that never had a spare
    interval: 1m
    input_series:
      - {series: 'up{job="trtd", instance="a"}', values: 1x20}
      - {series: 'up{job="other", instance="a"}', values: 0x20}
      - {series: 'trtd_ready{deployment="m", instance="a"}', values: 1x20}
      - {series: 'trtd_ready{deployment="m", instance="b"}', values: 0x20}
      - {series: 'trtd_state{deployment="m", instance="a", state="serving"}', values: 1x20}
      - {series: 'trtd_state{deployment="m", instance="a", state="waiting"}', values: 0x20}
      - {series: 'trtd_members{deployment="m", instance="a", role="worker"}', values: 1x20}
      - {series: 'trtd_members{deployment="m", instance="a", role="spare"}', values: 0x20}
      - {series: 'trtd_members{deployment="m", instance="a", role="absent"}', values: 0x20}
      - {series: 'trtd_failures{deployment="m", instance="a"}', values: 0x20}
      - {series: 'trtd_gpu_healthy{deployment="m", instance="a", index="0"}', values: 1x20}
      - {series: 'trtd_findings{deployment="m", instance="a", cause="other"}', values: 1x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: one short restart, then an outage, beside a deployment that serves
    interval: 1m
    input_series:
      - {series: 'trtd_ready{deployment="m", instance="a"}', values: 1 0 0 0 1x5 0x10}
      - series: 'trtd_state{deployment="m", instance="a", state="serving"}'
        values: 1 0 0 0 1x5 0x10
      - {series: 'trtd_ready{deployment="n", instance="b"}', values: 1x20}
      - {series: 'trtd_state{deployment="n", instance="b", state="serving"}', values: 1x20}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 3m}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TrtdNotServing"}', value: 1}
          - {labels: '{alertname="TrtdRepeatedOutages"}', value: 1}
    alert_rule_test:
      - alertname: TrtdNotServing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {deployment: m, severity: critical}
            exp_annotations:
              summary: m is not serving.
              description: "`trtctl status` on any of its hosts says what it waits for."
              runbook: docs/runbooks.md#trtdnotserving

  - name: every daemon goes
    interval: 1m
    input_series:
      - {series: 'up{job="trtd", instance="a"}', values: 1 1 0x20}
      - {series: 'trtd_ready{deployment="m", instance="a"}', values: 1 1 stale}
      - {series: 'trtd_state{deployment="m", instance="a", state="serving"}', values: 1 1 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 3m}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtdDaemonDown"}', value: 1}
          - {labels: '{alertname="TrtdNotServing"}', value: 1}

  - name: the head serves, but its health port cannot be reached
    interval: 1m
    input_series:
      - {series: 'trtd_ready{deployment="m", instance="a"}', values: 1 stale}
      - {series: 'trtd_ready{deployment="m", instance="b"}', values: 0x20}
      - {series: 'trtd_state{deployment="m", instance="b", state="serving"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="TrtdNoReadyHead"}', value: 1}]

  - name: two gangs serve apart, and then the partition heals
    interval: 1m
    input_series:
      - {series: 'trtd_ready{deployment="m", instance="a"}', values: 1x10 0x10}
      - {series: 'trtd_ready{deployment="m", instance="c"}', values: 1x20}
      - {series: 'trtd_state{deployment="m", instance="c", state="serving"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="TrtdSeveralReadyHeads"}', value: 1}]
      - {expr: *firing, eval_time: 11m}

  - name: failures in a row
    interval: 1m
    input_series:
      - {series: 'trtd_failures{deployment="m", instance="a"}', values: 0 1 2 3 0}
      - {series: 'trtd_failures{deployment="m", instance="b"}', values: 0 1 2 3 0}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m}
      - expr: *firing
        eval_time: 3m
        exp_samples: [{labels: '{alertname="TrtdRestartLoop"}', value: 1}]
      - {expr: *firing, eval_time: 4m}

  - name: a slow loop of mixed causes, each failure of which every member counts
    interval: 5m
    input_series:
      - {series: 'trtd_restarts_total{deployment="m", instance="a", cause="x"}', values: 1x12 2x3 3x3}
      - {series: 'trtd_restarts_total{deployment="m", instance="b", cause="x"}', values: 1x12 2x3 3x3}
      - {series: 'trtd_restarts_total{deployment="m", instance="a", cause="y"}', values: 1x18 2 2}
    promql_expr_test:
      - {expr: *firing, eval_time: 90m}
      - expr: *firing
        eval_time: 100m
        exp_samples: [{labels: '{alertname="TrtdRestartLoop"}', value: 1}]

  - name: of two spares one is cut off, and later neither has a free GPU
    interval: 1m
    input_series:
      - {series: 'trtd_ready{deployment="m", instance="a"}', values: 1x20}
      - {series: 'trtd_state{deployment="m", instance="a", state="serving"}', values: 1x20}
      - {series: 'trtd_members{deployment="m", instance="a", role="absent"}', values: 1x9 0x10}
      - {series: 'trtd_members{deployment="m", instance="a", role="spare"}', values: 1x9 0x10}
      - {series: 'trtd_members{deployment="m", instance="a", role="waiting"}', values: 0x9 2x10}
      - {series: 'trtd_ready{deployment="m", instance="d"}', values: 0x20}
      - {series: 'trtd_state{deployment="m", instance="d", state="serving"}', values: 0x9 1x10}
      - {series: 'trtd_members{deployment="m", instance="d", role="absent"}', values: 3x9 0x10}
      - {series: 'trtd_members{deployment="m", instance="d", role="spare"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 9m
        exp_samples: [{labels: '{alertname="TrtdMemberAbsent"}', value: 1}]
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="TrtdNoSpareLeft"}', value: 1}]
    alert_rule_test:
      - alertname: TrtdMemberAbsent
        eval_time: 9m
        exp_alerts:
          - exp_labels: {deployment: m, severity: warning}
            exp_annotations:
              summary: m lacks 1 of its hosts.
              description: "`trtctl status` names them."
              runbook: docs/runbooks.md#trtdmemberabsent

  - name: the only spare has taken the place of a lost host
    interval: 1m
    input_series:
      - {series: 'trtd_ready{deployment="m", instance="a"}', values: 1x20}
      - {series: 'trtd_state{deployment="m", instance="a", state="serving"}', values: 1x20}
      - {series: 'trtd_members{deployment="m", instance="a", role="absent"}', values: 0 1x20}
      - {series: 'trtd_members{deployment="m", instance="a", role="spare"}', values: 1 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="TrtdMemberAbsent"}', value: 1}
          - {labels: '{alertname="TrtdNoSpareLeft"}', value: 1}

  - name: the only spare is drained and switched off, and much later another host's daemon goes
    interval: 1m
    input_series:
      - {series: 'trtd_ready{deployment="m", instance="a"}', values: 1x200}
      - {series: 'trtd_state{deployment="m", instance="a", state="serving"}', values: 1x200}
      - {series: 'trtd_members{deployment="m", instance="a", role="spare"}', values: 1 0x200}
      - {series: 'trtd_members{deployment="m", instance="a", role="drained"}', values: 0 1x200}
      - {series: 'trtd_host_drained{deployment="m", instance="a", host="B"}', values: _ 1x200}
      - {series: 'up{job="trtd", instance="b"}', values: 1 0x200}
      - {series: 'trtd_host{deployment="m", instance="b", host="B"}', values: 1 stale}
      - {series: 'up{job="trtd", instance="c"}', values: 1x180 0x20}
      - {series: 'trtd_host{deployment="m", instance="c", host="C"}', values: 1x180 stale}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 180m, exp_samples: []}
      - expr: count by (alertname, instance) (ALERTS)
        eval_time: 190m
        exp_samples: [{labels: '{alertname="TrtdDaemonDown", instance="c"}', value: 1}]

  - name: of three replicas all serve, then two, then none, while one member is cut off
    interval: 1m
    input_series:
      - {series: 'trtd_replicas_wanted{deployment="m", instance="a"}', values: 3x30}
      - {series: 'trtd_replicas_ready{deployment="m", instance="a"}', values: 3x9 2x9 0x10}
      - {series: 'trtd_replicas_ready{deployment="m", instance="b"}', values: 1x19 0x10}
      - {series: 'trtd_rollout_state{deployment="m", instance="a", state="going-on"}', values: 0x30}
      - {series: 'trtd_ready{deployment="m", instance="a"}', values: 1x19 0x10}
      - {series: 'trtd_ready{deployment="m", instance="b"}', values: 1x19 0x10}
      - {series: 'trtd_state{deployment="m", instance="a", state="serving"}', values: 1x19 0x10}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 19m
        exp_samples: [{labels: '{alertname="TrtdReplicaDown"}', value: 1}]
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="TrtdNotServing"}', value: 1}]
    alert_rule_test:
      - alertname: TrtdReplicaDown
        eval_time: 19m
        exp_alerts:
          - exp_labels: {deployment: m, severity: warning}
            exp_annotations:
              summary: m lacks 1 of its replicas.
              description: "The others serve. `trtctl status` says what each waits for."
              runbook: docs/runbooks.md#trtdreplicadown

  - name: a rollout has one replica down at a time, then a second fails, and then it is stuck
    interval: 1m
    input_series:
      - {series: 'trtd_replicas_wanted{deployment="m", instance="a"}', values: 3x30}
      - {series: 'trtd_replicas_ready{deployment="m", instance="a"}', values: 2x9 1x9 2x10}
      - series: 'trtd_rollout_state{deployment="m", instance="a", state="going-on"}'
        values: 1x19 0x10
      - {series: 'trtd_rollout_state{deployment="m", instance="a", state="stuck"}', values: 0x19 1x10}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 19m
        exp_samples: [{labels: '{alertname="TrtdReplicaDown"}', value: 1}]
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TrtdReplicaDown"}', value: 1}
          - {labels: '{alertname="TrtdRolloutStuck"}', value: 1}

  - name: a rollout goes back, and a reload ends that
    interval: 1m
    input_series:
      - {series: 'trtd_rolled_back{deployment="m", instance="a"}', values: 0 1 1 0}
      - {series: 'trtd_rolled_back{deployment="m", instance="b"}', values: 0 1 1 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{labels: '{alertname="TrtdRolledBack"}', value: 1}]
      - {expr: *firing, eval_time: 3m}

  - name: three replicas fail once each, and later one of them again and again
    interval: 1m
    input_series:
      - {series: 'trtd_replicas_wanted{deployment="m", instance="a"}', values: 3x20}
      - {series: 'trtd_restarts_total{deployment="m", instance="a"}', values: 0 3x9 4 5 6x9}
      - series: 'trtd_replica_restarts_total{deployment="m", instance="a", replica="1"}'
        values: 0 1x20
      - series: 'trtd_replica_restarts_total{deployment="m", instance="a", replica="2"}'
        values: 0 1x9 2 3 4x9
      - series: 'trtd_replica_restarts_total{deployment="m", instance="a", replica="3"}'
        values: 0 1x20
    promql_expr_test:
      - {expr: ALERTS, eval_time: 9m, exp_samples: []}
      - expr: count by (alertname, replica) (ALERTS)
        eval_time: 20m
        exp_samples: [{labels: '{alertname="TrtdReplicaRestartLoop", replica="2"}', value: 1}]

  - name: a GPU fails
    interval: 1m
    input_series:
      - {series: 'trtd_gpu_healthy{deployment="m", instance="a", index="0"}', values: 1 1}
      - {series: 'trtd_gpu_healthy{deployment="m", instance="a", index="1"}', values: 1 0}
    alert_rule_test:
      - alertname: TrtdGpuInQuarantine
        eval_time: 1m
        exp_alerts:
          - exp_labels: {deployment: m, instance: a, index: "1", severity: warning}
            exp_annotations:
              summary: GPU 1 of a is in quarantine.
              description: "`trtctl quarantine list` says why. Clear it once it is repaired."
              runbook: docs/runbooks.md#trtdgpuinquarantine

  - name: a disk fills, and is cleared
    interval: 1m
    input_series:
      - series: 'trtd_findings{deployment="m", instance="a", cause="state-unwritable"}'
        values: 2x9 stale
      - series: 'trtd_findings{deployment="m", instance="b", cause="state-unwritable"}'
        values: 2x9 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: [{labels: '{alertname="TrtdStateUnwritable"}', value: 1}]
      - {expr: *firing, eval_time: 10m}

  - name: a spare that is unfit for a minute and later for good, a host set aside, and a rollback
    interval: 1m
    input_series:
      - series: 'trtd_findings{deployment="m", instance="a", cause="spare-unfit"}'
        values: 1 stale _x3 1x10
      - {series: 'trtd_findings{deployment="m", instance="a", cause="host-set-aside"}', values: _x9 1x5}
      - series: 'trtd_findings{deployment="m", instance="a", cause="reload-rolled-back"}'
        values: _x9 1x5
    promql_expr_test:
      - {expr: *firing, eval_time: 3m}
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="TrtdSpareUnfit"}', value: 1}]
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="TrtdSpareUnfit"}', value: 1}
          - {labels: '{alertname="TrtdHostSetAside"}', value: 1}
          - {labels: '{alertname="TrtdRolledBack"}', value: 1}

  - name: a daemon is upgraded, and later one freezes
    interval: 1m
    input_series:
      - series: 'trtd_daemon_restarts_total{deployment="m", instance="a", reason="upgrade"}'
        values: 0 1x50
      - series: 'trtd_daemon_restarts_total{deployment="m", instance="a", reason="frozen"}'
        values: 0x5 1x45
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 7m
        exp_samples: [{labels: '{alertname="TrtdDaemonRestarted"}', value: 1}]
      - {expr: *firing, eval_time: 40m}

  - name: outages that are each too short for TrtdNotServing
    interval: 1m
    input_series:
      - series: 'trtd_state{deployment="three", instance="a", state="serving"}'
        values: 1 0 1 0 1 0 1x70
      - series: 'trtd_state{deployment="two-long", instance="a", state="serving"}'
        values: 1 0x3 1 0x2 1x70
      - series: 'trtd_state{deployment="two-short", instance="a", state="serving"}'
        values: 1 0 1 0 1x70
      - series: 'trtd_state{deployment="one-long", instance="a", state="serving"}'
        values: 1 0x9 1x70
      - series: 'trtd_state{deployment="one-member-cut-off", instance="a", state="serving"}'
        values: 1 0 1 0 1 0 1x70
      - series: 'trtd_state{deployment="one-member-cut-off", instance="b", state="serving"}'
        values: 1x80
    promql_expr_test:
      - expr: &outages 'count by (deployment) (ALERTS{alertname="TrtdRepeatedOutages"})'
        eval_time: 15m
        exp_samples:
          - {labels: '{deployment="three"}', value: 1}
          - {labels: '{deployment="two-long"}', value: 1}
      - {expr: *outages, eval_time: 65m}

  - name: requests fail, in each way that a server counts
    interval: 1m
    input_series:
      - {series: 'nv_inference_request_failure{job="trtd-servers", deployment="triton", model="a", reason="BACKEND"}', values: 0+10x20}
      - {series: 'nv_inference_request_success{job="trtd-servers", deployment="triton", model="a"}', values: 0+90x20}
      - {series: 'nv_inference_request_success{job="trtd-servers", deployment="triton", model="b"}', values: 0+900x20}
      - {series: 'trtd_python_model{job="trtd-servers", deployment="python", model="a", count="errors"}', values: 0+10x20}
      - {series: 'nv_inference_request_success{job="trtd-servers", deployment="python", model="a"}', values: 0+100x20}
      - {series: 'http_requests_total{job="trtd-servers", deployment="http", status="5xx"}', values: 0+10x20}
      - {series: 'http_requests_total{job="trtd-servers", deployment="http", status="2xx"}', values: 0+90x20}
      - {series: 'vllm:request_success_total{job="trtd-servers", deployment="engine", finished_reason="error"}', values: 0+10x20}
      - {series: 'vllm:request_success_total{job="trtd-servers", deployment="engine", finished_reason="stop"}', values: 0+90x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: count by (deployment) (ALERTS{alertname="TrtdRequestErrors", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{deployment="triton"}', value: 1}
          - {labels: '{deployment="python"}', value: 1}
          - {labels: '{deployment="http"}', value: 1}
          - {labels: '{deployment="engine"}', value: 1}

  - name: few errors, clients that give up or ask wrongly, no requests, and another job's errors
    interval: 1m
    input_series:
      - {series: 'nv_inference_request_failure{job="trtd-servers", deployment="few", model="a", reason="BACKEND"}', values: 0+4x20}
      - {series: 'nv_inference_request_failure{job="trtd-servers", deployment="few", model="a", reason="CANCELED"}', values: 0+50x20}
      - {series: 'nv_inference_request_success{job="trtd-servers", deployment="few", model="a"}', values: 0+96x20}
      - {series: 'trtd_python_model{job="trtd-servers", deployment="few", model="a", count="errors"}', values: 0+4x20}
      - {series: 'nv_inference_request_failure{job="trtd-servers", deployment="idle", model="a", reason="BACKEND"}', values: 7x20}
      - {series: 'nv_inference_request_success{job="trtd-servers", deployment="idle", model="a"}', values: 7x20}
      - {series: 'http_requests_total{job="trtd-servers", deployment="vllm", status="4xx"}', values: 0+50x20}
      - {series: 'http_requests_total{job="trtd-servers", deployment="vllm", status="5xx"}', values: 0+1x20}
      - {series: 'vllm:request_success_total{job="trtd-servers", deployment="vllm", finished_reason="abort"}', values: 0+50x20}
      - {series: 'http_requests_total{job="other", deployment="shop", status="5xx"}', values: 0+50x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 15m, exp_samples: []}
