"""From `systemctl start trtd@demo` to a token and back, on hosts with their own systemd."""

from pathlib import PurePath

import pytest

from tests.hosts import image, mpi5, waiting
from tests.hosts.deployment import KEY, USER, Deployment, causes, finish, roles, skip_unloading
from trtd._spec.hostlist import fold

pytestmark = pytest.mark.hosts

PROMPTS = ("Once upon a time", "Hello")
WRONG_KEY = "mesh-key-mismatch"
AGREED = ("state", "generation", "head", "endpoints", "ranks", "members")


def boot_with_mpi(boot, major):
    """Three hosts, and the spec's keys for that Open MPI."""
    if major == 4:
        return boot(3), {}
    cluster = boot(3, read_only=[(mpi5.prefix(seen_at=image.MPI5), image.MPI5)])
    # Left to themselves, the ranks would load Debian's libmpi.
    env = {"LD_LIBRARY_PATH": f"{image.MPI5}/lib"}
    return cluster, {"mpirun": f"{image.MPI5}/bin/mpirun", "env": env}


def answers_of_one_rank(cluster, keys):
    [*_, host] = cluster.hosts
    single = Deployment(cluster, name="single", ranks=1, hosts=[host], **keys)
    skip_unloading([host])  # not the first, which will be the head of three
    single.systemctl("start")
    answers = [single.ask(f"{host.name}:8000", prompt) for prompt in PROMPTS]
    single.systemctl("stop")
    single.assert_stopped_cleanly()
    assert len(set(answers)) == len(PROMPTS)
    return answers


@pytest.fixture(scope="module")
def known_answers():
    """Those of one rank, by Open MPI's major version."""
    return {}


def wait_until_it_names(demo, host, awaited):
    words = f"Waiting for {fold([each.name for each in awaited])}"
    waiting.until(lambda: words in demo.status_line(host), f"{host.name} to say '{words}'")


def agreed_status(demo):
    """A member hears of a change a moment after the head."""

    def agreed():
        statuses = [demo.status(host) for host in demo.hosts]
        first, *others = ({key: status[key] for key in AGREED} for status in statuses)
        return all(other == first for other in others) and first

    return waiting.until(agreed, "every host to give the same status")


def assert_confined(demo, host, rank_pid):
    processes = host.processes()
    assert "tritonserver" in processes[rank_pid].command
    in_unit = {pid for pid, process in processes.items() if process.unit == demo.unit}
    of_user = {pid for pid, process in processes.items() if process.user == USER}
    assert rank_pid in in_unit
    assert in_unit == of_user
    programs = {PurePath(process.command.split()[0]).name for process in processes.values()}
    assert not programs & {"ssh", "sshd", "sshd:"}


def mpi_libraries(host):
    """The libmpi of each process that runs the model."""
    stubs = host.run("pgrep", "--full", "triton_python_backend_stub").split()
    maps = host.run("cat", *(f"/proc/{pid}/maps" for pid in stubs)).splitlines()
    return {PurePath(line.split()[-1]) for line in maps if "/libmpi.so" in line}


@pytest.mark.parametrize(
    ("major", "order"),
    [(4, "node1 node2 node3"), (4, "node3 node2 node1"), (5, "node3 node1 node2")],
)
def test_three_hosts_serve_in_any_start_order_and_leave_nothing(boot, known_answers, major, order):
    cluster, keys = boot_with_mpi(boot, major)
    if major not in known_answers:
        known_answers[major] = answers_of_one_rank(cluster, keys)
    expected = known_answers[major]
    demo = Deployment(cluster, **keys)
    *early, late = map(demo.host, order.split())

    starts = []
    for number, host in enumerate(early, 1):
        starts.append(demo.begin("start", host))
        for started in early[:number]:
            wait_until_it_names(demo, started, [h for h in demo.hosts if h not in early[:number]])
    assert [start.poll() for start in starts] == [None, None]
    assert demo.status(early[0])["state"] == "waiting"

    starts.append(demo.begin("start", late))
    waiting.until(lambda: any(start.poll() is not None for start in starts), "a start to return")
    assert [demo.ask("node1:8000", prompt) for prompt in PROMPTS] == expected
    finish(starts)

    status = agreed_status(demo)
    assert (status["state"], status["head"]) == ("serving", "node1")
    assert demo.ask(status["endpoints"]["http"], PROMPTS[0]) == expected[0]
    assert roles(status) == {"node1": "head", "node2": "worker", "node3": "worker"}
    for number, host in enumerate(demo.hosts):
        rank, member = status["ranks"][number], status["members"][number]
        assert (rank["rank"], rank["host"]) == (number, host.name)
        assert member["supervisor_pid"] == int(host.property(demo.unit, "MainPID"))
        assert_confined(demo, host, rank["pid"])
        (library,) = mpi_libraries(host)
        assert library.is_relative_to(image.MPI5) == (major == 5)
        assert host.property(demo.unit, "NRestarts") == "0"
        assert demo.leftovers(host)

    demo.systemctl("stop")
    demo.assert_stopped_cleanly()


