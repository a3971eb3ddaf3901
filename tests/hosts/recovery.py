"""A deployment that serves, and what must hold once it has come through a fault."""

import contextlib
import json
import re

from tests.hosts import waiting
from tests.hosts.cluster import SHARE
from tests.hosts.deployment import USER, Deployment, roles, skip_unloading
from tests.supervisor.support import polling

HOST_LOST = "host-lost"
NEVER = 10 * waiting.TIMEOUT  # a timeout that a test cannot outlast

# Every process of a generation has this in its command or environment, and every file in its name.
_MARK = "trtd_[a-z]+_[0-9a-f]+_g([0-9]+)_[0-9a-f]+_"
_FIND_MARKS = f"grep -saoE '{_MARK}' /proc/[0-9]*/cmdline /proc/[0-9]*/environ"
_AGREED = ("state", "generation", "head", "ranks", "members", "failures")


class Service(Deployment):
    """Two ranks on the first two hosts. Any other host is a spare."""

    def __init__(self, cluster, **keys):
        super().__init__(cluster, ranks=2, **keys)
        self.expected = None

    def start(self):
        """Enable and start the units, so that they return with their hosts. Returns the status."""
        skip_unloading(self.hosts)
        self.systemctl("enable")
        self.systemctl("start")
        status = self.one_gang()
        assert placements(status) == ["node1", "node2"]
        self.expected = self.ask(status["endpoints"]["http"])
        assert self.expected
        return status

    def one_gang(self, *, after=0, hosts=None):
        """The status, once these hosts see each other and agree on a generation that serves."""
        hosts = hosts or self.hosts
        names = {host.name for host in hosts}

        def agreed(status):
            present = {host for host, role in roles(status).items() if role != "absent"}
            if (status["state"], present) != ("serving", names) or status["generation"] <= after:
                return False
            others = (self._glance(host) or self.status(host) for host in hosts[1:])
            return all(other[key] == status[key] for other in others for key in _AGREED)

        what = f"{sorted(names)} to agree that a generation after {after} serves"
        return self.wait_for_status(hosts[0], agreed, what)

    def assert_recovered(self, before, *, incidents, hosts=None):
        """A later generation serves. `incidents` are all so far, as (generation, host, cause)."""
        status = self.one_gang(after=before["generation"], hosts=hosts)
        self._assert_sound(status, incidents, hosts or self.hosts)
        return status

    def assert_undisturbed(self, before, *, incidents=(), hosts=None):
        """The very same processes serve."""
        status = self.one_gang(hosts=hosts)
        self._assert_sound(status, incidents, hosts or self.hosts)
        for key in ("generation", "ranks"):
            assert status[key] == before[key], f"{key} was {before[key]}, and is {status[key]}"
        return status

    def _assert_sound(self, status, incidents, hosts):
        assert self.ask(status["endpoints"]["http"]) == self.expected, "The tokens have changed."
        waiting.until(lambda: self.ready(hosts) == [status["head"]], "the head alone to be ready")

        def check(host):
            current = status["generation"] if host.name in placements(status) else None
            self._wait_until_only(current, host)
            listed = [(i["generation"], i["host"], i["cause"]) for i in self.incidents(host)]
            assert listed == list(incidents), f"{host.name} lists {self.incidents(host)}"

        waiting.for_each(hosts, check)
        assert self.status(hosts[0])["generation"] == status["generation"]

    def _wait_until_only(self, generation, host):
        """A host that is not in the new plan need not be clean before that serves."""
        try:
            waiting.until(
                lambda: not self.stray_resources(host, but=generation), f"{host} to be clean"
            )
        except TimeoutError as error:
            found = self.stray_resources(host, but=generation)
            raise TimeoutError(f"{error} The host has {found}") from None

    def stray_resources(self, host, *, but):
        """Processes and shared memory, other than the daemon and what that generation has."""
        processes = host.processes()
        found = host.attempt("sh", "-c", _FIND_MARKS).stdout
        marked = re.findall(rf"/proc/(\d+)/\w+:{_MARK}", found)
        spared = {int(pid) for pid, number in marked if int(number) == but}
        spared.update(self.own_processes(host))
        files = host.run("ls", "--almost-all", "/dev/shm").split()
        return [
            *(
                each.command
                for pid, each in processes.items()
                if each.user == USER and pid not in spared
            ),
            *(name for name in files if f"_g{but}_" not in name),
        ]

    def incidents(self, host):
        return json.loads(host.run("trtctl", "incidents", "list", self.name, "--json"))["incidents"]

    def ready(self, hosts=None):
        """The names of those whose /ready is 200."""
        return [
            host.name
            for host in hosts or self.hosts
            if self.cluster.client.attempt("curl", "-f", f"{host.name}:8004/ready").returncode == 0
        ]

    def kill_rank(self, status, rank):
        placement = status["ranks"][rank]
        self.signal(self.host(placement["host"]), placement["pid"], "KILL")

    @contextlib.contextmanager
    def no_request_fails(self, status):
        """While the block runs, clients ask the model and the head's /ready, with no retries."""
        head = self.host(status["head"])
        with (
            polling(lambda: self.ask(status["endpoints"]["http"]), pause=0.1) as answers,
            polling(lambda: self.ready([head]), pause=0.1) as verdicts,
        ):
            yield
        assert set(answers) == {self.expected}
        assert set(map(tuple, verdicts)) == {(head.name,)}

    @contextlib.contextmanager
    def never_two_generations(self):
        """Samples each host's processes for as long as the block runs."""
        # The shell lists the processes before any is read, so two that are seen did overlap.
        sample = f"echo $({_FIND_MARKS} --no-filename | sort --unique)"
        for host in self.hosts:
            host.start("sh", "-c", f"while sleep 0.1; do {sample}; done >{SHARE}/{host.name}.seen")
        yield
        for host in self.hosts:
            samples = self._fresh_samples(host)
            overlaps = [generations for generations in samples if len(generations) > 1]
            assert not overlaps, f"{host.name} ran {overlaps[0]} at once"
            assert bool(samples[-1]) == (host.name in placements(self.status(host))), host

    def _fresh_samples(self, host):
        def read():
            lines = (self.cluster.share / f"{host.name}.seen").read_text().splitlines()
            # By number and incarnation. MPI's daemon has the head's mark beside its own host's.
            return [set(re.findall(r"_(g\d+_[0-9a-f]+)_", line)) for line in lines]

        so_far = len(read())
        waiting.until(lambda: len(read()) > so_far + 1, f"another sample of {host.name}")
        return read()


def placements(status):
    """Each rank's host."""
    return [rank["host"] for rank in status["ranks"]]
