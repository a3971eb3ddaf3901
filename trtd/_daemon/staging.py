"""Checks on one host what a reload or a relaunch would bring, while its ranks go on serving."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import msgspec

from trtd._aio import in_thread, with_timeout
from trtd._causes import Cause
from trtd._core.reload.messages import Candidate
from trtd._findings import ConditionError, Finding, TrtdError, errors, refusal
from trtd._mesh import keys
from trtd._planning.checks.waiver import waiving
from trtd._planning.inventory import Inventory
from trtd._planning.names import short_hash
from trtd._servers.registry import server_for
from trtd._servers.snapshot import ModelSnapshot
from trtd._spec.reader import read_spec
from trtd._spec.schema import Spec
from trtd._survey import snapshots
from trtd._survey.surveyor import Surveyor
from trtd._words import printable

_DEADLINE = 10.0
_MODEL_DEADLINE = 40.0  # it gets one try, with nothing cached and perhaps beside a large copy
_DRIFT_DEADLINE = 3.0  # while trtctl waits for the answer
_COPY_PAUSE = 0.5  # in which a copy that is under way changes its file
_MAX_PARTS = 2000


@dataclass(frozen=True)
class StagedSettings:
    """The spec and the cluster key as they are on disk now."""

    spec: Spec
    key: keys.ClusterKey | None


@dataclass(frozen=True)
class StagedFiles:
    """What this host has read for one ticket."""

    settings: StagedSettings
    old_key: keys.ClusterKey | None  # in use then, and still on a host that misses the commit
    snapshot: ModelSnapshot | None = None  # a successor has none, and reads the model again


@dataclass(frozen=True)
class Occupied:
    """What the deployment's own ranks use on this host, and would leave to their successors."""

    gpus: frozenset[str] = frozenset()
    ports: frozenset[int] = frozenset()


@dataclass(frozen=True)
class StagedModel:
    """The model that a new spec leads to, or the faults for which there is none."""

    snapshot: ModelSnapshot | None
    candidate: Candidate | None
    faults: tuple[Finding, ...] = ()


async def settings(old: Spec, host: str) -> StagedSettings:
    """Read the spec and the key again. Raises TrtdError if this daemon cannot take them up."""

    def read() -> StagedSettings:
        spec = read_spec(old.path)
        if obstacles := tuple(_obstacles(old, spec, host)):
            raise TrtdError(*obstacles)
        return StagedSettings(spec, keys.read(spec.key_file) if spec.has_mesh else None)

    try:
        return await with_timeout(in_thread(read), _DEADLINE)
    except asyncio.TimeoutError as error:
        message = f"Reading the spec and the key has taken more than {_DEADLINE:g} s."
        remedy = "Check the file system that holds them."
        raise refusal(Cause.HOST_STALLED, message, remedy) from error


async def survey(spec: Spec, host: str, revision: str, own: Occupied) -> StagedModel:
    """Survey the host for a new spec, as if its ranks had ended. `revision` is the one in use."""
    read = partial(_read_whole, spec, revision)
    surveyor = Surveyor(spec, host, read=read, read_deadline=_MODEL_DEADLINE, own_ports=own.ports)
    found = await surveyor.survey(())
    if found.snapshot is None:
        return StagedModel(None, None, found.model_faults)
    inventory = without_ranks(found.inventory, own.gpus)
    parts = _parts(found.snapshot)
    candidate = Candidate(
        launch_config=found.snapshot.launch_config(), inventory=inventory, parts=parts
    )
    return StagedModel(found.snapshot, candidate)


async def snapshot_of(find: Callable[[], ModelSnapshot]) -> ModelSnapshot:
    """Run `find` in a thread, with a deadline. Raises TrtdError."""
    try:
        return await with_timeout(in_thread(find), _MODEL_DEADLINE)
    except asyncio.TimeoutError as error:
        message = f"Reading the model's files has taken more than {_MODEL_DEADLINE:g} s."
        raise refusal(
            Cause.HOST_STALLED, message, "Check the file system that holds them."
        ) from error


async def inventory_for(spec: Spec, host: str, snapshot: ModelSnapshot, own: Occupied) -> Inventory:
    """Return the host as a launch of that snapshot would find it, with `env_file` and programs."""
    then = snapshots.for_launch(spec, snapshot, host)
    found = await Surveyor(then, host, read=snapshot.intact, own_ports=own.ports).survey(())
    return without_ranks(found.inventory, own.gpus)


