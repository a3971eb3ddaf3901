"""The faults. Each strikes a host, and tells the scene what it may cost and what repairs it."""

import contextlib
import signal
import time
from functools import partial

import psutil

from tests.cluster import faults
from tests.hosts import waiting
from tests.hosts.deployment import STATE
from tests.soak.rig import GPUS
from tests.soak.scene import rank_of, until
from trtd._core.config import PROBE_INTERVAL
from trtd._daemon import records

_SQUAT = """
import socket, sys, time
while True:
    try:
        with socket.create_server(("", int(sys.argv[1]))):
            time.sleep(3600)
    except OSError:
        time.sleep(0.05)
"""


def signal_rank(find, number, scene, aim):
    """Signal the process of the rank that `find` gives."""
    scene.doom(aim.copy)
    try:
        scene.process(find, aim).send_signal(number)
    except psutil.NoSuchProcess:
        if len(scene.episode.steps) == 1:  # or another step may have ended it first
            raise


kill_server = partial(signal_rank, faults.server, signal.SIGKILL)
freeze_stub = partial(signal_rank, faults.stub, signal.SIGSTOP)


def signal_daemon(number, scene, aim):
    daemon, _ = scene.daemon(aim.host)
    scene.dying.append(daemon)
    with contextlib.suppress(psutil.NoSuchProcess):  # another fault has just taken its host
        daemon.send_signal(number)


def freeze_stub_briefly(scene, aim):
    _suspend_briefly(scene, [scene.process(faults.stub, aim)])


def freeze_member_briefly(scene, aim):
    daemon = _undisturbed_daemon(scene, aim.host)[0]
    _suspend_briefly(scene, [daemon.parent(), daemon])  # or the supervisor would replace it


def _suspend_briefly(scene, processes):
    for process in processes:
        process.suspend()
    time.sleep(scene.episode.seconds)
    for process in reversed(processes):
        process.resume()


def _undisturbed_daemon(scene, host):
    """The host's daemon and its pid there. No cheap step strikes it for a while."""
    with scene.aiming:
        scene.struck_at[host] = time.monotonic()
    return scene.daemon(host)


def spoil_next_load(switch, scene, aim):
    scene.rig.switch(switch).touch()
    scene.loads += 1
    kill_server(scene, aim)


def spoil_answers(scene, aim):
    scene.rig.switch(f"spoiled-{aim.host.name}-{rank_of(aim)['pid']}").touch()
    scene.doom(aim.copy)


def harmless_xid(scene, aim):
    machine, index = _watched_gpu(scene, aim)
    machine.xid(index, 31)
    time.sleep(scene.episode.seconds)  # to see that nothing follows


def break_gpu(damage, scene, aim):
    machine, index = _watched_gpu(scene, aim)
    damage(machine, index)
    scene.doom(aim.copy)
    scene.out.add(aim.host)
    scene.repairs.append(partial(machine.set_gpus, GPUS[aim.host.name]))
    clear = ("trtctl", "quarantine", "clear", "--host", aim.host.name)
    scene.chores.insert(0, partial(aim.host.run, *clear))  # before any that waits for service


def hang_nvml(scene, aim):
    """As when the driver hangs, and the rank with it."""
    machine, _ = _watched_gpu(scene, aim)
    machine.set_hung(hung=True)
    scene.repairs.append(partial(machine.set_hung, hung=False))
    scene.loads += len(scene.copies_on(aim.host)) - 1  # all its GPUs go into quarantine
    scene.out.add(aim.host)
    freeze_stub(scene, aim)


def hold_gpu_memory(scene, aim):
    machine, index = _watched_gpu(scene, aim)
    machine.hold(index, 79 << 30, pid=1)
    scene.out.add(aim.host)
    scene.repairs.append(partial(machine.hold, index, 0))
    kill_server(scene, aim)


def _watched_gpu(scene, aim):
    """The host's stand-in for NVML, and the index of the rank's GPU."""
    machine = scene.rig.machines[aim.host]
    index = machine.uuids.index(scene.process(faults.server, aim).environ()["CUDA_VISIBLE_DEVICES"])
    _, pid = _undisturbed_daemon(scene, aim.host)
    until(lambda: index in machine.watched(pid), f"{aim.host.name} to watch its GPU")
    return machine, index


