"""What the role decides in the cases that test_rollout.py does not run on hosts."""

import json

import pytest

from tests.ansible.role import filters

OLD, NEW = "/opt/trtd/versions/old", "/opt/trtd/versions/new"
SPEC = 'hosts = ["a", "b", "c"]\n'
OTHER_SPEC = f"{SPEC}port_base = 9000\n"
STOPPED = {"state": "stopped", "command": "", "invocation": "", "follows_link": False}
OUTDATED = {"command": f"{OLD}/bin/trtd"}
UNSUPERVISED = OUTDATED | {"follows_link": False}
RELEASE = {"env": NEW, "name": "new"}
ABSENT = STOPPED | {"enabled": False, "spec": "", "key": "", "key_is_private": False}


def links(env):
    return [f"{env}/bin/trtd", f"{env}/bin/trtctl"]


def record(state="ready", spec=SPEC):
    return {"state": state, "invocation": "1", "links": [], "spec": spec}


def host(*, upgrading=False, **member):
    """Return a host that serves from NEW, unless the arguments say otherwise."""
    serving = {
        "state": "ready",
        "enabled": True,
        "invocation": "1",
        "command": f"{NEW}/bin/trtd",
        "follows_link": True,
        "spec": SPEC,
        "key": "k",
        "key_is_private": True,
        "before": None,
        "missing": [],
    }
    survey = {
        "user": True,
        "folder": True,
        "envs": [OLD, NEW],
        "complete": [OLD, NEW],
        "in_use": [],
        "unit": "ExecStart=/usr/local/bin/trtd run %i",
        "links": links(NEW),
        "before": record() | {"links": links(OLD)} if upgrading else None,
        "deployments": {"chat": serving | member},
    }
    return {"survey": {"rc": 0, "stdout": json.dumps(survey)}, "variables": {"new_key": False}}


def plan(*, members="abc", text=SPEC, addresses=None, dry_runs=None, release=RELEASE, **others):
    goal = {"hosts": list(members), "text": text}
    goal |= {"has_key": others.pop("has_key", True), "proxy": others.pop("proxy", None)}
    goal["addresses"] = {name: name for name in members} | (addresses or {})
    hosts = {name: host() for name in "abc"} | others
    desired = {"problems": [], "deployments": {"chat": goal}}
    return filters.plan(hosts, desired, release, dry_runs)


def having(planned, step):
    return "".join(name for name in "abc" if filters.steps(planned["changes"], name)[step])


def steps(planned):
    """Return the hosts of each step that touches a daemon, and has any."""
    names = ("restart_daemon", "stop", "start", "reload", "wait_serving", "wait_joined")
    return {step: hosts for step in names if (hosts := having(planned, step))}


def everywhere(**member):
    return {name: host(**member) for name in "abc"}


def test_a_first_host_that_returns_with_an_old_key_gets_the_key_of_the_others():
    planned = plan(a=host(key="stale"))
    assert (having(planned, "read_key"), having(planned, "write_key")) == ("b", "a")
    assert steps(planned) == {"stop": "a", "start": "a", "wait_serving": "b", "wait_joined": "a"}


def test_the_key_of_a_ready_member_beats_that_of_more_stopped_ones():
    planned = plan(a=host(key="stale", **STOPPED), b=host(key="stale", **STOPPED))
    assert having(planned, "read_key") == "c"


def test_a_key_of_ones_own_is_left_alone():
    assert plan(has_key=False, **everywhere(key="", key_is_private=False))["summary"] == []
    assert having(plan(members="", has_key=False), "remove_key") == ""


def test_a_member_restarts_to_take_another_address():
    planned = plan(text='hosts = ["a", "b-ib", "c"]\n', addresses={"b": "b-ib"})
    assert steps(planned) == {
        "stop": "b",
        "start": "b",
        "reload": "a",
        "wait_serving": "a",
        "wait_joined": "b",
    }


def test_a_deployment_in_a_container_is_refused():
    [problem] = plan(b=host(has_own_unit=True, command="podman run"))["problems"]
    assert problem.startswith("chat: On b: The deployment has a unit of its own")


def test_a_member_of_an_old_version_stops_only_if_it_has_no_supervisor():
    assert steps(plan(b=host(**OUTDATED))) == {"restart_daemon": "a", "wait_serving": "a"}
    planned = plan(b=host(**UNSUPERVISED))
    assert steps(planned) == {"stop": "b", "start": "b", "wait_serving": "a", "wait_joined": "b"}


RELOAD = {"reload": "a", "wait_serving": "a"}
RESTART = {"stop": "abc", "start": "abc", "wait_serving": "a", "wait_joined": "bc"}
NEEDS_RESTART = {"result": "refused", "findings": [{"cause": "reload-needs-restart"}]}
SWITCHED = {"result": "switched", "findings": []}


def test_all_restart_at_once_where_one_lacks_a_supervisor_before_or_after():
    outdated = everywhere(**OUTDATED)
    assert steps(plan(**outdated | {"c": host(**UNSUPERVISED)})) == RESTART
    assert steps(plan(release=RELEASE | {"lacks_supervisor": True}, **outdated)) == RESTART


