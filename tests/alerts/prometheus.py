"""A real Prometheus on loopback, with the shipped scrape configuration and rules."""

import contextlib
import json
import subprocess
import time
import urllib.parse
import urllib.request

import yaml

from tests import free_ports
from tests.alerts import shipped
from tests.hosts import waiting

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Prometheus:
    def __init__(self, address):
        self._address, self.started = address, time.time()

    def api(self, route, **parameters):
        url = f"http://{self._address}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
        with _OPENER.open(url, timeout=waiting.TIMEOUT) as response:
            return json.load(response)["data"]

    def is_up(self):
        with contextlib.suppress(OSError):
            return self.api("query", query="1")
        return False

    def now(self, expr):
        return self.api("query", query=expr)["result"]

    def until(self, expr):
        return waiting.until(lambda: self.now(expr), f"Prometheus to have {expr}")

    def panel(self, query, deployment, end):
        """The labels and the numbers of each series that Grafana would get for the run so far."""
        expr = query.filled(deployment, round(end - self.started))
        if query.is_instant:
            found = self.api("query", query=expr, time=end)["result"]
        else:
            found = self.api("query_range", query=expr, start=self.started, end=end, step=1)[
                "result"
            ]
        points = [(each["metric"], each.get("values") or [each["value"]]) for each in found]
        return [(labels, [float(number) for _, number in own]) for labels, own in points]


def scrape_config(members):
    """The shipped one, for these health ports and with intervals of a second."""
    config = yaml.safe_load(shipped.SCRAPE_CONFIG.read_text())
    config["global"] = dict.fromkeys(config["global"], "1s")
    config["rule_files"] = [str(shipped.EXAMPLES / each) for each in config["rule_files"]]
    of_members, of_servers = config["scrape_configs"]
    of_members["static_configs"] = [{"targets": members}]
    url = urllib.parse.urlsplit(of_servers["http_sd_configs"][0]["url"])
    of_servers["http_sd_configs"] = [
        {"url": url._replace(netloc=each).geturl(), "refresh_interval": "1s"} for each in members
    ]
    return config


@contextlib.contextmanager
def running(folder, members):
    """Its data stays in the folder."""
    (folder / "prometheus.yml").write_text(yaml.dump(scrape_config(members)))
    with free_ports.reserved() as port, (folder / "prometheus.log").open("w") as log:
        address = f"127.0.0.1:{port}"
        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command = ["prometheus", *options, f"--web.listen-address={address}"]
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
            try:
                prometheus = Prometheus(address)
                waiting.until(prometheus.is_up, f"Prometheus, whose log is {log.name}")
                yield prometheus
            finally:
                process.terminate()