async def is_intact(snapshot: ModelSnapshot | None) -> bool:
    """Whether the snapshot's files are unchanged. Files that are only slow to answer count so."""
    try:
        return bool(snapshot and await with_timeout(in_thread(snapshot.intact), _DEADLINE))
    except asyncio.TimeoutError:
        return True
    except TrtdError:
        return False


async def has_drifted(spec: Spec, host: str, in_use: ModelSnapshot) -> bool:
    """Whether the model's files differ from those in use. In doubt they do, and a reload tells."""
    looking = in_thread(lambda: snapshots.read(snapshots.for_launch(spec, in_use, host)))
    try:
        found = await with_timeout(looking, _DRIFT_DEADLINE)
    except (TrtdError, asyncio.TimeoutError):
        return True
    # A host that was told its commit by the others has never asked the hub what a branch names.
    return found.revision != in_use.revision if found.is_whole else not await is_intact(in_use)


def _obstacles(old: Spec, new: Spec, host: str) -> Iterator[Finding]:
    if host not in new.hosts:
        yield Finding(
            cause=Cause.HOST_NOT_LISTED,
            where=str(new.path),
            message="The new host list leaves this host out.",
            remedy="If that is meant, drain it, stop its trtd, and reload on a host that stays.",
        )
    if old.replicas and not new.replicas:
        yield Finding(
            cause=Cause.RELOAD_NEEDS_RESTART,
            where=str(new.path),
            message="The key `replicas` cannot be removed while trtd runs.",
            remedy="Set `replicas = 1`. Or stop trtd on every host, and then start it again.",
        )
    fixed = {
        "The mesh port": old.ports.mesh == new.ports.mesh,
        "The health port": old.ports.health == new.ports.health,
        "`state_dir`": old.state_dir == new.state_dir,
    }
    for what in (what for what, is_same in fixed.items() if not is_same):
        yield Finding(
            cause=Cause.RELOAD_NEEDS_RESTART,
            where=str(new.path),
            message=f"{what} cannot change while trtd runs.",
            remedy="Stop trtd on every host, and then start it again.",
        )


def _read_whole(spec: Spec, in_use: str) -> ModelSnapshot:
    """Read the model, and refuse a new revision whose files are short or still being written."""
    snapshot = snapshots.fetch(spec, for_reload=True)
    if snapshot.revision == in_use:
        return snapshot
    short = server_for(spec).review_copy(snapshot.model)
    if faults := errors(waiving(short, spec.waive)):
        raise TrtdError(*faults)
    time.sleep(_COPY_PAUSE)
    try:
        return snapshot.intact()
    except ConditionError as error:
        raise ConditionError(
            Finding(
                cause=Cause.MODEL_BEING_COPIED,
                where=error.findings[0].where,
                message="This file is still being written.",
                remedy="Reload once the copy has ended on every host.",
            )
        ) from error


def without_ranks(inventory: Inventory, own: Collection[str]) -> Inventory:
    """Return the inventory as it will be when the ranks on those GPUs have ended."""
    if not own:
        return inventory
    free = partial(msgspec.structs.replace, taken=False, held=0, holders=())
    gpus = tuple(free(gpu) if gpu.id in own else gpu for gpu in inventory.gpus)
    # They fill /dev/shm too. If the new ranks find too little there, the reload goes back.
    findings, head_findings = (
        tuple(each.as_warning() if each.cause == Cause.SHM_TOO_SMALL else each for each in found)
        for found in (inventory.findings, inventory.head_findings)
    )
    return msgspec.structs.replace(
        inventory, gpus=gpus, findings=findings, head_findings=head_findings
    )


def _parts(snapshot: ModelSnapshot) -> dict[str, str]:
    """Return a hash of each part of a revision, by which a message names what differs."""
    spec, every = snapshot.spec, snapshot.contents.parts
    files = every.items() if len(every) <= _MAX_PARTS else ()
    of_spec = {
        "`server_args`": spec.server_args,
        "`env`": sorted(spec.env.items()),
        "its ports": spec.ports,
    }
    return {
        **{printable(name): value for name, value in files},
        **{name: short_hash(repr(value)) for name, value in of_spec.items()},
    }
