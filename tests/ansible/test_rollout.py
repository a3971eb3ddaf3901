"""The life of three hosts under the playbooks, in order. Each test leaves `chat` serving."""

import base64
import contextlib
import copy
import importlib.util
import json
import os
import re
import shutil
import signal

import pytest

from tests.ansible import sources
from tests.ansible.site import NO_CACHE, TRITON, ManagedSite, exists, folders
from tests.ansible.traffic import no_failed_request
from tests.hosts import image, needs, waiting
from tests.hosts.cluster import SHARE
from tests.stand_ins import on_hosts
from trtd._mesh import wire

pytestmark = pytest.mark.hosts

FAILED, UNREACHABLE = 2, 4
UNIT = "/etc/systemd/system/trtd@.service"
NEXT_VERSION = "99.0.0"
ODD_TEXT = "a \"b\" 'c' \\n \\ $1 $$ %i #d\té 🙂 [x] = y"
LOUDLY = ("-vvv", "--diff")
BOOT_ID = "/proc/sys/kernel/random/boot_id"
COUNT_RANKS_AND_NOTE_THE_BOOT = f"(pgrep --count tritonserver; cat {BOOT_ID}) > /root/patched"
PAUSING_TRTCTL = """#!/bin/sh
case "$*" in *--dry-run*) exec /root/trtctl "$@" ;; esac
touch /run/paused
while [ -e /run/paused ]; do sleep 0.1; done
"""


@pytest.fixture(scope="module")
def bare(boot_for_module, layers):
    if not importlib.util.find_spec("ansible"):
        needs.skip_outside_ci("Ansible is not installed. It needs Python 3.11.")
    cluster = boot_for_module(4, bare=True, read_only=folders())
    return ManagedSite(cluster, image.wheel_of(layers))


@pytest.fixture
def site(bare):
    """The hosts with trtd on them, also for a test that is run alone."""
    if not exists(bare.node2, UNIT):
        bare.play("rollout.yml")
    return bare


@contextlib.contextmanager
def changed(table, **keys):
    before = copy.copy(table)
    table.update(keys)
    try:
        yield
    finally:
        table.clear()
        table.update(before)


def assert_no_key_shows(site, run):
    journals = [host.journal() for host in site.hosts]
    for name in ("chat", "side"):
        stored = site.node2.run("cat", f"/etc/trtd/{name}.key")
        for form in (stored.split()[-1], base64.b64encode(stored.encode()).decode()[-48:]):
            assert not any(form in text for text in (run.output, *journals))


def test_a_missing_triton_and_driver_are_named_before_anything_changes(bare):
    with changed(bare.chat["spec"], tritonserver=None, declared_gpus=None):
        run = bare.play("rollout.yml", status=FAILED)
    assert run.says("chat: On node1, node2, node3: Triton is missing.")
    assert run.says("chat: On node1, node2, node3: The NVIDIA driver is missing")
    assert set(bare.files().values()) == {""}


def test_bare_hosts_serve_from_a_folder_of_wheels_with_one_fork(bare):
    rehearsal = bare.play("rollout.yml", "--check", "--diff")
    assert rehearsal.says('+hosts = [ + "node1", + "node2", + "node3", +]')
    assert set(bare.files().values()) == {""}
    env = "/opt/trtd/versions/" + re.search(r"Install trtd (\S+) on", rehearsal.output)[1]
    bare.node3.write(f"{env}/bin/trtctl", "What an interrupted install has left.")
    # node3 gets pip and every dependency. Compiling those would take long.
    bare.node3.run("touch", NO_CACHE)
    pip_args = "{{ ['--no-compile'] if inventory_hostname == 'node3' else [] }}"

    with changed(bare.variables, trtd_pip_args=pip_args):
        run = bare.play("rollout.yml", "--forks=1", *LOUDLY)

    bare.node3.run("rm", NO_CACHE)
    assert bare.generations() == {"chat": 1, "side": 1}
    assert bare.members() == ["node1", "node2", "node3"]
    assert bare.envs() == {env}
    assert_no_key_shows(bare, run)
    assert bare.key(bare.node2) != bare.key(bare.node2, "side")
    assert not exists(bare.node1, "/etc/trtd/side.key")
    for host in bare.hosts:
        assert host.run("stat", "--format=%U %a", "/etc/trtd/chat.key") == "trtd 600\n"
        assert host.property("trtd@chat", "UnitFileState") == "enabled"
        unit = host.run("trtctl", "files", "trtd@.service", "--bin-dir=/usr/local/bin")
        assert unit in host.run("cat", UNIT)