def test_a_stopped_member_does_not_make_the_others_load():
    planned = plan(**everywhere(**OUTDATED) | {"a": host(**STOPPED)})
    assert (having(planned, "restart_daemon"), having(planned, "stop")) == ("b", "")


def test_a_reload_gets_the_time_to_load_every_replica_and_to_go_back():
    assert plan(text=OTHER_SPEC)["loads"] == {"chat": 2}
    assert plan(text=f"{SPEC}replicas = 3")["loads"] == {"chat": 6}
    assert plan(**everywhere(spec=f"{SPEC}replicas = 4"))["loads"] == {"chat": 8}


def test_haproxy_keeps_what_it_has_if_trtd_refuses_and_goes_with_its_deployment():
    def instances(planned, *results):
        return filters.instances(planned["proxies"], {"a": {"results": results}})

    proxy, made = {"hosts": ["lb"], "args": []}, {"item": "chat", "rc": 0, "stdout": "global"}
    instance = {"name": "chat", "host": "lb"}
    assert instances(plan(proxy=proxy), made) == [instance | {"config": "global"}]
    assert instances(plan(proxy=proxy), made | {"rc": 1}) == []
    assert instances(plan(proxy=proxy, members="")) == [instance | {"config": ""}]


def test_haproxy_goes_back_only_to_a_spec_that_there_was():
    def can_go_back(**arguments):
        return plan(proxy={"hosts": ["lb"]}, **arguments)["proxies"]["chat"]["can_go_back"]

    assert can_go_back(text=OTHER_SPEC)
    assert not can_go_back()
    assert not can_go_back(**everywhere(**ABSENT))


def dry_runs(**printed):
    """Return the answers of hosts whose trtctl has printed this, or nothing for None."""
    results = {
        name: {"results": [{"item": "chat", "stdout": json.dumps(each) if each else ""}]}
        for name, each in printed.items()
    }
    return filters.needs_restart(results | {"other": {"skipped": True, "results": []}})


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        (NEEDS_RESTART, RESTART),
        (SWITCHED, RELOAD),
        ({"result": "refused", "findings": [{"cause": "reload-drops-ranks"}]}, RELOAD),
    ],
)
def test_one_dry_run_decides_between_a_reload_and_a_restart(printed, expected):
    first = plan(text=OTHER_SPEC)
    assert having(first, "dry_run") == "a"
    assert first["summary"][-1] == "chat: reload from a, or restart if trtd says that it must."
    assert steps(plan(text=OTHER_SPEC, dry_runs=dry_runs(a=printed))) == expected


@pytest.mark.parametrize("printed", [None, {"result": "failed", "findings": []}])
def test_new_ports_restart_a_gang_that_makes_no_dry_run(printed):
    answers = dry_runs(a=printed)
    assert steps(plan(text=OTHER_SPEC, dry_runs=answers)) == RESTART
    assert steps(plan(text=f"{SPEC}stop_timeout = 7", dry_runs=answers)) == RELOAD


def test_after_an_interrupted_run_each_host_makes_its_own_dry_run():
    hosts = everywhere(spec=OTHER_SPEC, before=record())
    assert having(plan(text=OTHER_SPEC, **hosts), "dry_run") == "abc"
    for printed in (NEEDS_RESTART, None):
        answers = dry_runs(a=printed, b=printed, c=printed)
        assert steps(plan(text=OTHER_SPEC, dry_runs=answers, **hosts)) == RESTART
    answers = dry_runs(a=SWITCHED, b=NEEDS_RESTART, c=NEEDS_RESTART)
    assert steps(plan(text=OTHER_SPEC, dry_runs=answers, **hosts))["stop"] == "bc"


def test_a_host_with_another_old_spec_makes_its_own_dry_run():
    planned = plan(text=OTHER_SPEC, c=host(spec=f"{SPEC}port_base = 7000"))
    assert having(planned, "dry_run") == "ac"


def test_a_spec_is_compared_by_its_content():
    assert plan(text='# A comment.\nhosts = [\n"a", "b", "c",\n]')["summary"] == []
    assert having(plan(b=host(spec="no TOML")), "write_spec") == "b"
    planned = plan(text=f"{SPEC}env.A = true", **everywhere(spec=f"{SPEC}env.A = 1"))
    assert having(planned, "write_spec") == "abc"


def test_started_daemons_are_waited_for_only_before_a_reload():
    assert having(plan(text=OTHER_SPEC, c=host(**ABSENT)), "wait_daemon") == "c"
    assert having(plan(**everywhere(**ABSENT)), "wait_daemon") == ""


def test_a_gang_that_has_never_been_ready_restarts_only_for_a_change():
    hosts = everywhere(state="starting")
    assert steps(plan(**hosts)) == {}
    assert steps(plan(text=OTHER_SPEC, **hosts))["stop"] == "abc"


