"""Every kind of event, with what it may cost and how often it comes."""

from functools import partial
from signal import SIGKILL, SIGSEGV, SIGSTOP

from tests.cluster import faults as find
from tests.soak import commands, faults
from tests.soak.rig import SHORT_TIMEOUTS, WATCHDOG
from tests.soak.series import ANY, HEAD, RANKED, WORKER, Ends, Kind, Moment, Sort, Step
from trtd._core.config import HEARTBEAT, OVERDUE, PROBE_INTERVAL, SILENCE
from trtd._host.gpu_watch import LOOK_INTERVAL
from trtd._supervisor.policy import verdicts_last

# For how long /ready may stay 200 with no token, by docs/operating.md and docs/systemd.md.
AT_ONCE = 0.0
# Progress is seen when the counters are next read, which may be a probe's interval later.
SILENT = max(SILENCE + HEARTBEAT, OVERDUE + PROBE_INTERVAL)
STALL = SHORT_TIMEOUTS["stall_timeout"] + PROBE_INTERVAL
DAEMON_AWAY = verdicts_last(SHORT_TIMEOUTS["host_timeout"])


def _fault(name, strike, *, bound=AT_ONCE, **traits):
    usual = {"cuts": bound, "interrupts": True, "leads": True, "follows": True}
    return Kind(name, strike, Sort.FAULT, bound=bound, **(usual | traits))


def _death(name, process, number=SIGKILL, **traits):
    return _fault(name, partial(faults.signal_rank, process, number), **traits)


def _change(name, strike, *used, **traits):
    return Kind(name, strike, Sort.CHANGE, commands=used, **traits)


def _of_daemon(name, number, times):
    strike, roles = partial(faults.signal_daemon, number), (*RANKED, "leader")
    return Kind(name, strike, Sort.DAEMON, times=times, roles=roles, ends=Ends.DAEMON)


def _command(name, strike, times):
    return Kind(name, strike, Sort.COMMAND, times=times, commands=(name.split()[0],))


def _asking(line, times, **how):
    words = line.split()
    name = " ".join(words[:2] if words[1:2] in (["--dry-run"], ["list"]) else words[:1])
    return _command(name, partial(commands.ask, words, **how), times)


def _offline(line, times, strike=commands.run_offline):
    return _command(line.split()[0], partial(strike, line.split()), times)


_of_gpu = partial(_fault, takes_host=True)
_of_host = partial(_fault, roles=ANY, takes_host=True, strikes_loads=True, bound=SILENT)
_of_member = partial(_of_host, ends=Ends.SUPERVISOR)
_disturbance = partial(Kind, sort=Sort.DISTURBANCE, bound=STALL)