def test_a_second_run_changes_nothing(site):
    before = site.files(), site.daemons(), site.generations()
    assert site.play("rollout.yml").changed == 0
    assert (site.files(), site.daemons(), site.generations()) == before


def test_no_host_is_patched_under_a_deployment_without_replicas(site):
    generations = site.generations()
    run = site.play("patch.yml", status=FAILED)
    assert run.says("This host has ranks of chat, which has no `replicas`")
    assert site.generations() == generations


def test_a_deployment_is_not_changed_on_some_of_its_hosts(site):
    before = site.files()
    with (
        changed(site.chat["spec"], stop_timeout=7),
        changed(vars(site.controller), unreachable={"node3"}),
    ):
        run = site.play("rollout.yml", "--limit=!node1", status=UNREACHABLE)
    assert run.says("chat: The deployment's hosts change together, and node1, node3 cannot be")
    assert site.files() == before


def test_a_spec_that_is_refused_or_rolled_back_does_not_stay(site):
    files, daemons, generations = site.files(), site.daemons(), site.generations()
    with (
        changed(site.chat["spec"], model_repository="/models/absent"),
        changed(site.side["spec"], server_args=["--no-such-flag"]),
    ):
        run = site.play("rollout.yml", status=FAILED)
    assert run.says("The change to chat failed, and was undone.")
    assert run.says("/models/absent")
    assert run.says("side serves as it did before.")
    assert (site.files(), site.daemons()) == (files, daemons)
    now = site.generations()
    assert now["chat"] == generations["chat"]
    assert now["side"] > generations["side"]


def kill_a_rollout_before_its_reload(site):
    host = site.node1
    trtctl = host.run("realpath", "/usr/local/bin/trtctl").strip()
    host.run("mv", trtctl, "/root/trtctl")
    host.run("install", "/dev/stdin", trtctl, stdin=PAUSING_TRTCTL)
    with site.controller.begin("rollout.yml") as play:
        try:
            waiting.until(lambda: exists(host, "/run/paused"), "the play to come to its reload")
        finally:
            os.killpg(play.pid, signal.SIGKILL)
            host.run("mv", "/root/trtctl", trtctl)
    host.run("rm", "/run/paused")


def test_a_changed_spec_is_one_reload_also_after_a_run_that_was_killed(site):
    """The change to `chat` takes two runs, and that to `side` only the second."""
    files, daemons, generations = site.files(), site.daemons(), site.generations()
    site.chat["spec"]["env"]["GREETING"] = ODD_TEXT
    assert site.play("rollout.yml", "--check", "--diff").says("+GREETING = ")
    assert site.files() == files

    kill_a_rollout_before_its_reload(site)
    assert all("GREETING = " in each.run("cat", "/etc/trtd/chat.toml") for each in site.hosts)
    assert site.generations() == generations

    site.side["spec"]["env"]["GREETING"] = ODD_TEXT
    site.play("rollout.yml")

    assert site.generations() == {name: number + 1 for name, number in generations.items()}
    assert site.daemons() == daemons
    assert not any(exists(each, "/var/lib/trtd-rollout") for each in site.hosts)
    for rank in (*site.status()["ranks"], *site.status("side")["ranks"]):
        environment = site.host(rank["host"]).run("cat", f"/proc/{rank['pid']}/environ")
        assert f"GREETING={ODD_TEXT}" in environment.split("\0")


def test_the_head_is_removed_and_comes_back_as_a_new_first_host(site):
    """Meanwhile `side` moves to other ports, for which trtd's dry run asks for a restart."""
    node1, key, before = site.node1, site.key(site.node2), site.daemons()
    side = ("side", "node2")
    site.side["spec"]["port_base"] = 8200
    with changed(site.chat, hosts=["node2", "node3"]):
        run = site.play("rollout.yml")
    generations, others = site.generations(), site.daemons()
    assert run.says("side: restart on node2.")
    assert site.status("side")["endpoints"]["http"].endswith(":8200")
    assert others[side] != before[side]
    assert [each["host"] for each in site.status()["members"]] == ["node2", "node3"]
    del before["chat", "node1"]
    assert others == before | {side: others[side]}
    assert node1.run("ls", "/etc/trtd") == ""
    assert node1.property("trtd@chat", "UnitFileState") == "disabled"

    site.play("uninstall.yml", "--limit=node1", "--extra-vars=trtd_purge=true")
    assert site.files()["node1"] == ""
    assert not exists(node1, "/var/lib/trtd")

    site.play("rollout.yml")
    assert site.members() == ["node1", "node2", "node3"]
    assert [site.key(host) for host in site.hosts] == [key] * 3
    assert site.generations() == generations
    assert others.items() < site.daemons().items()


