"""From the daemons' start to the first token, and a clean stop."""

import json
import socket

import psutil
import pytest

from tests.cluster.daemon_clock import QUICK_STOP, QUICK_SURVEYS, DaemonClock
from tests.cluster.loopback import causes, roles
from tests.hosts import waiting
from tests.nvml_stand_in import Machine

pytestmark = pytest.mark.cluster


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_three_hosts_answer_as_one_rank_does_and_leave_nothing(deploy):
    alone = deploy(ranks=1, name="alone").start()
    expected = alone.ask(alone.serving())
    alone.close()

    deployment = deploy(ranks=3, spares=1)
    files = snapshot(deployment.repository.parent)
    first, second, third, spare = deployment.hosts
    deployment.start(spare, third)
    waited = deployment.until(lambda status: "127.0.0.[2-3]" in status["summary"], "a wait")
    assert waited["state"] == "waiting"
    deployment.start(second, first)
    status = deployment.serving()

    assert deployment.ask(status) == expected
    assert roles(status) == {first: "head", second: "worker", third: "worker", spare: "spare"}
    assert [(rank["rank"], rank["host"]) for rank in status["ranks"]] == [
        (0, first),
        (1, second),
        (2, third),
    ]
    for rank in status["ranks"]:
        server = psutil.Process(rank["pid"])
        assert server.name() == "tritonserver"
        assert deployment.daemons[rank["host"]].pid in [each.pid for each in server.parents()]
    assert [member["pid"] for member in status["members"]] == [
        deployment.daemon(host).pid for host in deployment.hosts
    ]
    assert deployment.leftovers()

    assert deployment.stop() == [0, 0, 0, 0]
    assert deployment.leftovers() == []
    assert deployment.incidents() == []
    assert snapshot(deployment.repository.parent) == files
    assert deployment.status()["state"] == "stopped"


def test_every_listening_port_is_one_that_the_plan_lists(deploy):
    deployment = deploy().start()
    deployment.serving()
    listed = set()
    for text in json.loads(deployment.trtctl("plan", deployment.spec, "--json"))["ports"].values():
        first, _, last = text.partition("-")
        listed.update(range(int(first), int(last or first) + 1))
    daemons = [psutil.Process(daemon.pid) for daemon in deployment.daemons.values()]
    listening = {
        each.laddr
        for process in (*daemons, *deployment.processes())
        for each in process.net_connections("tcp")
        if each.status == psutil.CONN_LISTEN
    }
    # PMIx serves the ranks of its own host on a port of the kernel's choice.
    outward = {address.port for address in listening if address.ip != "127.0.0.1"}
    assert len(outward) >= 10
    assert outward <= listed


def test_the_hostfile_follows_the_gpus_that_members_report(deploy, tmp_path):
    deployment = deploy(ranks=2, size=3, declared_gpus=None)
    DaemonClock(deployment, QUICK_STOP)
    machines = {
        host: Machine(tmp_path / f"gpus-{n}.json", 1) for n, host in enumerate(deployment.hosts)
    }
    for host, machine in machines.items():
        deployment.start(host, env=machine.env)

    def hostfile(status):
        (mpirun,) = [p for p in deployment.processes(status["generation"]) if p.name() == "mpirun"]
        words = mpirun.cmdline()
        with open(words[words.index("--hostfile") + 1]) as file:
            return file.read()

    status = deployment.serving()
    answer = deployment.ask(status)
    assert hostfile(status) == "127.0.0.2 slots=1\n127.0.0.3 slots=1\n"

    machines["127.0.0.3"].set_gpus(2)
    deployment.trtctl("restart", deployment.spec)
    status = deployment.serving(after=status["generation"])
    assert hostfile(status) == "127.0.0.3 slots=2\n"
    assert (status["head"], status["gpus_per_node"]) == ("127.0.0.3", 2)
    for rank in status["ranks"]:
        visible = psutil.Process(rank["pid"]).environ()["CUDA_VISIBLE_DEVICES"]
        assert visible.split(",") == machines["127.0.0.3"].uuids
    assert deployment.ask(status) == answer