KINDS = (
    _death("kill-server", find.server, strikes_loads=True, times=16),
    _death("kill-stub", find.stub),
    _death("crash-stub", find.stub, SIGSEGV),
    _death("kill-tokenizer", partial(find.stub, model="preprocessing"), roles=HEAD),
    _death("kill-wrapper", find.wrapper, strikes_loads=True),
    _death("kill-mpi-daemon", find.mpi_daemon, roles=WORKER, strikes_loads=True),
    _death("kill-mpirun", find.mpirun, roles=HEAD, strikes_loads=True),
    _death("kill-keeper", find.keeper, strikes_loads=True),
    _fault("crash-in-load", partial(faults.spoil_next_load, "crash")),
    _fault("endless-load", partial(faults.spoil_next_load, "stuck"), follows=False),
    _fault("failing-probe", faults.spoil_answers, bound=STALL, roles=HEAD),
    _fault("freeze-stub", faults.freeze_stub, bound=STALL),
    _of_gpu("fatal-xid", partial(faults.break_gpu, lambda machine, gpu: machine.xid(gpu, 79))),
    _of_gpu(
        "lose-gpu",
        partial(faults.break_gpu, lambda machine, gpu: machine.lose(gpu)),
        bound=LOOK_INTERVAL,
    ),
    _of_gpu("hang-nvml", faults.hang_nvml, bound=STALL, follows=False),
    _of_gpu("hold-gpu-memory", faults.hold_gpu_memory),
    _of_gpu("take-port", faults.take_port, roles=HEAD),
    _fault("unmount-model", faults.unmount_model, leads=False, follows=False),
    _fault("lock-state", faults.lock_state),
    _of_member("kill-supervisor", faults.kill_supervisor),
    _of_member("freeze-member", faults.freeze_member, cuts=WATCHDOG + SILENT),
    _of_member("cut-power", faults.cut_power),
    # A member that stops lets its requests finish, though it may have all replicas' ranks.
    _of_member("stop-member", faults.stop_member, bound=AT_ONCE, cuts=None),
    _of_member("cut-state-file", faults.cut_state_file, bound=AT_ONCE, cuts=None),
    _of_host("partition", faults.partition),
    _of_host("partition-one-way", faults.partition_one_way, roles=RANKED),
    _change("update", commands.update, "reload", leads=True, follows=True, times=15),
    _change("rollback", commands.roll_back, "rollback", after="update", leads=True),
    _change("update-broken", commands.update_to_broken, "reload", leads=True),
    _change("update-unfinished", commands.update_to_unfinished, "reload"),
    _change("reload-unchanged", commands.reload_unchanged, "reload"),
    _change("restart", commands.restart, "restart", leads=True, follows=True),
    _change("drain", commands.drain, "drain"),
    _change("resume", commands.resume, "resume", after="drain"),
    _change("raise-count", partial(commands.change_count, 1), "reload"),
    _change("lower-count", partial(commands.change_count, 0), "reload", after="raise-count"),
    _change("change-key", commands.change_key, "keygen", "reload"),
    _change("upgrade", commands.upgrade, "restart-daemon", ends=Ends.DAEMON, follows=True),
    _change("stop-all", commands.stop_and_start, "stop", ends=Ends.SUPERVISOR, interrupts=True),
    # Triton gives up on a stub of rank 0 that is frozen for a second.
    _disturbance("freeze-stub-briefly", faults.freeze_stub_briefly, roles=WORKER),
    _disturbance("freeze-member-briefly", faults.freeze_member_briefly, roles=ANY),
    _disturbance("partition-briefly", faults.partition_briefly, roles=ANY, bound=SILENT),
    _disturbance("lose-packets", faults.lose_packets, roles=ANY),
    _disturbance("harmless-xid", faults.harmless_xid, bound=AT_ONCE),
    _of_daemon("kill-daemon", SIGKILL, 18),
    _of_daemon("crash-daemon", SIGSEGV, 12),
    _of_daemon("freeze-daemon", SIGSTOP, 8),
    _asking("status", 10),
    _asking("wait --timeout 70", 5),
    _asking("logs --lines 20", 5, needs_calm=True),
    _asking("incidents list", 5),
    _asking("quarantine list", 3),
    _asking("retry", 5),
    _asking("reload --dry-run --timeout 70", 4, needs_calm=True),
    _asking("bundle --output /var/bundle.tar.gz", 3),
    _asking("check", 4, anywhere=False, needs_calm=True),
    _asking("plan", 3, anywhere=False, needs_calm=True),
    _asking("accept --report /var/report.json --timeout 70", 2, anywhere=False, needs_calm=True),
    _command("explain", commands.explain, 3),
    _command("gateway", commands.chat_by_gateway, 1),
    _command("init", commands.init, 1),
    _offline("proxy-config demo --http :8000", 1),
    _offline("install --bin-dir /usr/local/bin", 1),
    _offline("files", 1),
    _offline("completion bash", 1),
    _offline("demo-model --tiny", 1, commands.with_folder),
    _offline("demo --tiny --tour --hosts 1 --dir", 1, commands.with_folder),
)


def step(name, role="head", moment=Moment.FIRST):
    (kind,) = (kind for kind in KINDS if kind.name == name)
    return Step(kind, role, moment)
