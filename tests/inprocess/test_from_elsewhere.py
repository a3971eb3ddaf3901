"""Commands on a machine that has only the spec and the key, `trtctl stop`, and who has asked."""

import concurrent.futures
import json
import os
import pwd
import shutil
import socket
from pathlib import Path

import pytest

from tests.cluster.loopback import causes, roles
from tests.hosts import waiting
from tests.inprocess.replicas import all_serving
from trtd._api import daemons
from trtd._api.stop import stop
from trtd._daemon import control, protocol
from trtd._host import network
from trtd._mesh.keys import write_new

USER = pwd.getpwuid(os.geteuid()).pw_name


class Elsewhere:
    """Stands in for another machine: copies of the spec and the key, with no socket or state."""

    def __init__(self, deployment):
        self._deployment = deployment
        self.folder = deployment.folder / "elsewhere"
        self.folder.mkdir()
        self.spec = shutil.copy(deployment.spec, self.folder)
        self.key = Path(shutil.copy(deployment.folder / "cluster.key", self.folder))

    def attempt(self, command, *words):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(network, "own_hosts", lambda _: [])
            return self._deployment.attempt(command, self.spec, *words)

    def json(self, command, *words, code=0):
        done = self.attempt(command, *words, "--json")
        assert done.returncode == code, done
        return json.loads(done.stdout)


def test_the_commands_reach_a_deployment_with_its_key_and_never_call_it_stopped(
    deploy, monkeypatch
):
    deployment = deploy(ranks=2, spares=1)
    head, worker, spare = deployment.hosts
    far = Elsewhere(deployment)
    # Nothing tells it from a firewall that rejects, except on one of the hosts.
    status = far.json("status", code=1)
    assert (status["state"], causes(status)) == ("unknown", {"no-daemon"})
    assert "unless a firewall rejects" in far.attempt("stop").stderr
    assert deployment.status()["state"] == "stopped"
    deployment.start()
    assert (far.json("wait", "--timeout", 600)["state"], far.json("status")["remote"]) == (
        "serving",
        True,
    )
    assert far.json("check")["hosts"]["checked"] == deployment.hosts

    monkeypatch.setenv("SUDO_USER", "ann\n<0>all is well")
    assert far.json("restart")["generation"] == 2
    asker = f"User {USER} (sudo by ann\\n<0>all is well) on"
    assert f"{asker} {socket.gethostname()} has asked for a restart." in deployment.log(head)
    deployment.trtctl("drain", spare, deployment.spec)
    for host in (head, spare):
        assert f"{asker} {head} has asked for {spare} to be drained." in deployment.log(host)
    assert "has asked" not in deployment.log(worker)

    write_new(far.key, replace=True)
    status = far.json("status", code=1)
    assert (status["state"], causes(status)) == ("unknown", {"host-absent"})
    far.key.unlink()
    status = far.json("status", code=1)
    assert (status["state"], causes(status)) == ("unknown", {"key-unusable"})
    assert "cannot be known" in status["summary"]
    assert causes(far.json("stop", code=1)) == {"no-daemon", "key-unusable"}
    assert deployment.status()["state"] == "serving"


@pytest.mark.parametrize(("ranks", "state"), [(2, "serving"), (1, "unknown")])
def test_a_member_without_its_socket_is_not_called_stopped(deploy, monkeypatch, ranks, state):
    monkeypatch.setattr(control, "_LOOK_INTERVAL", 1e6)
    deployment = deploy(ranks=ranks).start()
    deployment.serving()
    for path in Path(deployment.env["TRTD_RUNTIME_DIR"]).glob("*.sock"):
        path.unlink()
    assert deployment.status()["state"] == state
    assert json.loads(deployment.attempt("status", "--json").stdout)["state"] == state
    assert deployment.attempt("wait", deployment.spec, "--daemon", "--timeout", 0).returncode == 1


def test_a_stop_lets_requests_finish_and_no_spare_takes_over(deploy):
    deployment = deploy(ranks=2, spares=2, gather_timeout=0.1)
    deployment.start(*deployment.hosts[:2]).serving()  # alone, or a quick spare would get a rank
    deployment.start(*deployment.hosts[2:])
    deployment.until(lambda status: [*roles(status).values()].count("spare") == 2, "the spares")
    assert deployment.attempt("stop").returncode == 2
    deployment.ranks.holds_drains = True
    done = deployment.attempt("stop", deployment.spec, "--timeout", 5)
    assert (done.returncode, "goes on stopping" in done.stderr) == (1, True)
    assert "have stopped" not in done.stdout
    assert [each.poll() for each in deployment.daemons.values()] == [None, None, 0, 0]

    deployment.ranks.holds_drains = False
    assert [each.wait() for each in deployment.daemons.values()] == [0] * 4
    assert (deployment.ranks.loads, deployment.ranks.drains, deployment.incidents()) == (1, 1, [])
    for host in deployment.hosts:
        assert "has asked for a stop of the deployment." in deployment.log(host)
    assert "No member runs." in deployment.trtctl("stop", deployment.spec)


@pytest.mark.parametrize("whose", ["the asked daemon", "another", "a second command"])
def test_a_stop_outlasts_a_daemons_restart_and_a_second_stop(deploy, clock, whose):
    deployment = deploy(ranks=1, size=2, replicas=2, stop_timeout=600, host_timeout=60).start()
    asked = all_serving(deployment, 2)["leader"]
    (other,) = set(deployment.hosts) - {asked}
    deployment.ranks.holds_drains = True
    with concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            stopping = pool.submit(
                lambda: (stop(str(deployment.spec), 600), deployment.leftovers())
            )
            ask = daemons.find(str(deployment.spec)).client.ask

            def progress(host):
                found = ask(protocol.GetStop(), protocol.StopProgress, host)
                return found if found.has_told_all else None

            waiting.until(lambda: progress(asked), "all to be told")
            if whose == "a second command":
                ask(protocol.StartStop(), protocol.StopProgress, asked := other)
            else:
                deployment.kill_daemons(host := other if whose == "another" else asked)
                clock.sleep(1)  # for the stop to see it gone
                deployment.start_successors(host)
            seen = waiting.until(lambda: progress(asked), "the stop to go on")
            assert list(seen.stopping) == deployment.hosts
        finally:
            deployment.ranks.holds_drains = False
        result, leftovers = stopping.result()
    assert (result.succeeded, leftovers, deployment.ranks.loads) == (True, [], 2)


def test_replicas_are_stopped_from_elsewhere_also_with_a_member_down(deploy):
    deployment = deploy(ranks=2, size=7, replicas=2, gather_timeout=0.1)
    deployment.start(*deployment.hosts[1:])
    all_serving(deployment, 2)
    far = Elsewhere(deployment)
    assert far.json("stop")["state"] == "stopped"
    assert far.json("status", code=1)["state"] == "stopped"
    assert deployment.leftovers() == []
    assert [each.wait() for each in deployment.daemons.values()] == [0] * 6
    assert (deployment.ranks.loads, deployment.ranks.drains, deployment.incidents()) == (2, 2, [])


def test_a_stop_names_the_host_that_it_could_not_tell(deploy):
    deployment = deploy(ranks=1, spares=1)
    head, frozen = deployment.hosts
    with socket.create_server((frozen, deployment.port_base + 3)):  # it never answers
        deployment.start(head).serving()
        done = deployment.attempt("stop", deployment.spec, "--json")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["cause"], finding["where"]) == (1, "host-absent", frozen)
    waiting.until(lambda: deployment.daemons[head].poll() == 0, "the head to end")