def take_port(scene, aim):
    port = aim.copy["endpoints"]["grpc"].rpartition(":")[2]
    aim.host.run("systemd-run", "--unit=stranger", "--collect", "python3", "-c", _SQUAT, port)
    scene.repairs.append(partial(aim.host.attempt, "systemctl", "stop", "stranger"))
    scene.out.add(aim.host)
    scene.loads += 1  # the stranger may come between the check and the launch
    kill_server(scene, aim)


def unmount_model(scene, aim):
    for engine in scene.rig.folder.glob("weights-*/engine"):
        scene.repairs.append(partial(engine.rename(engine.with_name("aside")).rename, engine))
    scene.is_blocked = True
    kill_server(scene, aim)


def lock_state(scene, aim):
    host = aim.host
    folder = f"{STATE}/{scene.rig.name}/{host.name}"
    host.attempt("chmod", "-R", "a-w", folder)  # it fails if a draft goes meanwhile
    scene.chores.insert(0, partial(host.attempt, "chmod", "-R", "u+w", folder))
    scene.repairs.append(lambda: None)  # so that it has to serve again before that chore
    kill_server(scene, aim)


def kill_supervisor(scene, aim):
    daemon, _ = _undisturbed_daemon(scene, aim.host)
    scene.take(aim.host)
    scene.dying.append(daemon)
    daemon.parent().kill()
    scene.in_background(_await_return, scene, aim.host, daemon)


def freeze_member(scene, aim):
    daemon, _ = _undisturbed_daemon(scene, aim.host)
    scene.take(aim.host)
    scene.dying.append(daemon)
    for process in (daemon.parent(), daemon):
        process.suspend()
    scene.in_background(_await_return, scene, aim.host, daemon)


def _await_return(scene, host, daemon):
    """systemd brings the member back by itself."""
    until(lambda: not daemon.is_running(), f"the end of the daemon of {host.name}")
    scene.daemon(host)
    scene.out.discard(host)


def stop_member(scene, aim):
    host = aim.host
    _undisturbed_daemon(scene, host)
    scene.take(host)
    stopping = scene.rig.begin("stop", host)

    def start():
        assert stopping.wait(waiting.TIMEOUT) == 0
        scene.rig.assert_stopped_cleanly([host])
        host.run("systemctl", "start", "--no-block", scene.rig.unit)

    scene.repairs.append(start)
    return stopping


def cut_state_file(scene, aim):
    stopping, host = stop_member(scene, aim), aim.host
    path = f"{STATE}/{scene.rig.name}/{host.name}/{records.STATE_FILE}"

    def cut():
        stopping.wait(waiting.TIMEOUT)
        host.run("truncate", "--size=40", path)

    scene.repairs.append(cut)  # which comes before the start
    scene.chores.append(partial(host.run, "sh", "-c", 'rm "$0".*.unreadable', path))


def cut_power(scene, aim):
    _undisturbed_daemon(scene, aim.host)
    scene.take(aim.host)
    aim.host.power_off()
    scene.repairs.append(aim.host.power_on)


def partition(scene, aim):
    scene.take(aim.host, ends_ranks=False)
    scene.rig.isolate(aim.host)
    scene.repairs.append(scene.rig.cluster.network.heal)


def partition_one_way(scene, aim):
    (other,) = (scene.rig.host(name) for name in aim.copy["hosts"] if name != aim.host.name)
    scene.part(aim.host, other)
    scene.rig.cluster.network.drop([aim.host], [other])
    scene.repairs.append(scene.rig.cluster.network.heal)


def partition_briefly(scene, aim):
    scene.rig.isolate(aim.host)
    time.sleep(PROBE_INTERVAL)
    scene.rig.cluster.network.heal()


def lose_packets(scene, aim):
    network, others = scene.rig.cluster.network, set(scene.rig.hosts) - {aim.host}
    network.drop([aim.host], others, percent=5)
    network.drop(others, [aim.host], percent=5)
    scene.repairs.append(network.heal)
