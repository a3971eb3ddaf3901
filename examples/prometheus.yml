# Prometheus for trtd. `trtctl files alerts.yml` prints the rules, which go beside this file.
# The rules and the dashboard expect these two names of jobs.

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Every member's health port, the spares' too.
  - job_name: trtd
    static_configs:
      - targets: [gpu01:8004, gpu02:8004, gpu03:8004, gpu04:8004, gpu05:8004]

  # Triton's or vLLM's own metrics, wherever a replica serves. Each member lists only the servers
  # whose head it is, so name every member here too.
  # Never add trtllm-serve's /metrics: a read removes its records and stalls its streams.
  - job_name: trtd-servers
    http_sd_configs:
      - {url: "http://gpu01:8004/targets", refresh_interval: 15s}
      - {url: "http://gpu02:8004/targets", refresh_interval: 15s}
      - {url: "http://gpu03:8004/targets", refresh_interval: 15s}
      - {url: "http://gpu04:8004/targets", refresh_interval: 15s}
      - {url: "http://gpu05:8004/targets", refresh_interval: 15s}