def test_two_deployments_share_a_host_and_nothing_on_it(deploy, tmp_path):
    machine = Machine(tmp_path / "gpus.json", 2)
    one, other, third = (deploy(ranks=1, name=name, declared_gpus=None) for name in "abc")
    DaemonClock(one, QUICK_STOP)
    DaemonClock(third, QUICK_SURVEYS)
    one.start(env=machine.env)
    other.start(env=machine.env)
    statuses = [one.serving(), other.serving()]
    assert one.ask(statuses[0]) == other.ask(statuses[1])
    gpus = [status["members"][0]["gpus"][0]["id"] for status in statuses]
    assert sorted(gpus) == sorted(machine.uuids)
    assert not set(one.leftovers()) & set(other.leftovers())
    everything = json.loads(one.trtctl("status", "--json"))
    assert [each["deployment"] for each in everything["deployments"]] == ["a", "b"]

    third.start(env=machine.env)
    third.until(lambda status: "gpu-taken" in causes(status), "the GPUs to be found taken")
    assert one.attempt("status").returncode == 1
    assert "Several deployments" in one.attempt("restart").stderr
    assert one.stop() == [0]
    assert third.serving()["members"][0]["gpus"][0]["id"] == gpus[0]
    assert other.status()["generation"] == statuses[1]["generation"]


def test_a_secret_reaches_the_ranks_and_nothing_else(deploy, tmp_path):
    secret = "hf_0123456789abcdef"
    (tmp_path / "secrets.env").write_text(f"HF_TOKEN={secret}\n")
    deployment = deploy(ranks=2, env_file="secrets.env")
    code = deployment.repository / "preprocessing/1/model.py"
    code.write_text(f"{code.read_text()}\nimport os\nprint(os.environ['HF_TOKEN'], flush=True)\n")
    status = deployment.start().serving()
    for rank in status["ranks"]:
        assert psutil.Process(rank["pid"]).environ()["HF_TOKEN"] == secret
    shown = deployment.trtctl("logs", deployment.spec)
    assert "[redacted]" in shown
    psutil.Process(status["ranks"][0]["pid"]).kill()
    deployment.serving(after=status["generation"])

    shown += json.dumps([deployment.status(), deployment.incidents()])
    shown += deployment.trtctl("plan", deployment.spec, "--json")
    shown += "".join(map(deployment.log, deployment.hosts))
    shown += "".join(path.read_text() for path in tmp_path.glob("state/**/*.json"))
    shown += "".join(" ".join(process.info["cmdline"]) for process in deployment.processes())
    assert secret not in shown


def test_systemd_hears_ready_only_after_a_token_and_the_log_can_be_json(deploy, tmp_path):
    deployment = deploy(ranks=2)
    first, second = deployment.hosts
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0trtd-test-{deployment.port_base}")
        manager.settimeout(waiting.TIMEOUT)
        env = {"NOTIFY_SOCKET": f"@trtd-test-{deployment.port_base}"}
        deployment.start(second, env=env, options=["--log-format", "json"])
        heard = [manager.recv(4096).decode()]
        assert heard[0].startswith("WATCHDOG=1\nEXTEND_TIMEOUT_USEC=")
        while heard[-1] != f"STATUS=Waiting for {first}.":
            heard.append(manager.recv(4096).decode())
        deployment.start(first)
        while heard[-1] != "READY=1":
            heard.append(manager.recv(4096).decode())
    assert deployment.ask({"endpoints": {"http": f"{first}:{deployment.port_base}"}})
    assert any(line.startswith("STATUS=Loading generation 1: waiting for") for line in heard)
    waiting.until(lambda: '"serving"' in deployment.log(second), "the log to be written")
    lines = [json.loads(line) for line in deployment.log(second).splitlines()]
    assert {"serving"} < {line.get("state") for line in lines}
    assert {(line["deployment"], line["host"]) for line in lines} == {("demo", second)}


@pytest.mark.parametrize(
    "hosts",
    [
        ["localhost"],
        ["127.0.0.1", "127.0.0.2"],
        ["127.0.0.2", "127.0.0.1"],
        ["127.0.0.2", "localhost"],
    ],
    ids=",".join,
)
def test_localhost_may_be_any_of_the_hosts(deploy, hosts):
    deployment = deploy(ranks=2, hosts=hosts, declared_gpus=2 // len(hosts))
    deployment.hosts = hosts
    status = deployment.start().serving()
    assert deployment.ask(status)
    assert (status["generation"], status["ranks"][1]["host"]) == (1, hosts[-1])
