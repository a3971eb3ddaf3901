"""What the role decides in the cases that the hosts' story does not come to."""

import json

import pytest

from tests.ansible.plugins import filters

OLD, NEW = "/opt/trtd/versions/old", "/opt/trtd/versions/new"
SPEC = 'hosts = ["a", "b", "c"]\n'
STOPPED = {"state": "stopped", "command": "", "invocation": ""}
ABSENT = STOPPED | {"enabled": False, "spec": "", "key": "", "key_is_private": False}


def links(env):
    return [f"{env}/bin/trtd", f"{env}/bin/trtctl"]


def record(state="ready", spec=SPEC):
    return {"state": state, "invocation": "1", "links": [], "spec": spec}


def host(*, upgrading=False, **member):
    """One that serves from NEW, unless the arguments say otherwise."""
    serving = {
        "state": "ready",
        "enabled": True,
        "invocation": "1",
        "command": f"{NEW}/bin/trtd",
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
        "unit": f"ExecStart={NEW}/bin/trtd",
        "links": links(NEW),
        "before": record() | {"links": links(OLD)} if upgrading else None,
        "deployments": {"chat": serving | member},
    }
    return {"survey": {"rc": 0, "stdout": json.dumps(survey)}, "wishes": {"new_key": False}}


def plan(*, members="abc", text=SPEC, has_key=True, addresses=None, **hosts):
    wish = {"hosts": list(members), "text": text, "has_key": has_key}
    wish["addresses"] = {name: name for name in members} | (addresses or {})
    hosts = {name: host() for name in "abc"} | hosts
    wanted = {"problems": [], "deployments": {"chat": wish}}
    return filters.plan(hosts, wanted, {"env": NEW, "name": "new"})


def having(planned, step):
    return "".join(name for name in "abc" if filters.steps(planned["changes"], name)[step])


def steps(planned):
    """The hosts of each step that touches a daemon, and has any."""
    names = ("stop", "start", "reload", "watch", "join")
    return {step: hosts for step in names if (hosts := having(planned, step))}


def everywhere(**member):
    return {name: host(**member) for name in "abc"}


def test_a_first_host_that_returns_with_an_old_key_gets_the_key_of_the_others():
    planned = plan(a=host(key="stale"))
    assert (having(planned, "give_key"), having(planned, "take_key")) == ("b", "a")
    assert steps(planned) == {"stop": "a", "start": "a", "watch": "b", "join": "a"}


def test_the_key_of_a_ready_member_beats_that_of_more_stopped_ones():
    planned = plan(a=host(key="stale", **STOPPED), b=host(key="stale", **STOPPED))
    assert having(planned, "give_key") == "c"


def test_a_key_of_ones_own_is_left_alone():
    assert plan(has_key=False, **everywhere(key="", key_is_private=False))["summary"] == []
    assert having(plan(members="", has_key=False), "lose_key") == ""


def test_a_member_restarts_to_take_another_address():
    planned = plan(text='hosts = ["a", "b-ib", "c"]\n', addresses={"b": "b-ib"})
    assert steps(planned) == {"stop": "b", "start": "b", "reload": "a", "watch": "a", "join": "b"}


def test_a_deployment_in_a_container_is_refused():
    [problem] = plan(b=host(has_own_unit=True, command="podman run"))["problems"]
    assert problem.startswith("chat: On b: It has a unit of its own")


def test_only_the_member_of_an_old_version_restarts():
    planned = plan(b=host(command=f"{OLD}/bin/trtd"))
    assert steps(planned) == {"stop": "b", "start": "b", "watch": "a", "join": "b"}


@pytest.mark.parametrize(
    "member",
    [
        {},
        {"spec": f"{SPEC}port_base = 9000\n", "before": record()},  # written, then interrupted
    ],
)
def test_new_ports_restart_the_gang(member):
    planned = plan(text=f"{SPEC}port_base = 9000\n", **everywhere(**member))
    assert steps(planned) == {"stop": "abc", "start": "abc", "watch": "a", "join": "bc"}


def test_a_gang_that_has_never_been_ready_restarts_only_for_a_change():
    hosts = everywhere(state="starting")
    assert steps(plan(**hosts)) == {}
    assert steps(plan(text="mended", **hosts))["stop"] == "abc"


def test_no_hosts_remove_the_deployment():
    planned = plan(members="")
    assert steps(planned) == {"stop": "abc"}
    assert {having(planned, step) for step in ("leave", "lose_key", "disable")} == {"abc"}


def test_the_gpus_are_counted_before_a_host_stops_unless_another_takes_its_place():
    shorter = {"members": "bc", "text": "shorter"}
    assert having(plan(**shorter), "count_gpus") == "b"
    assert having(plan(**shorter, c=host(**ABSENT)), "count_gpus") == ""


def test_a_check_does_not_mind_the_ports_of_a_deployment_that_leaves():
    new = {"check": ["a"], "start": ["a"]}
    assert filters.steps({"new": new}, "a")["offline"] == []
    old = {"stop": ["a"], "leave": ["a"]}
    assert filters.steps({"new": new, "old": old}, "a")["offline"] == ["new"]


def test_a_deployment_wholly_outside_the_limit_is_left_alone():
    planned = plan(members="xy", **everywhere(**ABSENT))
    assert planned["problems"] == planned["summary"] == []


def test_a_host_is_not_removed_behind_the_back_of_the_others():
    [problem] = plan(members="xy")["problems"]
    assert "x, y cannot be reached, or is not in the play" in problem


def retreat(planned, stage, **hosts):
    failure = {"name": "chat", "host": "a", "stage": stage}
    return filters.retreat(hosts, planned["changes"], [failure], "new")


def test_a_host_that_was_stopped_for_a_refused_list_comes_back():
    planned = plan(members="ab", text="shorter")
    hosts = everywhere(before=record()) | {"c": host(before=record(), **STOPPED)}
    back = retreat(planned, "refused", **hosts)
    assert steps(back) == {"start": "c", "watch": "a", "join": "c"}
    assert having(back, "record") == "abc"


def test_a_host_that_does_not_join_is_stopped_and_the_old_list_is_reloaded():
    planned = plan(text="longer", c=host(**ABSENT))
    hosts = everywhere(before=record()) | {"c": host(before=record("stopped", ""))}
    assert steps(retreat(planned, "serves", **hosts)) == {"stop": "c", "reload": "a", "watch": "a"}


def test_an_interrupted_upgrade_can_still_be_rolled_back():
    hosts = everywhere(upgrading=True, state="starting", invocation="2", before=record())
    back = retreat(plan(**hosts), "serves", **hosts)
    assert "rolled back" in back["headline"]
    assert (back["restores_version"], having(back, "record")) == (True, "abc")
    assert steps(back) == {"stop": "abc", "start": "abc", "watch": "a", "join": "bc"}


def test_a_deployment_that_has_never_served_does_not_condemn_a_version():
    hosts = everywhere(upgrading=True, state="starting", before=record("stopped", ""))
    back = retreat(plan(**everywhere(**ABSENT)), "serves", **hosts)
    assert (back["restores_version"], back["changes"]) == (False, {})
