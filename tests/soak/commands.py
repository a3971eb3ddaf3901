"""An operator's commands: the planned changes, and those that must disturb nothing."""

import json
import sys
import time
from functools import partial

from tests.hosts import image
from tests.hosts.cluster import SHARE
from tests.hosts.haproxy import PROXY
from tests.soak import judge
from tests.soak.rig import BROKEN, REPLICAS, UNFINISHED, version_of
from tests.soak.series import Ends, Sort

_TIMEOUT = ("--timeout", "70")
_CHAT = """
import pathlib, sys, tempfile
from tests.gateway import support
with tempfile.TemporaryDirectory() as folder:
    tokenizer = support.tokenizer_folder(pathlib.Path(folder))
    with support.gateway("--triton", sys.argv[1], "--tokenizer", tokenizer) as client:
        if sys.argv[2] == "asks":
            assert support.whole(client, tokenizer.name, max_tokens=4)[1::2] == ("length", 4)
"""


def trtctl(scene, host, *words, exits=(0,), result=None):
    """Run it, and hold it to one of those exit codes, and to that result if there is one."""
    done = host.attempt("trtctl", *words)
    if scene.ended.get(host) is Ends.SUPERVISOR and scene.episode.has_fault and done.returncode:
        exits, result = (done.returncode,), None  # it may have lost its power
        words = tuple(word for word in words if word != "--json")
    complaints = judge.of_command(words, done, exits=exits, result=result)
    assert not complaints, f"On {host.name}: {complaints[0]}"
    return done.stdout


def _change(scene, aim, *words, result=None, then=lambda _: None):
    """Begin a planned change. With a fault on top, it only has to end in order."""
    host = scene.rig.proxy if aim.pick % 3 == 0 else scene.member(aim.pick)
    words = (*words, scene.rig.name, "--json", *(() if words[0] == "resume" else _TIMEOUT))

    def run():
        if scene.episode.has_fault:
            trtctl(scene, host, *words, exits=(0, 1))
        else:
            exits = (1,) if result in ("refused", "rolled-back") else (0,)
            then(json.loads(trtctl(scene, host, *words, exits=exits, result=result)))

    scene.in_background(run)


def _try_version(scene, version):
    """Note a rollout that may go back. The link then follows whichever version serves."""
    rig = scene.rig
    scene.versions.add(version)
    scene.loads += rig.replicas * (2 if scene.episode.has_fault else 1)
    scene.expected_version = None if scene.episode.has_fault else version
    if scene.episode.has_fault:
        scene.chores.append(partial(_put_link_back, scene))


def _put_link_back(scene):
    scene.rig.link_to(version_of(scene.whole()))
    trtctl(scene, scene.rig.hosts[0], "reload", "--json", *_TIMEOUT)


def update(scene, aim):
    rig, serving = scene.rig, version_of(scene.before)
    rig.link_to(version := rig.new_version(unlike=rig.answers[serving]))
    rig.earlier_version = serving
    _try_version(scene, version)
    _change(scene, aim, "reload", result="switched")


def roll_back(scene, aim):
    _try_version(scene, scene.rig.earlier_version)
    if not scene.episode.has_fault:
        scene.chores.append(partial(_put_link_back, scene))
    _change(scene, aim, "rollback", result="switched")


def update_to_broken(scene, aim):
    scene.rig.link_to(BROKEN)
    scene.loads += 2 if scene.episode.has_fault else 1  # a fault may leave no room for a copy
    scene.chores.append(partial(_put_link_back, scene))
    _change(scene, aim, "reload", result="rolled-back")


def update_to_unfinished(scene, aim):
    scene.rig.link_to(UNFINISHED)
    scene.chores.append(partial(scene.rig.link_to, version_of(scene.before)))
    _change(scene, aim, "reload", result="refused")


def reload_unchanged(scene, aim):
    _change(scene, aim, "reload", result="unchanged")


def change_key(scene, aim):
    scene.rig.hosts[0].run("trtctl", "keygen", "--force")
    scene.rig.share_key()
    _change(scene, aim._replace(pick=1), "reload", result="applied")  # a member has the old key


