"""The shipped files for Prometheus and Grafana, and what they expect of the servers."""

import json
from dataclasses import dataclass
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
ALERTS, SCRAPE_CONFIG = EXAMPLES / "alerts.yml", EXAMPLES / "prometheus.yml"
PANELS = json.loads((EXAMPLES / "dashboard.json").read_text(encoding="utf-8"))["panels"]

# test_real_prometheus.py finds each of these at the real server.
TRITON_SERIES = [
    ("nv_inference_request_success", {"model": "ensemble"}),
    ("nv_inference_request_failure", {"model": "ensemble", "reason": "CANCELED"}),
    ("nv_inference_request_duration_us", {"model": "ensemble"}),
    ("nv_inference_queue_duration_us", {"model": "ensemble"}),
    ("nv_inference_pending_request_count", {"model": "ensemble"}),
    ("trtd_python_model", {"model": "tensorrt_llm", "count": "errors"}),
]
VLLM_SERIES = [
    ("http_requests_total", {"status": "4xx"}),
    ("vllm:request_success_total", {"finished_reason": "error"}),
    ("vllm:e2e_request_latency_seconds_bucket", {}),
    ("vllm:time_to_first_token_seconds_bucket", {}),
    ("vllm:request_queue_time_seconds_bucket", {}),
    ("vllm:num_requests_waiting", {}),
    ("vllm:num_requests_running", {}),
]
SERVER_SERIES = [
    (name, {"job": "trtd-servers", "deployment": "demo", **labels})
    for name, labels in TRITON_SERIES + VLLM_SERIES
]


@dataclass(frozen=True)
class Query:
    row: str
    panel: str
    legend: str
    expr: str
    is_instant: bool

    def __str__(self):
        return f"{self.row}: {self.panel}: {self.legend}"

    def filled(self, deployment, seconds):
        """With Grafana's variables filled in, for a time range of so many seconds."""
        expr = self.expr.replace("$deployment", deployment).replace("$__range", f"{seconds}s")
        return expr.replace("$__rate_interval", "5s")


def _queries():
    for panel in PANELS:
        if panel["type"] == "row":
            row = panel["title"]
            continue
        for each in panel["targets"]:
            yield Query(row, panel["title"], each["legendFormat"], each["expr"], each["instant"])


QUERIES = list(_queries())