@pytest.mark.parametrize("stranger_name", ["node1", "node2"])
def test_a_member_with_a_wrong_key_is_kept_out_and_both_sides_say_why(boot, stranger_name):
    demo = Deployment(boot(3), ranks=2, gather_timeout=0)
    stranger = demo.host(stranger_name)
    head, worker = (host for host in demo.hosts if host is not stranger)
    stranger.run("trtctl", "keygen", "--force")
    start = demo.begin("start", stranger)
    demo.systemctl("start", [head, worker])

    for host in demo.hosts:
        demo.wait_for_status(host, lambda s: WRONG_KEY in causes(s), "the wrong key")
        assert WRONG_KEY in host.attempt("trtctl", "status").stdout
        waiting.until(lambda h=host: WRONG_KEY in demo.journal(h), f"{host.name} to log the key")
    status = demo.serving(head)
    assert roles(status) == {head.name: "head", worker.name: "worker", stranger.name: "absent"}
    assert demo.ask(status["endpoints"]["http"])
    assert demo.status(stranger)["state"] == "waiting"
    assert start.poll() is None

    demo.systemctl("stop", [stranger])
    stranger.run("tee", KEY, stdin=head.run("cat", KEY))
    demo.systemctl("start", [stranger])
    repaired = demo.wait_for_status(head, lambda s: roles(s)[stranger.name] == "spare", "a spare")
    assert WRONG_KEY not in causes(repaired)
    assert repaired["ranks"] == status["ranks"]


def test_an_enabled_unit_whose_peers_are_down_does_not_hold_up_the_boot(boot):
    demo = Deployment(boot(3))
    first, *peers = demo.hosts
    demo.systemctl("enable")
    demo.cluster.power_off()

    first.power_on()
    wait_until_it_names(demo, first, peers)
    assert first.property(demo.unit, "ActiveState") == "activating"
    assert first.run("systemctl", "is-active", "multi-user.target", "default.target").split() == [
        "active",
        "active",
    ]

    for peer in peers:
        peer.power_on()
    assert demo.ask(demo.serving(first)["endpoints"]["http"])


def test_a_unit_waits_beyond_its_timeouts_and_then_stops_cleanly(boot):
    demo = Deployment(boot(2), ranks=2)
    [host, peer], seconds = demo.hosts, 5
    demo.override(TimeoutStartSec=seconds, WatchdogSec=seconds)
    demo.begin("start", host)
    wait_until_it_names(demo, host, [peer])

    def age():
        return int(host.run("ps", "-o", "etimes=", host.property(demo.unit, "MainPID")))

    waiting.until(lambda: age() > seconds + 1, "the timeouts to pass")
    unit = host.properties(demo.unit, "SubState", "NRestarts")
    assert unit == {"SubState": "start", "NRestarts": "0"}
    demo.systemctl("stop", [host])
    demo.assert_stopped_cleanly([host])


def misspell_a_key(demo):
    demo.write_spec(load_timeuot=60)
    return "load_timeuot"


def damage_the_engine(demo):
    (demo.folder / "engine/config.json").write_text("{")
    return "config.json"


@pytest.mark.parametrize("spoil", [misspell_a_key, damage_the_engine])
def test_a_refusal_exits_78_stays_down_and_status_still_says_why(boot, spoil):
    demo = Deployment(boot(2), ranks=2)
    culprit = spoil(demo)
    starts = [demo.begin("start", host) for host in demo.hosts]

    for host, start in zip(demo.hosts, starts, strict=True):
        assert start.wait(waiting.TIMEOUT) != 0
        # A unit that is to be restarted is "activating", never "failed".
        unit = host.properties(demo.unit, "ActiveState", "ExecMainStatus", "NRestarts")
        assert unit == {"ActiveState": "failed", "ExecMainStatus": "78", "NRestarts": "0"}
        status = demo.status(host)
        assert status["state"] == "refused"
        finding = status["findings"][0]
        assert culprit in finding["where"] + finding["message"]
        assert finding["remedy"]
        assert culprit in host.attempt("trtctl", "status").stdout
        host.run("journalctl", "--sync")
        assert culprit in demo.journal(host)
        assert "Traceback" not in demo.journal(host)
        assert demo.leftovers(host) == []


def test_any_user_may_read_the_status(boot):
    demo = Deployment(boot(1), ranks=1)
    [host] = demo.hosts
    # HOME stays root's, as after `su`, and this user cannot enter it.
    nobody = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")

    stopped = host.attempt(*nobody, "trtctl", "status")
    assert (stopped.returncode, stopped.stderr) == (1, "")
    assert "No daemon runs on this host." in stopped.stdout
    demo.systemctl("start")
    assert host.run(*nobody, "trtctl", "status").startswith("demo: serving\n")
