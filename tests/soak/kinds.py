"""The faults. Each strikes a host, and leaves with the scene what will repair it."""

import contextlib
import signal
import time
from functools import partial

import psutil

from tests.cluster import faults
from tests.hosts import waiting
from tests.hosts.deployment import STATE
from tests.soak import rig as rigs
from tests.soak.series import ANY, HEAD, WORKER, Kind, Moment, Step
from trtd._core.config import HEARTBEAT, OVERDUE, PROBE_INTERVAL, SILENCE
from trtd._daemon import records
from trtd._host.gpu_watch import LOOK_INTERVAL

# For how long /ready may stay 200 with no token, by the table in docs/operating.md.
AT_ONCE = 0.0
SILENT = max(SILENCE, OVERDUE) + HEARTBEAT
STALL = rigs.SHORT_TIMEOUTS["stall_timeout"] + PROBE_INTERVAL

_SQUAT = """
import socket, time
while True:
    try:
        with socket.create_server(("", 8001)):
            time.sleep(3600)
    except OSError:
        time.sleep(0.05)
"""


def kill(find, scene, host, number=signal.SIGKILL):
    try:
        scene.process(find, host).send_signal(number)
    except psutil.NoSuchProcess:
        if scene.status["state"] != "loading":  # a load may fail by itself first
            raise


kill_server = partial(kill, faults.server)


def freeze(find, scene, host):
    scene.process(find, host).suspend()


def freeze_briefly(scene, host):
    _suspend_until_repair(scene, scene.process(faults.stub, host))


def freeze_member_briefly(scene, host):
    daemon = scene.daemon(host)
    for process in (daemon.parent(), daemon):  # or the supervisor would replace it
        _suspend_until_repair(scene, process)


def _suspend_until_repair(scene, process):
    def resume():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()

    process.suspend()
    scene.repairs.append(resume)


def spoil_next_load(switch, scene, host):
    with _switched_on(scene, switch):
        kill_server(scene, host)
        scene.wait_for_failure(scene.status["generation"] + 1)


def spoil_answers(scene, _host):
    with _switched_on(scene, "spoiled"):
        scene.wait_for_failure(scene.status["generation"])


@contextlib.contextmanager
def _switched_on(scene, name):
    scene.rig.switch(name).touch()
    try:
        yield
    finally:
        scene.rig.switch(name).unlink()


def harmless_xid(scene, host):
    _watched(scene, host).xid(0, 31)
    scene.repairs.append(lambda: None)  # so that the scene waits to see that nothing follows


def break_gpu(damage, scene, host):
    machine = _watched(scene, host)
    damage(machine)
    scene.out.add(host)
    scene.repairs += [partial(machine.set_gpus, 1), partial(machine.set_hung, hung=False)]

    def clear():
        host.run("trtctl", "quarantine", "clear", "--host", host.name)

    scene.chores.insert(0, clear)  # before any chore that waits for service


def _watched(scene, host):
    machine = scene.rig.machines[host]
    (pid,) = (each["pid"] for each in scene.status["members"] if each["host"] == host.name)
    waiting.until(lambda: machine.watched(pid), f"{host.name} to watch its GPU")
    return machine


def hold_gpu_memory(scene, host):
    machine = scene.rig.machines[host]
    machine.hold(0, 79 << 30, pid=1)
    scene.out.add(host)
    scene.repairs.append(partial(machine.hold, 0, 0))
    kill_server(scene, host)


def take_port(scene, host):
    host.run("systemd-run", "--unit=stranger", "--collect", "python3", "-c", _SQUAT)
    scene.is_blocked = True
    scene.repairs.append(partial(host.run, "systemctl", "stop", "stranger"))
    kill_server(scene, host)


def unmount_model(scene, host):
    engine = scene.rig.folder / "engine"
    aside = engine.rename(engine.with_name("aside"))
    scene.is_blocked = True
    scene.repairs.append(partial(aside.rename, engine))
    kill_server(scene, host)


def lock_state(scene, host):
    folder = f"{STATE}/{scene.rig.name}/{host.name}"
    host.attempt("chmod", "-R", "a-w", folder)  # it fails if a draft goes meanwhile
    scene.repairs.append(partial(host.attempt, "chmod", "-R", "u+w", folder))
    kill_server(scene, host)


def end_member(name, scene, host):
    scene.rig.signal_member(host, name)
    scene.ended.add(host)


def stop(scene, host):
    stopping = scene.rig.begin("stop", host)
    scene.out.add(host)
    scene.ended.add(host)

    def start():
        assert stopping.wait(waiting.TIMEOUT) == 0
        scene.rig.assert_stopped_cleanly([host])
        host.run("systemctl", "start", "--no-block", scene.rig.unit)

    scene.repairs.append(start)
    return stopping


def cut_state_file(scene, host):
    stop(scene, host).wait(waiting.TIMEOUT)
    path = f"{STATE}/{scene.rig.name}/{host.name}/{records.STATE_FILE}"
    host.run("truncate", "--size=40", path)
    scene.chores.append(partial(host.run, "sh", "-c", 'rm "$0".*.unreadable', path))


def cut_power(scene, host):
    host.power_off()
    scene.out.add(host)
    scene.ended.add(host)
    scene.repairs.append(host.power_on)


def partition(scene, host):
    scene.rig.isolate(host)
    scene.out.add(host)
    scene.repairs.append(scene.rig.cluster.network.heal)


def partition_briefly(scene, host):
    scene.rig.isolate(host)
    time.sleep(PROBE_INTERVAL)
    scene.rig.cluster.network.heal()


