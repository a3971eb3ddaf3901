"""Model updates: a deployment keeps its revision until a reload, which is checked and undone."""

import contextlib
import gc
import json
import threading

from tests.cluster import faults
from tests.cluster.loopback import causes, roles
from tests.cluster.updates import finding, reload, undisturbed
from tests.hosts import waiting
from tests.inprocess.deployment import StandInVersions
from tests.inprocess.stand_in_ranks import answer_of, break_model
from trtd._aio import in_thread
from trtd._api import daemons
from trtd._core.reload.messages import Decision
from trtd._daemon import protocol, staging
from trtd._daemon.reload import Reloader
from trtd._servers.snapshot import ModelSnapshot


def test_a_good_update_is_one_switch_and_may_need_more_hosts(deploy, tiny):
    deployment = deploy(ranks=2, spares=1)
    versions = StandInVersions(deployment, tiny)
    before = deployment.start().serving()
    versions.point_at(second := versions.build("second", tp=3))

    text = deployment.trtctl("reload", deployment.spec)

    assert text.endswith("The new revision serves.\n")
    after = deployment.status()
    assert (after["state"], after["generation"]) == ("serving", before["generation"] + 1)
    assert (after["repository"], len(after["ranks"])) == (str(second / "repository"), 3)
    assert after["revision"] != before["revision"]
    assert deployment.leftovers(before["generation"]) == []
    with undisturbed(deployment, after, versions.new_answer):
        reload(deployment, "unchanged")

    versions.point_at(versions.first)  # a restart takes the files as they are now
    again = json.loads(deployment.trtctl("restart", deployment.spec, "--json"))
    assert (again["revision"], again["generation"]) == (before["revision"], after["generation"] + 1)


