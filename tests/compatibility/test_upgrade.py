"""Three hosts go from a real install of 0.2.0 through later builds, by the manual's steps.

The tests are one life, in order.
"""

import contextlib
import json
import re

import pytest

from tests.ansible import sources
from tests.ansible.traffic import no_failed_request
from tests.hosts import image, waiting
from tests.hosts.cluster import SHARE
from tests.hosts.deployment import KEY, STATE, Deployment, causes, roles

pytestmark = pytest.mark.hosts

MANUAL = image.CHECKOUT / "docs/upgrading.md"
MANUALS_VERSION = "0.3.0"
DIFFERS = "installed-trtd-differs"
FAULTY = {"id": "faulty", "index": 1, "since": 1790000000.0, "reason": "It fell off the bus."}
# A stand-in for the manual's first two steps. Its environment is shared by the hosts, and sees pip
# and trtd's dependencies in /opt/trtd, so that only trtd is unpacked and compiled.
MAKE_ENVIRONMENT = """
python3 -m venv --without-pip "$1"
ls -d /opt/trtd/lib/python3*/site-packages > "$(ls -d "$1"/lib/python3*/site-packages)/shared.pth"
"$1/bin/python" -m pip install --quiet --no-index --no-deps --ignore-installed "$2"
"""


class Site(Deployment):
    """node1 and node2 have the ranks, and node3 is drained."""

    def __init__(self, cluster, wheel):
        super().__init__(cluster, ranks=2, name="old", drain_delay=None)  # 0.2.0 lacks that key
        self.wheel, self.head = wheel, self.hosts[0]

    def build(self, version, edits=None):
        """Return the path on the hosts of this checkout's wheel, under another number."""
        folder = self.cluster.share / "wheels" / version
        wheel = sources.edited_wheel(self.wheel, folder, edits or {}, version=version)
        return f"{SHARE}/wheels/{version}/{wheel.name}"

    def install(self, version, edits=None):
        env = f"{SHARE}/trtd-{version}"
        self.head.run("sh", "-ec", MAKE_ENVIRONMENT, "sh", env, self.build(version, edits))
        self.put_in_use(version)

    def put_in_use(self, version, hosts=None):
        venv, pip, *steps = steps_under("Install beside the old")
        assert (" -m venv " in venv, "/pip install " in pip) == (True, True)
        script = "\n".join(steps).replace(f"/opt/trtd-{MANUALS_VERSION}", f"{SHARE}/trtd-{version}")
        waiting.for_each(hosts or self.hosts, lambda host: host.run("sh", "-ec", script))

    def restart_daemons(self, *, status):
        [step] = steps_under("Restart the daemons")
        done = self.hosts[1].attempt(*step.replace("mixtral", self.name).split(), "--json")
        assert done.returncode == status, done
        return json.loads(done.stdout)

    def of_members(self, field):
        return [each[field] for each in self.status(self.head)["members"]]

    def metrics(self, host):
        return self.cluster.client.run("curl", "-sS", f"http://{host.name}:8004/metrics")

    def incidents(self):
        return json.loads(self.head.run("trtctl", "incidents", "list", self.name, "--json"))

    @contextlib.contextmanager
    def undisturbed(self):
        before, supervisors = self.status(self.head), self.of_members("supervisor_pid")
        with no_failed_request(self.cluster, before["endpoints"]):
            yield
        after = self.status(self.head)
        for field in ("state", "generation", "ranks", "revision", "last_incident"):
            assert after[field] == before[field]
        assert self.of_members("supervisor_pid") == supervisors


def steps_under(heading):
    """Return the commands of the first block under that heading of the manual."""
    section = MANUAL.read_text(encoding="utf-8").partition(f"## {heading}")[2]
    block = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    return [line.partition(" #")[0].strip() for line in block.splitlines()]


def results(report):
    return [(each["host"], each["result"], each["version"]) for each in report["members"]]


@pytest.fixture(scope="module")
def site(boot_for_module, layers):
    released = image.with_wheel(sources.released(), layers[-1].with_name("released"))
    return Site(boot_for_module(3, layers=released), image.wheel_of(layers))


