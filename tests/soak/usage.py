"""What each host holds, and what its supervisor, daemon and keepers cost."""

import collections
import contextlib
import os
import time
from pathlib import Path

from tests.cluster import faults
from tests.soak.judge import MEMORY, RESIDENT, Sample
from tests.soak.rig import member_of
from trtd._daemon import last_lines, log_file

_WRITABLE = ("var/lib/trtd", "var/cache/trtd", "run/trtd", "tmp", "var/tmp")


def sample(rig, status, heads, *, is_warm):
    """Return a sample of each host, and of each of trtd's lasting processes there.

    `heads` has the daemons that have been seen as a head, and so have sent a probe. It is updated.
    """
    samples = []
    for host in rig.hosts:
        role, member = _role(status, host), member_of(status, host)
        supervisor = rig.process(host, member["supervisor_pid"])
        daemon = rig.process(host, member["pid"])
        if "head" in role:
            heads.add(daemon)
        samples += [
            Sample(host.name, "host", role, "", is_warm, _of_host(rig, host, supervisor)),
            _of_process(host, "supervisor", supervisor),
            _of_process(host, "daemon", daemon, role, is_warm=is_warm, has_probed=daemon in heads),
        ]
        for rank in (rank for each in status["replicas"] for rank in each["ranks"]):
            if rank["host"] == host.name:
                ranks = {"ranks": [{"pid": rig.process(host, rank["pid"]).pid}]}
                samples.append(_of_process(host, "keeper", faults.keeper(ranks, 0)))
    return samples


def idle_percent(daemons, seconds):
    """Each daemon's use of a core over the next seconds."""
    before = [_cpu_seconds(daemon) for daemon in daemons]
    time.sleep(seconds)
    spent = (_cpu_seconds(daemon) - start for daemon, start in zip(daemons, before, strict=True))
    return [100 * each / seconds for each in spent]


def _cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def _role(status, host):
    """All that decides how much the host holds, such as "leader, head, worker"."""
    copies = [each for each in status["replicas"] if host.name in each["hosts"]]
    parts = sorted("head" if each["head"] == host.name else "worker" for each in copies)
    return ", ".join(["leader"] * (status["leader"] == host.name) + parts) or "spare"


def _of_process(host, what, process, role="", *, is_warm=True, has_probed=False):
    memory = process.memory_info()
    amounts = {
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        MEMORY: memory.rss - memory.shared,
        RESIDENT: memory.rss,
    }
    has_grpc = "cygrpc" in Path(f"/proc/{process.pid}/maps").read_text()
    life = f"{process.pid}{' with gRPC' * has_grpc}{' in use' * has_probed}"
    return Sample(host.name, what, role, life, is_warm, amounts)


def _of_host(rig, host, supervisor):
    root = rig.root(host)
    state = root / "var/lib/trtd" / rig.name / host.name
    assert state.is_dir(), f"{state} is not the state folder, so nothing would be counted."
    shared = _sizes(root / "dev/shm")
    disk = {path: size for folder in _WRITABLE for path, size in _sizes(root / folder).items()}
    # All but the last have limits of their own, and Triton's folders are known to stay.
    limited = (f"{state}/{name}/" for name in ("replicas", "incidents", last_lines.FOLDER))
    own_log = str((state / log_file.NAME).with_suffix(""))  # and its older part
    known = (*limited, own_log, f"{root}/tmp/python_env_")
    other = [size for path, size in disk.items() if not path.startswith(known)]
    logs = collections.Counter(path.parent for path in state.glob("replicas/*/logs/*"))
    return {
        "processes": len(supervisor.children(recursive=True)),  # with zombies
        "files in shared memory": len(shared),
        "bytes of shared memory": sum(shared.values()),
        "other files": len(other),
        "bytes of other files": sum(other),
        "generations of logs": max(logs.values(), default=0),
        "files of last lines": len(list(state.glob(f"{last_lines.FOLDER}/*.json"))),
        "bytes of the daemon's log": sum(n for path, n in disk.items() if path.startswith(own_log)),
        "incidents": len(list(state.glob("incidents/*.json"))),
    }


def _sizes(top):
    sizes = {}
    for folder, folders, files in os.walk(top):
        for name in (*folders, *files):
            with contextlib.suppress(FileNotFoundError):
                sizes[f"{folder}/{name}"] = os.lstat(f"{folder}/{name}").st_blocks * 512
    return sizes