def change_count(more, scene, aim):
    scene.rig.set_replicas(REPLICAS + more)
    scene.rig.share_key()
    scene.loads += more
    _change(scene, aim, "reload", result="applied")


def restart(scene, aim):
    def check(status):
        old = [each["ranks"] for each in scene.before["replicas"]]
        assert not any(each["ranks"] in old for each in status["replicas"]), status

    scene.loads += scene.rig.replicas
    _change(scene, aim, "restart", then=check)


def drain(scene, aim):
    def check(status):
        assert not any(aim.host.name in each["hosts"] for each in status["replicas"]), status

    scene.rig.drained = aim.host
    scene.loads += len(scene.copies_on(aim.host))
    _change(scene, aim, "drain", aim.host.name, then=check)


def resume(scene, aim):
    def check(status):
        assert "drained" not in {each["role"] for each in status["members"]}, status

    _change(scene, aim, "resume", scene.rig.drained.name, then=check)


def upgrade(scene, aim):
    def check(report):
        outcomes = [(each["result"], each["version"]) for each in report["members"]]
        assert outcomes == [("restarted", version)] * len(scene.rig.hosts), report

    def note_times():
        scene.struck_at.update(dict.fromkeys(scene.rig.hosts, time.monotonic()))

    version = scene.rig.install_next_build()
    for host in scene.rig.hosts:
        scene.ended.setdefault(host, Ends.DAEMON)
    scene.chores.append(note_times)
    _change(scene, aim, "restart-daemon", then=check)


def stop_and_start(scene, aim):
    def start(_):
        rig.systemctl("stop")  # which waits for the units
        rig.assert_stopped_cleanly()
        rig.start_members()

    rig = scene.rig
    scene.ended.update(dict.fromkeys(rig.hosts, Ends.SUPERVISOR))
    scene.loads += rig.replicas
    _change(scene, aim, "stop", then=start)


def ask(words, scene, aim, *, anywhere=True, needs_calm=False):
    """A command about the deployment. It may say no while that is broken, or being changed."""
    rig, kinds = scene.rig, [step.kind for step in scene.episode.steps]
    host = rig.proxy if anywhere and aim.pick % 3 == 0 else aim.host
    is_hindered = any(kind.sort is not Sort.CHANGE or kind.interrupts for kind in kinds)
    is_hindered |= host is rig.proxy and any("keygen" in kind.commands for kind in kinds)
    exits = (0, 1) if is_hindered or (needs_calm and kinds) else (0,)
    as_json = ("--json",) * (aim.pick % 2 and words[0] != "logs")
    scene.in_background(partial(trtctl, scene, host, *words, rig.name, *as_json, exits=exits))


def explain(scene, aim):
    """Explain the newest incident. Before the first, it says that there is none."""
    words = ("explain", "--incident", scene.rig.name, "--json")
    scene.in_background(partial(trtctl, scene, aim.host, *words, exits=(0, 1)))


def run_offline(words, scene, _aim):
    """A command that needs no daemon, and so must always succeed."""
    scene.in_background(trtctl, scene, scene.rig.proxy, *words)


def init(scene, aim):
    model = f"{SHARE}/{scene.rig.name}/a"
    run_offline(("init", model, "/tmp/new.toml", "--force", "--json"), scene, aim)


def with_folder(words, scene, _aim):
    """As `run_offline`, with a new folder as the last word."""

    def run():
        folder = proxy.run("mktemp", "--directory").strip()
        trtctl(scene, proxy, *words, f"{folder}/new")
        proxy.run("rm", "--recursive", folder)

    proxy = scene.rig.proxy
    scene.in_background(run)


def chat_by_gateway(scene, _aim):
    """It runs beside the clients, since the hosts lack what the gateway needs."""
    is_served = not any(kind.interrupts or kind.cuts is not None for kind in scene.episode.kinds)
    program = (sys.executable, "-c", _CHAT, f"{PROXY}:8001", "asks" if is_served else "starts")
    scene.in_background(scene.rig.cluster.client.run, "env", "--chdir", image.CHECKOUT, *program)
