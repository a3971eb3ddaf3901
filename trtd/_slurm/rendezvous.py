"""How a job's tasks agree on its record before any daemon starts. Every function here blocks.

They vote on one block of ports after another, until one is free on every node. A task that votes
for a block holds a host-wide lock on it, so no other job takes it before the ranks listen.
"""

import contextlib
import random
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trtd._causes import Cause
from trtd._daemon import log
from trtd._findings import Finding, TrtdError, errors
from trtd._host import folders, pidfd, ports
from trtd._mesh import keys
from trtd._planning.checks.waiver import waiving_warnings
from trtd._slurm.allocation import Allocation
from trtd._slurm.folder import ABLE, JobFolder
from trtd._slurm.policy import Vote, vote_state
from trtd._slurm.predecessor import Predecessor
from trtd._spec import job
from trtd._spec.hostlist import fold
from trtd._spec.locate import name_of
from trtd._spec.reader import read_for_job, read_spec
from trtd._spec.schema import DEFAULT_PORT_BASE, PORT_SPAN, Spec
from trtd._survey import offline_check
from trtd._survey.surveyor import find_programs

PORT_BASES = range(20_000, 32_700, PORT_SPAN)  # below those that Linux gives to connections
_POLL_SECONDS = 0.05
_SLOWEST_POLL_SECONDS = 1.0
_NOTICE_SECONDS = 10.0


@dataclass(frozen=True)
class Agreement:
    """What the tasks have agreed on, with this node's lock on the block of ports."""

    spec: Spec
    key: bytes  # the file's content
    port_lock: socket.socket | None


def agree(
    allocation: Allocation,
    folder: JobFolder,
    spec_path: Path,
    predecessor: Predecessor | None = None,
) -> Agreement:
    """Agree with the other tasks on the job's key and ports. It may also raise OSError."""
    path = folder.path / f"{name_of(spec_path)}{job.SUFFIX}"
    draft = job.Record(
        version=1,
        job=allocation.job,
        spec=str(spec_path),
        hosts=allocation.nodes,
        port_base=DEFAULT_PORT_BASE,
        mesh_port=0,
        port_shift=predecessor.port_shift if predecessor else 0,
        predecessor=str(predecessor.folder.path) if predecessor else None,
    )
    spec = read_for_job(draft, path)
    is_inherited = False
    if predecessor:
        predecessor.check_ports(spec)
        is_inherited = predecessor.pass_revision_on(spec, allocation.node)
    _make_key(folder)
    key, obstacles = (
        folder.key.read_bytes(),
        _obstacles(spec, allocation, is_inherited=is_inherited),
    )
    ballots = _Ballots(allocation, folder, path, spec.timeouts.wait)
    if not any(ballots.cast(ABLE, yes=not obstacles)):  # else spares may do without this node
        raise TrtdError(*obstacles)

    for candidate in _candidates(draft, path):
        base = candidate.port_base
        lock = _reserve(base)
        if all(ballots.cast(str(base), yes=lock is not None)):
            folder.publish(path.name, candidate)
            # Only a task that came too late to vote finds another block there.
            chosen = job.read_record(path).port_base
            return Agreement(read_spec(path), key, lock if chosen == base else _reserve(chosen))
        if lock:
            lock.close()
    raise TrtdError(
        Finding(
            cause=Cause.PORT_IN_USE,
            message=f"No block of {PORT_SPAN} ports from {PORT_BASES.start} to "
            f"{PORT_BASES.stop - 1} is free on all of the job's nodes.",
            remedy="Set `port_base` in the spec to the start of a block that is free.",
        )
    )


def _make_key(folder: JobFolder) -> None:
    try:
        keys.write_new(folder.key)
    except TrtdError as error:
        if error.findings[0].cause != Cause.KEY_EXISTS:
            raise


def _obstacles(spec: Spec, allocation: Allocation, *, is_inherited: bool) -> tuple[Finding, ...]:
    """Return what keeps this node from serving.

    A daemon would wait for some of these to pass, as for a late mount. In a job they do not pass.
    An inherited revision has served, so the model that the spec leads to does not matter.
    """
    found = [*pidfd.obstacles(), *(() if is_inherited else offline_check.findings(spec))]
    try:
        find_programs(spec)
    except TrtdError as error:
        found += error.findings
    settings = spec.hosts[allocation.node]
    if not allocation.has_gpus and settings.gpus is None and settings.declared_gpus is None:
        found.append(_NO_GPUS)
    return errors(waiving_warnings(found, spec.waive))


def _candidates(draft: job.Record, path: Path) -> Iterator[job.Record]:
    """Yield the record with each block of ports in turn.

    Each job has an order of its own, or two jobs would collide on block after block.
    """
    order = random.Random(f"{draft.job}/{path.parent.name}")
    for base in order.sample(PORT_BASES, len(PORT_BASES)):
        candidate = msgspec.structs.replace(draft, port_base=base)
        with contextlib.suppress(TrtdError):  # a port that the spec names lies in this block
            own = read_for_job(candidate, path).ports
            yield msgspec.structs.replace(candidate, mesh_port=own.mesh, health_port=own.health)


def _reserve(base: int) -> socket.socket | None:
    return ports.reserve_block("ports from", base)


class _Ballots:
    """This node's votes, and its wait for those of the others."""

    def __init__(
        self, allocation: Allocation, folder: JobFolder, record: Path, timeout: float
    ) -> None:
        self._node, self._voters = allocation.node, list(allocation.nodes)
        self._folder, self._record, self._timeout = folder, record, timeout

    def cast(self, question: str, *, yes: bool) -> list[bool]:
        """Vote, and return all votes once they are in. Once the record exists, all is agreed."""
        self._folder.mark(question, self._node, yes=yes)
        started, pause, has_told = time.monotonic(), _POLL_SECONDS, False
        while self._record.name not in self._folder.names():
            votes, waited = self._folder.marks(question), time.monotonic() - started
            state = vote_state(self._voters, votes, waited, self._timeout)
            if state is Vote.CLOSED:
                self._voters = list(votes)
                return list(votes.values())
            missing = [node for node in self._voters if node not in votes]
            if state is Vote.ALONE:
                raise TrtdError(self._not_shared(missing))
            if waited >= _NOTICE_SECONDS and not has_told:
                has_told = True
                log.logger.info(f"Waiting for {fold(missing)} to write in {self._folder.path}.")
            time.sleep(pause)
            pause = min(pause * 1.2, _SLOWEST_POLL_SECONDS)
        return [True]

    def _not_shared(self, missing: list[str]) -> Finding:
        return Finding(
            cause=Cause.JOB_FOLDER_NOT_SHARED,
            where=str(self._folder.path),
            message=f"In {self._timeout:g} s, {self._node} has seen nothing of {fold(missing)} "
            "in the job's folder.",
            remedy=f"Set {folders.JOBS_VARIABLE} to a folder that all nodes share, for both sbatch "
            "and trtctl. If it is shared, look in the job's output for why their tasks are late.",
        )


_NO_GPUS = Finding(
    cause=Cause.NOT_ENOUGH_GPUS,
    message="Slurm has given the job no GPU: CUDA_VISIBLE_DEVICES names none.",
    remedy="Give sbatch the flags that `trtctl plan` prints. Where Slurm does not manage GPUs, "
    "name them with `gpus` in the spec.",
)