def test_no_hosts_remove_the_deployment():
    planned = plan(members="")
    assert steps(planned) == {"stop": "abc"}
    assert {having(planned, step) for step in ("remove_spec", "remove_key", "disable")} == {"abc"}


def test_the_gpus_are_counted_before_a_host_stops_unless_another_takes_its_place():
    shorter = {"members": "bc", "text": 'hosts = ["b", "c"]'}
    assert having(plan(**shorter), "count_gpus") == "b"
    assert having(plan(**shorter, c=host(**ABSENT)), "count_gpus") == ""


def test_a_check_does_not_mind_the_ports_of_a_deployment_that_leaves():
    new = {"check": ["a"], "start": ["a"]}
    assert filters.steps({"new": new}, "a")["offline"] == []
    old = {"stop": ["a"], "remove_spec": ["a"]}
    assert filters.steps({"new": new, "old": old}, "a")["offline"] == ["new"]


def test_a_deployment_wholly_outside_the_limit_is_left_alone():
    planned = plan(members="xy", **everywhere(**ABSENT))
    assert planned["problems"] == planned["summary"] == []


def test_a_host_is_not_removed_behind_the_back_of_the_others():
    [problem] = plan(members="xy")["problems"]
    assert "x, y cannot be reached, or is not in the play" in problem


def rollback(planned, stage, **hosts):
    failure = {"name": "chat", "host": "a", "stage": stage}
    return filters.rollback(hosts, planned["changes"], [failure], RELEASE)


def test_a_host_that_was_stopped_for_a_refused_list_comes_back():
    planned = plan(members="ab", text='hosts = ["a", "b"]')
    hosts = everywhere(before=record()) | {"c": host(before=record(), **STOPPED)}
    back = rollback(planned, "refused", **hosts)
    assert steps(back) == {"start": "c", "wait_serving": "a", "wait_joined": "c"}
    assert having(back, "record") == "abc"


def test_a_host_that_does_not_join_is_stopped_and_the_old_list_is_reloaded():
    planned = plan(**everywhere(spec='hosts = ["a", "b"]') | {"c": host(**ABSENT)})
    hosts = everywhere(before=record()) | {"c": host(before=record("stopped", ""))}
    assert steps(rollback(planned, "serving", **hosts)) == {
        "stop": "c",
        "reload": "a",
        "wait_serving": "a",
    }


def test_an_interrupted_upgrade_can_still_be_rolled_back():
    hosts = everywhere(upgrading=True, state="starting", invocation="2", before=record())
    back = rollback(plan(**hosts), "serving", **hosts)
    assert "rolled back" in back["headline"]
    assert (back["restores_version"], having(back, "record")) == (True, "abc")
    assert steps(back) == {"stop": "abc", "start": "abc", "wait_serving": "a", "wait_joined": "bc"}


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("daemon", {"restart_daemon": "a", "wait_serving": "a"}),
        ("check", {"restart_daemon": "a", "wait_serving": "a"}),
        ("reload", {"restart_daemon": "a", "reload": "a", "wait_serving": "a"}),
        ("refused", {"wait_serving": "a"}),
    ],
)
def test_daemons_that_took_over_go_back_under_their_ranks_unless_the_spec_was_at_fault(
    stage, expected
):
    planned = plan(text=OTHER_SPEC, **everywhere(**OUTDATED))
    back = rollback(planned, stage, **everywhere(upgrading=True, before=record()))
    assert steps(back) == expected
    assert back["restores_version"] == (stage != "refused")


def test_a_deployment_that_has_never_served_does_not_condemn_a_version():
    hosts = everywhere(upgrading=True, state="starting", before=record("stopped", ""))
    back = rollback(plan(**everywhere(**ABSENT)), "serving", **hosts)
    assert (back["restores_version"], back["changes"]) == (False, {})


@pytest.mark.parametrize(("key", "name"), [("trtllm_serve", "trtllm-serve"), ("vllm", "vLLM")])
def test_a_missing_server_is_named_with_its_key(key, name):
    [problem] = plan(b=host(**ABSENT, missing=[key]))["problems"]
    assert f"On b: {name} is missing." in problem
    assert f"`{key}` in the spec" in problem


def printed_status(role, taken=()):
    member = {"host": "a", "role": role, "gpus": [], "taken_gpus": taken}
    status = {"deployment": "chat", "host": "a", "state": "serving", "members": [member]}
    return json.dumps({"deployments": [status]})


@pytest.mark.parametrize(
    ("before", "after", "taken", "unfit"),
    [
        ("worker", "waiting", [], ["chat"]),
        ("spare", "absent", [], ["chat"]),
        ("head", "spare", [], []),
        ("worker", "waiting", [0], []),
        ("waiting", "waiting", [], []),
        ("drained", "waiting", [], []),
    ],
)
def test_patching_stops_at_a_host_that_the_patch_has_made_unfit(before, after, taken, unfit):
    record = filters.patch_plan(printed_status(before))
    assert filters.newly_unfit(printed_status(after, taken), record) == unfit