def test_a_new_key_needs_no_relaunch(site):
    old, daemons, generations = site.key(site.node1), site.daemons(), site.generations()

    run = site.play("rekey.yml", *LOUDLY)

    [new] = {site.key(host) for host in site.hosts}
    assert new != old
    assert_no_key_shows(site, run)
    assert (site.daemons(), site.generations()) == (daemons, generations)
    # Only a daemon that has just read the file shows which key the others use.
    site.spare().run("systemctl", "restart", "trtd@chat")
    assert site.members() == ["node1", "node2", "node3"]


def test_a_member_with_another_version_of_the_mesh_says_so(site):
    generations, odd, head = site.generations(), site.spare(), site.host(site.status()["head"])
    copy_trtd = f"""
        mkdir /opt/other; cd /opt/other
        cp -a "$(dirname "$(realpath /usr/local/bin/trtd)")"/../lib/python3*/site-packages/trtd* .
        sed -i 's/^VERSION = [0-9]*/VERSION = {wire.VERSION + 1}/' trtd/_mesh/wire.py
    """
    drop_in = "/run/systemd/system/trtd@chat.service.d/other.conf"

    def said(host):
        findings = site.status(host=host)["findings"]
        return [each for each in findings if each["cause"] == "mesh-version-mismatch"]

    odd.run("sh", "-ec", copy_trtd)
    odd.write(drop_in, "[Service]\nEnvironment=PYTHONPATH=/opt/other\n")
    odd.run("sh", "-ec", "systemctl daemon-reload; systemctl restart --no-block trtd@chat")
    try:
        [finding] = waiting.until(lambda: said(head), "the head to say so")
        assert finding["where"] == odd.name
        assert f"version {wire.VERSION + 1} of" in finding["message"]
        waiting.until(lambda: said(odd), f"{odd.name} to say so")
    finally:
        odd.run("rm", drop_in)
        odd.run("sh", "-ec", "systemctl daemon-reload; systemctl restart trtd@chat")
    waiting.until(lambda: not said(head), "the finding to go")
    assert site.generations() == generations


def test_a_wheel_that_fails_on_the_last_host_is_rolled_back_under_the_ranks(site):
    """The wheel has the number of the version that runs, and only its content tells it apart."""
    files, envs, head = site.files(), site.envs(), site.status()["head"]
    failure = f"if __import__('socket').gethostname() == {head!r}: raise SystemExit('Broken.')\n"
    edits = {
        "trtd/_daemon/run.py": (r"\A", failure),
        "trtd/_files/units/trtd@.service": ("^Description=", "Description=Broken "),
    }
    broken = sources.edited_wheel(site.wheel, site.scratch / "broken", edits)
    spare = ("chat", site.spare().name)
    before = site.daemons()[spare]

    with (
        site.undisturbed(),
        changed(site.variables, trtd_source=str(broken)),
        changed(site.chat["spec"], stop_timeout=7),
    ):
        run = site.play("rollout.yml", status=FAILED)

    assert run.says("does not take over, and was rolled back.")
    assert run.says(f"[upgrade-failed] {head}: ")
    assert run.says("(Broken)")
    assert run.says("chat serves as it did before.")
    assert site.daemons()[spare] != before
    assert (site.files(), site.envs()) == (files, envs)
    assert site.members() == ["node1", "node2", "node3"]
    assert site.play("rollout.yml", "--check").changed == 0


def test_the_role_goes_back_to_0_2_0_and_leaves_it_with_one_load_each(site):
    """The second run also adds stand-ins for vLLM and trtllm-serve, which 0.2.0 cannot serve."""
    generations = site.generations()
    with (
        changed(site.variables, trtd_source=str(sources.released())),
        changed(site.chat["spec"], drain_delay=None),  # 0.2.0 lacks that key
        changed(site.side["spec"], drain_delay=None),
    ):
        run = site.play("rollout.yml")
    assert run.says("This version cannot take over the ranks that run.")
    assert "supervisor_pid" not in site.status()["members"][0]
    assert site.generations() == {name: number + 1 for name, number in generations.items()}
    folder = site.cluster.share / "stand-ins"
    specs = on_hosts.specs(folder, seen_at=f"{SHARE}/stand-ins", python=TRITON)
    site.variables["trtd_deployments"] += [
        {"name": server, "hosts": ["node2", "node3"], "spec": keys}
        for server, keys in specs.items()
    ]

    site.play("rollout.yml")

    assert all(each["supervisor_pid"] for each in site.status()["members"])
    assert site.generations() == {name: number + 2 for name, number in generations.items()}
    for server in specs:
        status = site.status(server)
        assert (status["state"], status["generation"]) == ("serving", 1), status
        assert on_hosts.chat(site.cluster, status)