def partition_one_way(scene, host):
    head, worker = scene.host("head"), scene.host("worker")
    scene.rig.cluster.network.drop([host], [worker if host is head else head])
    scene.out.add(worker)
    scene.repairs.append(scene.rig.cluster.network.heal)


def lose_packets(scene, host):
    network, others = scene.rig.cluster.network, set(scene.rig.hosts) - {host}
    network.drop([host], others, percent=5)
    network.drop(others, [host], percent=5)
    scene.repairs.append(network.heal)


def drain(scene, host):
    scene.command("drain", host.name)
    scene.out.add(host)
    scene.chores.insert(0, partial(host.run, "trtctl", "resume", host.name))


def restart(scene, _host):
    scene.command("restart")


def reload_model(version, result, scene, _host):
    rig = scene.rig
    others = (name for name in rigs.GOOD if not scene.status["repository"].endswith(name))
    rig.link_to(version or next(others))
    scene.command("reload", result=result)

    def put_link_back():
        rig.link_to(scene.serving_version())
        rig.hosts[0].run("trtctl", "reload")

    if result != "switched" or not scene.alone:
        scene.chores.append(put_link_back)


def reload_key(scene, _host):
    scene.rig.hosts[0].run("trtctl", "keygen", "--force")
    scene.rig.share_key()
    scene.command("reload", result="applied")


_death = partial(Kind, bound=AT_ONCE, leads=True, follows="meanwhile")
_of_host = partial(Kind, roles=ANY, leads=True, follows="always", bound=SILENT)
_of_gpu = partial(Kind, bound=AT_ONCE, lasts=True, leads=True, follows="launched")
_harmless = partial(Kind, relaunches=False, bound=STALL)
_tokenizer = partial(faults.stub, model="preprocessing")

KINDS = (
    _death("kill-server", kill_server, follows="launched", weight=4),
    _death("kill-stub", partial(kill, faults.stub), weight=3),
    _death("crash-stub", partial(kill, faults.stub, number=signal.SIGSEGV)),
    _death("kill-tokenizer", partial(kill, _tokenizer), roles=HEAD),
    _death("kill-wrapper", partial(kill, faults.wrapper)),
    _death("kill-mpi-daemon", partial(kill, faults.mpi_daemon), roles=WORKER),
    _death("kill-mpirun", partial(kill, faults.mpirun), roles=HEAD),
    _death("kill-keeper", partial(kill, faults.keeper)),
    Kind("crash-in-load", partial(spoil_next_load, "crash"), bound=AT_ONCE),
    Kind("endless-load", partial(spoil_next_load, "stuck"), bound=AT_ONCE, weight=0.3),
    Kind("failing-probe", spoil_answers, bound=STALL, roles=HEAD, weight=0.5),
    Kind("freeze-stub", partial(freeze, faults.stub), bound=STALL, leads=True, follows="meanwhile"),
    # Triton gives up on a stub of rank 0 that is frozen for a second.
    _harmless("freeze-stub-briefly", freeze_briefly, roles=WORKER),
    _harmless("harmless-xid", harmless_xid, weight=0.5),
    _of_gpu("fatal-xid", partial(break_gpu, lambda machine: machine.xid(0, 79))),
    _of_gpu("lose-gpu", partial(break_gpu, lambda machine: machine.lose(0)), bound=LOOK_INTERVAL),
    Kind(
        "hang-nvml",
        partial(break_gpu, lambda machine: machine.set_hung(hung=True)),
        bound=AT_ONCE,
        weight=0.2,
    ),
    Kind("hold-gpu-memory", hold_gpu_memory, bound=AT_ONCE, lasts=True, leads=True),
    Kind("take-port", take_port, bound=AT_ONCE, roles=HEAD),
    Kind("unmount-model", unmount_model, bound=AT_ONCE),
    Kind("lock-state", lock_state, bound=AT_ONCE, leads=True),
    Kind("cut-state-file", cut_state_file, bound=AT_ONCE, roles=ANY, ends_daemon=True),
    _of_host("kill-member", partial(end_member, "KILL"), ends_daemon=True, weight=2),
    _of_host("freeze-member", partial(end_member, "STOP"), ends_daemon=True),
    _harmless("freeze-member-briefly", freeze_member_briefly, roles=ANY),
    _of_host("stop", stop, bound=AT_ONCE, lasts=True, ends_daemon=True, weight=2),
    _of_host("cut-power", cut_power, lasts=True, ends_daemon=True, weight=3),
    _of_host("partition", partition, lasts=True, weight=1.5),
    _harmless("partition-briefly", partition_briefly, roles=ANY, bound=SILENT),
    Kind("partition-one-way", partition_one_way, bound=SILENT, lasts=True, leads=True),
    _harmless("lose-packets", lose_packets, roles=ANY, weight=0.5),
    Kind("drain", drain, bound=AT_ONCE, lasts=True, leads=True, is_command=True),
    _death("restart", restart, roles=HEAD, is_command=True),
    _death("reload", partial(reload_model, None, "switched"), roles=HEAD, is_command=True),
    Kind(
        "reload-broken",
        partial(reload_model, rigs.BROKEN, "rolled-back"),
        bound=AT_ONCE,
        roles=HEAD,
        leads=True,
        is_command=True,
    ),
    _harmless("reload-unfinished", partial(reload_model, rigs.UNFINISHED, "refused"), roles=HEAD),
    _harmless("reload-key", reload_key, roles=HEAD),
)


def step(name, role, moment=Moment.ALONE):
    (kind,) = (kind for kind in KINDS if kind.name == name)
    return Step(kind, role, moment)