def test_what_cannot_work_is_refused_and_no_request_fails(deploy, tiny, clock):
    deployment = deploy(ranks=2)
    versions = StandInVersions(deployment, tiny)
    status = deployment.start().serving()
    engine = versions.build("second") / "engine/rank1.engine"
    whole = engine.read_bytes()

    with undisturbed(deployment, status, versions.old_answer):
        versions.point_at(engine.parents[1])
        engine.unlink()
        missing = finding(reload(deployment, "refused"), "engine-file-missing")
        assert "rank1.engine" in missing["message"]

        engine.write_bytes(whole[: len(whole) // 2])
        assert str(engine) in finding(reload(deployment, "refused"), "engine-file-short")["where"]

        engine.write_bytes(whole)
        with growing(engine, clock):
            copying = finding(reload(deployment, "refused"), "model-being-copied")
        assert str(engine) in copying["where"]

        versions.point_at(versions.build("too-large", tp=3))
        assert causes(reload(deployment, "refused")) >= {"reload-no-plan", "not-enough-gpus"}

        versions.point_at(versions.first)
        for keys, cause in [
            ({"host_timeout": "soon"}, "spec-invalid"),
            ({"port_base": deployment.port_base + 1}, "reload-needs-restart"),
            ({"hosts": deployment.hosts[:1]}, "reload-drops-ranks"),
        ]:
            deployment.write_spec(**keys)
            assert cause in causes(reload(deployment, "refused"))


@contextlib.contextmanager
def growing(path, clock):
    stop = threading.Event()

    def append():
        with path.open("ab", buffering=0) as file:
            while not stop.is_set():
                file.write(b"x")
                clock.sleep(0.05)

    writer = threading.Thread(target=append)
    writer.start()
    try:
        yield
    finally:
        stop.set()
        writer.join()


def test_an_update_that_crashes_on_load_is_rolled_back_for_good(deploy, tiny):
    deployment = deploy(ranks=2)
    versions = StandInVersions(deployment, tiny)
    before = deployment.start().serving()
    versions.point_at(versions.build("second"))
    break_model(deployment.repository, "a fault of the update")

    report = reload(deployment, "rolled-back")

    assert [each["cause"] for each in report["findings"]] == [
        *("reload-rolled-back", "model-load-failed")
    ]
    back = deployment.status()
    assert (back["state"], back["revision"]) == ("serving", before["revision"])
    assert back["generation"] == before["generation"] + 2
    assert deployment.ask(back) == versions.old_answer
    assert "reload-rolled-back" in causes(back)

    # The link still leads to the bad one, and a new daemon has only the others' word.
    head = back["head"]
    deployment.daemons[head].kill()
    again = deployment.start(head).serving(after=back["generation"])
    assert deployment.ask(again) == versions.old_answer

    versions.point_at(versions.first)
    reload(deployment, "unchanged")
    deployment.until(lambda status: "reload-rolled-back" not in causes(status), "the all-clear")


def test_a_crash_during_a_copy_beside_the_model_relaunches_the_pinned_files(deploy, tiny):
    deployment = deploy(ranks=2)
    versions = StandInVersions(deployment, tiny)
    before = deployment.start().serving()
    second = versions.build("second")
    (second / "engine/rank1.engine").rename(second / "late")
    versions.point_at(second)

    deployment.kill_rank(before, 1)
    after, _ = faults.recovery(deployment, before, versions.old_answer)

    worker = deployment.hosts[1]
    deployment.stop(worker)
    after = deployment.start(worker).serving(after=after["generation"])
    assert deployment.ask(after) == versions.old_answer

    (second / "late").rename(second / "engine/rank1.engine")
    deployment.stop()
    after = deployment.start().serving()
    assert deployment.ask(after) == versions.new_answer


def test_a_crash_during_a_copy_over_the_model_waits_and_names_the_file(deploy, tiny):
    deployment = deploy(ranks=2)
    versions = StandInVersions(deployment, tiny)
    before = deployment.start().serving()
    new = (versions.build("second") / "engine/rank1.engine").read_bytes()
    engine = versions.first / "engine/rank1.engine"
    engine.write_bytes(new[: len(new) // 2])

    deployment.kill_rank(before, 1)

    status = deployment.until(lambda status: "revision-changed" in causes(status), "a wait")
    assert status["state"] == "waiting"
    assert str(engine) in finding(status, "revision-changed")["where"]

    engine.write_bytes(bytes(len(new)))
    report = reload(deployment, "failed")
    verdict = report["findings"][0]
    assert (verdict["cause"], verdict["severity"]) == ("reload-no-way-back", "error")
    assert "folder of its own" in verdict["remedy"]

    engine.write_bytes(new)
    reload(deployment, "switched")
    assert deployment.ask(deployment.status()) == versions.new_answer


def test_hosts_timeouts_and_the_key_change_with_no_relaunch(deploy):
    deployment = deploy(ranks=2, spares=2)
    first, second, early, late = deployment.hosts
    deployment.write_spec(hosts=[first, second])
    status = deployment.start(first, second).serving()
    answer = answer_of(deployment.repository.parent)

    def settles_with(*spares):
        expected = {first: "head", second: "worker"} | dict.fromkeys(spares, "spare")
        deployment.until(lambda now: roles(now) == expected and not causes(now) - known, "peace")

    known = causes(status)
    with undisturbed(deployment, status, answer):
        deployment.write_spec(host_timeout=3)
        deployment.start(early)
        waiting.until(lambda: "host lists differ" in deployment.log(early), "the spare to start")
        assert finding(reload(deployment, "applied"), "host-absent")["where"] == late
        deployment.start(late)
        settles_with(early, late)

        deployment.trtctl("keygen", "--force", deployment.folder / "cluster.key")
        reload(deployment, "applied")
        deployment.stop(early)
        deployment.start(early)  # it has only ever seen the new key
        settles_with(early, late)

        deployment.write_spec(hosts=[first, second, early], host_timeout=3)
        reload(deployment, "applied")
        assert deployment.daemons[late].wait(waiting.TIMEOUT) == 0
        settles_with(early)

    deployment.trtctl("drain", second, deployment.spec)
    moved = deployment.serving(after=status["generation"])
    assert [rank["host"] for rank in moved["ranks"]] == [first, early]


def test_a_lone_host_gains_a_spare_and_a_new_setting_is_a_switch(deploy):
    deployment = deploy(ranks=1, spares=1)
    first, spare = deployment.hosts
    deployment.write_spec(hosts=[first])
    before = deployment.start(first).serving()

    deployment.write_spec()
    reload(deployment, "applied")
    deployment.start(spare).until(lambda now: roles(now).get(spare) == "spare", "the spare")

    port = deployment.port_base + 90
    deployment.write_spec(http_port=port)
    reload(deployment, "switched")
    after = deployment.status()
    assert after["generation"] == before["generation"] + 1
    assert after["endpoints"]["http"] == f"{first}:{port}"
    assert deployment.ask(after) == answer_of(deployment.repository.parent)

    broken = deployment.folder / "tritonserver"
    broken.write_text("#!/bin/sh\nexit 3\n")
    broken.chmod(0o755)
    deployment.write_spec(http_port=port, tritonserver=str(broken))
    reload(deployment, "rolled-back")
    assert deployment.ask(deployment.status()) == answer_of(deployment.repository.parent)

    deployment.stop()  # the revision's digest is the same, and only its program was rolled back
    assert deployment.ask(deployment.start().serving()) == answer_of(deployment.repository.parent)
    assert len(deployment.incidents()) == 1


def test_a_rollback_stays_across_a_restart_of_all_daemons_until_a_reload(deploy, tiny):
    deployment = deploy(ranks=2)
    versions = StandInVersions(deployment, tiny)
    first = deployment.start().serving()
    versions.point_at(versions.build("second"))
    reload(deployment, "switched")

    def restart_all():
        assert deployment.stop() == [0, 0]
        return deployment.start().serving()

    assert deployment.ask(restart_all()) == versions.new_answer
    assert deployment.trtctl("rollback", deployment.spec).endswith("stays until a reload.\n")
    assert deployment.ask(deployment.status()) == versions.old_answer

    deployment.write_spec(tritonserver="/bin/false")  # as the spec of a failed update may have
    status = restart_all()
    assert (status["revision"], deployment.ask(status)) == (first["revision"], versions.old_answer)
    assert "revision-rolled-back" in causes(status)

    deployment.write_spec()
    assert reload(deployment, "switched")
    assert deployment.ask(status := deployment.status()) == versions.new_answer
    assert "revision-rolled-back" not in causes(status)
    assert deployment.incidents() == []


def test_a_reload_does_not_join_one_that_has_read_the_files_already(deploy, tiny, monkeypatch):
    deployment = deploy(ranks=1)
    versions = StandInVersions(deployment, tiny)
    deployment.start().serving()
    has_read, may_go_on, survey = threading.Event(), threading.Event(), staging.survey

    async def slow_survey(*arguments):
        found = await survey(*arguments)
        has_read.set()
        await in_thread(may_go_on.wait)
        return found

    monkeypatch.setattr(staging, "survey", slow_survey)
    client = daemons.connect(str(deployment.spec)).client
    try:
        client.ask(protocol.StartReload("early"), type(None))
        waiting.until(has_read.is_set, "the first reload to read the model")
        versions.point_at(versions.build("second", tp=1))
        client.ask(protocol.StartReload("late"), type(None))
    finally:
        may_go_on.set()

    def decision(caller):
        return client.ask(protocol.GetReload(caller), list[Decision])

    waiting.until(lambda: decision("late"), "the second reload's decision")
    assert [decision(each)[0].result for each in ("early", "late")] == ["unchanged", "switching"]


def test_a_daemon_keeps_the_models_and_decisions_of_only_its_last_reloads(deploy):
    def alive():
        gc.collect()
        # gc.get_objects would also hold any tuple that another thread is building, and break it.
        kinds = [type(each) for each in gc.get_referrers(ModelSnapshot, Decision)]
        return kinds.count(ModelSnapshot), kinds.count(Decision)

    deployment = deploy(ranks=1).start()
    deployment.serving()
    before = alive()
    for _ in range(24):
        reload(deployment, "unchanged", "--dry-run")
    models, decisions = (now - then for now, then in zip(alive(), before, strict=True))
    assert models <= 5  # 3, and any that a survey is reading
    assert decisions <= 20  # 16, and any that are on their way to the command


def test_a_reload_whose_model_was_forgotten_for_later_checks_reads_it_again(
    deploy, tiny, monkeypatch
):
    stage = Reloader._stage

    async def overtaken(reloader, ticket):
        staged = await stage(reloader, ticket)
        for number in range(3):
            await stage(reloader, f"later-{number}")
        assert reloader._shell.staged[ticket].snapshot is None
        return staged

    deployment = deploy(ranks=2)
    versions = StandInVersions(deployment, tiny)
    deployment.start().serving()
    versions.point_at(versions.build("second"))
    monkeypatch.setattr(Reloader, "_stage", overtaken)
    reload(deployment, "switched")
    assert (deployment.ask(deployment.status()), deployment.ranks.loads) == (versions.new_answer, 2)