def test_from_0_2_0_it_costs_one_load_and_all_that_was_stored_stays(site):
    node1, node2, node3 = site.hosts
    # These hosts have no GPU that could fail. 0.2.0 reads this, and writes it anew.
    state = {"version": 1, "incarnation": 1, "memory": {"quarantine": [FAULTY]}}
    node2.write(f"{STATE}/old/node2/state.json", json.dumps(state))
    node2.run("chown", "--recursive", "trtd:", f"{STATE}/old")
    site.systemctl("start")
    node1.run("trtctl", "drain", "node3")
    node2.run("kill", "-KILL", str(site.serving(node1)["ranks"][1]["pid"]))
    before = site.serving(node1, after=1)
    [incident] = site.incidents()["incidents"]
    assert "supervisor_pid" not in before["members"][0]
    files = [host.run("cat", site.spec_path, KEY) for host in site.hosts]
    answer = site.ask(before["endpoints"]["http"])

    site.install("7.0.0")
    refused = node1.attempt("trtctl", "restart-daemon")
    assert (refused.returncode, "runs trtd 0.2.0" in refused.stderr) == (1, True)

    # The drained host goes first, which shows that the two releases hear each other.
    site.systemctl("restart", [node3])
    assert site.serving(node3)["generation"] == before["generation"]
    [refusal] = json.loads(node3.attempt("trtctl", "restart-daemon", "--json").stdout)["findings"]
    assert (refusal["cause"], refusal["where"]) == ("supervisor-missing", "node[1-2]")

    for step in steps_under("From 0.2.0"):
        words = step.replace("mixtral", site.name).split()
        waiting.for_each(site.hosts, lambda host, words=words: host.run(*words))

    after = site.wait_for_roles(node1="head", node2="worker", node3="drained")
    assert (after["state"], after["generation"]) == ("serving", before["generation"] + 1)
    assert (after["revision"], site.ask(after["endpoints"]["http"])) == (before["revision"], answer)
    assert site.of_members("version") == ["7.0.0"] * 3
    assert site.of_members("supervisor_pid") == [
        int(host.property(site.unit, "MainPID")) for host in site.hosts
    ]
    assert site.of_members("quarantine") == [[], [FAULTY], []]
    [kept] = site.incidents()["incidents"]
    assert incident.items() <= kept.items()
    assert [host.run("cat", site.spec_path, KEY) for host in site.hosts] == files
    assert not causes(after) & {"state-damaged", "trtd-version-mismatch", DIFFERS}


def test_a_later_build_takes_over_under_the_ranks(site):
    pids = site.of_members("pid")
    with site.undisturbed():
        site.install("7.1.0")
        site.wait_for_status(site.head, lambda now: DIFFERS in causes(now), "the warning")
        differs = 'trtd_installed_differs{deployment="old"} 1.0'
        waiting.until(lambda: differs in site.metrics(site.head), "the metric")

        report = site.restart_daemons(status=0)

        status = site.status(site.head)
    assert results(report) == [(host, "restarted", "7.1.0") for host in ("node3", "node2", "node1")]
    assert [each["version"] for each in status["members"]] == ["7.1.0"] * 3
    assert all(map(int.__ne__, site.of_members("pid"), pids))
    assert roles(status)["node3"] == "drained"
    assert not causes(status) & {"trtd-version-mismatch", DIFFERS}
    assert 'trtd_version_info{deployment="old",version="7.1.0"} 1.0' in site.metrics(site.head)


def test_a_build_that_cannot_read_the_checkpoint_goes_back_and_versions_mix(site):
    node1, node2, node3 = site.hosts
    edits = {"trtd/_daemon/checkpoint_file.py": ("^VERSION = .*", "VERSION = 1000")}
    head_pid = site.of_members("pid")[0]
    with site.undisturbed():
        site.install("7.2.0", edits)
        site.put_in_use("7.0.0", [node3])

        report = site.restart_daemons(status=1)

    assert results(report) == [
        ("node3", "restarted", "7.0.0"),
        ("node2", "failed", "7.1.0"),
        ("node1", "untouched", "7.1.0"),
    ]
    [failure] = report["findings"]
    assert (failure["cause"], failure["where"]) == ("upgrade-failed", "node2")
    assert "checkpoint" in failure["message"]
    assert site.of_members("version") == ["7.1.0", "7.1.0", "7.0.0"]
    assert site.of_members("pid")[0] == head_pid
    assert "trtd-version-mismatch" in causes(site.status(node1))

    # The old supervisors and daemons can still launch, whatever the link leads to.
    generation = site.status(node1)["generation"]
    node2.run("kill", "-KILL", str(site.status(node1)["ranks"][1]["pid"]))
    site.serving(node1, after=generation)


def test_a_build_that_does_not_start_is_refused_also_when_installed_over_the_old(site):
    site.put_in_use("7.1.0")
    broken = site.build("7.3.0", {"trtd/_daemon/run.py": (r"\A", "import a_missing_module\n")})
    pip = (f"{SHARE}/trtd-7.1.0/bin/python", "-m", "pip", "install", "--no-index", "--no-deps")
    pids = site.of_members("pid")
    with site.undisturbed():
        site.head.run(*pip, broken)
        done = site.head.attempt("trtctl", "restart-daemon")
    assert done.returncode == 1
    assert re.search("error: node3: .* The old trtd, 7.0.0 .*, runs on.", done.stderr)
    assert "No module named 'a_missing_module'" in done.stderr
    assert "Not restarted: node[1-2]." in done.stderr
    assert site.of_members("pid") == pids


def test_the_links_and_a_restart_of_the_daemons_lead_back_to_the_old_build(site):
    with site.undisturbed():
        site.put_in_use("7.0.0")
        report = site.restart_daemons(status=0)
    assert results(report) == [(host, "restarted", "7.0.0") for host in ("node3", "node2", "node1")]
    assert not causes(site.status(site.head)) & {"trtd-version-mismatch", DIFFERS}
