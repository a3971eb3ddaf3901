"""An operator's commands: restart, drain and resume, and what they refuse."""

import json
import socket

from tests.cluster import faults
from tests.cluster.loopback import causes, roles
from tests.cluster.updates import refusal, reload, undisturbed
from tests.hosts import waiting
from tests.inprocess.stand_in_ranks import answer_of, break_model
from trtd._core.member import surveys
from trtd._host.folders import socket_pattern


def test_a_restart_is_no_incident_unless_its_launch_fails(deploy):
    deployment = deploy(ranks=2).start()
    answer = deployment.ask(deployment.serving())
    assert "There is no back-off" in deployment.trtctl("retry")
    status = json.loads(deployment.trtctl("restart", "--json"))
    assert (status["state"], status["generation"], status["failures"]) == ("serving", 2, 0)
    assert deployment.ask(status) == answer
    assert deployment.incidents() == []
    assert deployment.leftovers(1) == []

    break_model(deployment.repository, "broken")
    done = deployment.attempt("restart")
    assert done.returncode == 1
    assert "broken" in done.stderr


def test_a_drained_host_stays_out_across_a_restart_of_its_daemon(deploy):
    deployment = deploy(ranks=2, spares=1).start()
    first, second, third = deployment.hosts
    answer = deployment.ask(deployment.serving())
    assert "not among the hosts" in deployment.attempt("drain", "elsewhere").stderr

    deployment.trtctl("drain", first)
    assert first not in [rank.launch.context.host for rank in deployment.leftovers()]
    status = deployment.serving(after=1)
    assert roles(status) == {first: "drained", second: "head", third: "worker"}
    assert deployment.ask(status) == answer

    deployment.stop(first)
    deployment.start(first)
    pid = deployment.daemons[first].pid
    status = deployment.until(lambda status: status["members"][0]["pid"] == pid, "its return")
    assert (roles(status)[first], status["generation"]) == ("drained", 2)

    assert "no-spare" in deployment.attempt("drain", third).stderr
    deployment.trtctl("drain", third, deployment.spec, "--force")
    waited = deployment.until(lambda status: "drained" in status["summary"], "the wait")
    assert waited["state"] in ("waiting", "stopping")
    deployment.trtctl("resume", first)
    status = deployment.serving(after=2)
    assert roles(status) == {first: "head", second: "worker", third: "drained"}
    assert deployment.ask(status) == answer
    assert deployment.incidents() == []


def test_nothing_is_stopped_for_a_launch_that_could_not_work(deploy):
    deployment = deploy(ranks=2, spares=1, env_file="secrets.env")
    secrets, worker = deployment.folder / "secrets.env", deployment.hosts[1]
    secrets.write_text("HF_TOKEN=abc12345\n")
    status = deployment.start().serving()

    with undisturbed(deployment, status, answer_of(deployment.repository.parent)):
        secrets.write_text("HF_TOKEN='def67890\n")
        assert refusal(deployment, "restart") == {"env-file-invalid", "launch-check-failed"}
        assert "env-file-invalid" in refusal(deployment, "restart", "--no-wait")
        assert {"env-file-invalid", "no-spare"} <= refusal(deployment, "drain", worker)
        assert "env-file-invalid" in causes(reload(deployment, "refused"))
        assert refusal(deployment, "rollback") == {"reload-no-way-back"}
    assert deployment.ranks.loads == 1

    secrets.write_text("HF_TOKEN=def67890\n")
    status = json.loads(deployment.trtctl("restart", deployment.spec, "--json"))
    launch_inputs = deployment.ranks.find(status, 1).launch.context.launch_inputs
    assert launch_inputs.secrets["HF_TOKEN"] == "def67890"


def test_a_spare_launches_with_the_env_file_that_a_drain_has_checked(deploy, monkeypatch):
    for interval in ("INTERVAL", "INTERVAL_WHILE_SERVING"):
        monkeypatch.setattr(surveys, interval, 3600)  # no regular survey comes to its help
    deployment = deploy(ranks=2, spares=1, env_file="secrets.env")
    secrets, (_, worker, spare) = deployment.folder / "secrets.env", deployment.hosts
    secrets.write_text("HF_TOKEN=abc12345\n")
    deployment.start().serving()
    deployment.until(lambda status: roles(status)[spare] == "spare", "the spare's inventory")

    secrets.write_text("HF_TOKEN=def67890\n")
    deployment.trtctl("drain", worker, deployment.spec)
    context = deployment.ranks.find(deployment.serving(after=1), 1).launch.context
    assert (context.host, context.launch_inputs.secrets["HF_TOKEN"]) == (spare, "def67890")
    assert deployment.ranks.loads == 2


def test_the_server_answers_after_ready_falls_and_the_spare_it_needs_cannot_be_drained(deploy):
    deployment = deploy(ranks=2, spares=1, drain_delay=3600)
    head, worker, spare = deployment.hosts
    status = deployment.start().serving()

    deployment.trtctl("drain", worker, deployment.spec, "--no-wait")
    waiting.until(lambda: not faults.is_ready(deployment, status), "/ready to fall")
    assert refusal(deployment, "drain", spare) == {"no-spare"}
    assert deployment.ask(status) == answer_of(deployment.repository.parent)

    deployment.write_spec(drain_delay=0)
    reload(deployment, "applied")
    moved = deployment.serving(after=1)
    assert [rank["host"] for rank in moved["ranks"]] == [head, spare]


def test_confused_clients_get_an_answer_or_none_and_serving_goes_on(deploy):
    deployment = deploy(ranks=1).start()
    status = deployment.serving()
    (host,), port = deployment.hosts, deployment.port_base + 4
    idlers = [socket.create_connection((host, port)) for _ in range(300)]
    assert deployment.get(host, "/ready")[0] == 200
    for idler, words in zip(
        idlers[::-1], [b"\xff\x00\n\n", b"A" * 100_000, b"PUT /ready\n\n"], strict=False
    ):
        idler.sendall(words)
    for idler in idlers:
        idler.close()

    path = f"{deployment.env['TRTD_RUNTIME_DIR']}/{socket_pattern('demo', deployment.spec, host)}"
    for question in (b"\xff", b"[" * 5000, b'{"version": 2, "request": {"type": "status"}}'):
        with socket.socket(socket.AF_UNIX) as control, control.makefile("rb") as answers:
            control.connect(path)
            control.sendall(question + b"\n")
            assert causes({"findings": json.load(answers)["refusal"]}) == {
                "control-version-mismatch"
            }
    assert deployment.status()["generation"] == status["generation"]
    assert deployment.ask(status)
