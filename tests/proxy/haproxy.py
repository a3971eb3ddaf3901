"""The real HAProxy on loopback, with what `trtctl proxy-config` writes."""

import contextlib
import re
import shutil
import socket
import subprocess

from click.testing import CliRunner

from tests import free_ports
from tests.hosts import needs, waiting
from trtd._cli.trtctl import main as trtctl

ADDRESS = "127.0.0.1"


def program():
    found = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin:/usr/local/sbin")
    if not found:
        needs.skip_outside_ci("This needs haproxy, which `make test` installs for root.")
    return found


def proxy_config(*words):
    return CliRunner().invoke(trtctl, ["proxy-config", *map(str, words)], catch_exceptions=False)


def _is_open(port):
    with socket.socket() as client:
        return client.connect_ex((ADDRESS, port)) == 0


class Haproxy:
    """`http`, `grpc` and `metrics` are its addresses, as ADDRESS:PORT."""

    def __init__(self, spec, base, *options):
        self.http, self.grpc, self.metrics = (f"{ADDRESS}:{base + each}" for each in range(3))
        self._log = spec.with_name(f"haproxy-{base}.out")
        addresses = ("--http", self.http, "--grpc", self.grpc, "--metrics", self.metrics)
        written = proxy_config(spec, *addresses, *options)
        assert written.exit_code == 0, written.output
        config = spec.with_name(f"haproxy-{base}.cfg")
        config.write_text(written.stdout)
        self._ports = list(map(int, re.findall(rf"bind {ADDRESS}:(\d+)", written.stdout)))
        section = re.search(r"^backend http\n(?: .*\n)+", written.stdout, re.MULTILINE)[0]
        self._servers = re.findall(r"server (\S+:\d+) ", section)
        with self._log.open("ab") as log:
            command = [program(), "-db", "-f", config]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def listens(self):
        assert self.process.poll() is None, self.log()
        return all(map(_is_open, self._ports))

    def log(self):
        return self._log.read_text(errors="replace")

    def changes(self, protocol="http"):
        """Each time that a server went up or down, as (HOST:PORT, whether it is up)."""
        found = re.findall(rf"^Server {protocol}/(\S+:\d+) is (UP|DOWN)", self.log(), re.MULTILINE)
        return [(server, state == "UP") for server, state in found]

    def serving(self):
        """Each HOST:PORT that gets HTTP requests. At its start it takes all to be up."""
        known = dict(self.changes())
        return {server for server in self._servers if known.get(server, True)}

    def never_down(self):
        """Each HOST:PORT that no check has yet found to be down."""
        return set(self._servers) - set(re.findall(r"Server http/(\S+) is DOWN", self.log()))

    def troubles(self):
        """The last lines of its log, without the requests that succeeded at the first try."""
        plain = re.compile(r" 200 \d+ - - ---- \d+/\d+/\d+/\d+/0 |^\[|^backend |^Server (?!http/)")
        return "\n".join([line for line in self.log().splitlines() if not plain.search(line)][-60:])


@contextlib.contextmanager
def running(spec, *options):
    """HAProxy for that spec, once it listens. The options are those of `proxy-config`."""
    with free_ports.reserved() as base:
        proxy = Haproxy(spec, base, *options)
        try:
            waiting.until(proxy.listens, "HAProxy to listen")
            yield proxy
        finally:
            proxy.process.kill()
            proxy.process.wait()
            print(proxy.troubles())  # noqa: T201 - pytest shows it at a failure