def test_a_new_version_from_git_takes_over_the_ranks_of_every_server(site):
    """It has another unit too. The environment of the supervisors and keepers must stay."""
    [old], host = site.envs(), site.node3
    repository = site.cluster.share / "trtd.git"
    sources.repository(repository, version=NEXT_VERSION, tag="next")
    host.run("mkdir", "/opt/trtd/versions/unused")
    # As if a version had been in use since the one that the supervisors and keepers run.
    host.run("cp", "--archive", "--link", old, "/opt/trtd/versions/previous")
    previous = (f"/opt/trtd/versions/previous/bin/{each}" for each in ("trtd", "trtctl"))
    host.run("ln", "-sf", *previous, "/usr/local/bin/")
    site.variables["trtd_source"] = f"git+file://{SHARE}/trtd.git@next"
    site.variables["trtd_pip_args"] = ["--no-build-isolation"]  # the hosts reach no index

    with site.undisturbed():
        site.play("rollout.yml")

    [new] = site.envs()
    assert new != old
    for each in site.variables["trtd_deployments"]:
        assert {one["version"] for one in site.status(each["name"])["members"]} == {NEXT_VERSION}
    assert host.property("trtd@chat", "Description").startswith(NEXT_VERSION)
    kept = host.run("find", "/opt/trtd/versions", "-mindepth", "1", "-maxdepth", "1").split()
    assert set(kept) == {old, new, "/opt/trtd/versions/previous"}


def test_replicas_behind_haproxy_get_a_new_model_and_patched_hosts_with_no_failed_request(site):
    """`chat` becomes two replicas of one rank, with one spare, and the other deployments go."""
    for each in site.variables["trtd_deployments"][1:]:
        each["hosts"] = []
    one_rank = {"model_repository": site.side["spec"]["model_repository"]}
    site.chat["spec"] |= one_rank | {"replicas": 2, "min_ready_time": 0, "drain_delay": None}
    site.chat["proxy"] = {"hosts": [site.proxy.name], "http": "0.0.0.0:80", "grpc": "0.0.0.0:81"}
    site.play("rollout.yml")
    assert site.node2.run("ls", "/etc/trtd").split() == ["chat.key", "chat.toml"]
    [first] = {each["revision"] for each in site.status()["replicas"]}

    slower = site.cluster.share / "slower"
    shutil.copytree(site.cluster.share / "side/repository", slower)
    with (slower / "tensorrt_llm/1/model.py").open("a") as model:
        model.write("__import__('time').sleep(1)\n")
    site.chat["spec"]["model_repository"] = f"{SHARE}/slower"
    site.chat["proxy"]["grpc"] = "0.0.0.0:82"  # so that HAProxy is reloaded under the clients
    patch = site.scratch / "patch.json"
    patch.write_text(json.dumps([{"ansible.builtin.shell": COUNT_RANKS_AND_NOTE_THE_BOOT}]))
    site.variables["trtd_patch_tasks"] = str(patch)

    with contextlib.ExitStack() as stack:
        stack.enter_context(no_failed_request(site.cluster, {"http": site.proxy.name}))
        site.play("rollout.yml")
        assert "0.0.0.0:82" in site.proxy.listening()
        [second] = {each["revision"] for each in site.status()["replicas"]}
        assert second != first

        for host in site.hosts:
            stack.enter_context(host.able_to_reboot())
        site.play("patch.yml")

    status = site.status()
    assert [each["state"] for each in status["replicas"]] == ["serving"] * 2
    assert not {each["role"] for each in status["members"]} & {"drained", "absent"}
    for host in site.hosts:
        ranks, boot = host.run("cat", "/root/patched").split()
        assert (ranks, boot in host.run("cat", BOOT_ID)) == ("0", False)


def test_uninstalling_keeps_specs_keys_and_state(site):
    key = site.key(site.node1)
    assert all(exists(host, "/etc/needrestart/conf.d/trtd.conf") for host in site.hosts)
    assert site.play("uninstall.yml", "--check", "--limit=node2").changed > 0
    assert site.status()["state"] == "serving"

    site.play("uninstall.yml")

    for host in site.hosts:
        assert [each for each in host.processes().values() if each.user == "trtd"] == []
        places = ("/etc/systemd", "/etc/needrestart", "/usr/local/bin")
        assert host.run("find", *places, "-name", "trt*") == ""
        assert not exists(host, "/opt/trtd")
        assert site.key(host) == key
        assert exists(host, f"/var/lib/trtd/chat/{host.name}/state.json")
    assert site.play("uninstall.yml", "--limit=node2").changed == 0
