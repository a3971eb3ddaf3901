"""Works out the plan that the daemons would make, with or without them."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec

from trtd._api import daemons, neighbours
from trtd._core.config import endpoints_of
from trtd._core.replicas import placement, rollout
from trtd._core.view import Endpoints
from trtd._findings import Finding, TrtdError, by_importance, refusal
from trtd._host import gpus
from trtd._launchers.interface import LauncherJob
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.checks.waiver import waiving_warnings
from trtd._planning.inventory import Gpu, Inventory
from trtd._planning.layout import Layout
from trtd._planning.names import Generation, Scratch
from trtd._planning.planner import plan
from trtd._runtime.launch_context import rank_commands
from trtd._servers.interface import RankCommand
from trtd._servers.registry import launcher_for, server_for
from trtd._spec.hostlist import fold
from trtd._spec.locate import locate
from trtd._spec.reader import read_spec
from trtd._spec.schema import PORT_NAMES, HostSettings, Spec
from trtd._spec.server_keys import takes
from trtd._words import count

Offers = Mapping[str, tuple[Gpu, ...]]


@dataclass(frozen=True, kw_only=True)
class PlannedReplica:
    """Where one replica would run."""

    replica: int
    layout: Layout
    slot: int
    endpoints: Endpoints


@dataclass(frozen=True, kw_only=True)
class Preview:
    """A plan with the commands that would launch it. Without a `layout`, the findings say why."""

    findings: tuple[Finding, ...]
    basis: str = ""  # a sentence on where the GPUs come from
    world_size: int | None = None
    layout: Layout | None = None
    spares: tuple[str, ...] = ()
    ranks: tuple[RankCommand, ...] = ()
    hostfile: str = ""
    mpirun: tuple[str, ...] = ()
    ports: Mapping[str, str] = field(default_factory=dict)
    sbatch: tuple[str, ...] = ()  # the flags for an allocation with no spare
    # With `replicas`, the fields above but `spares` and `sbatch` are those of the first.
    wanted_replicas: int | None = None
    replicas: tuple[PlannedReplica, ...] = ()
    next_copy: Layout | None = None  # where one more copy would fit beside them all


def preview(argument: str, assumed: int | None) -> Preview:
    """Plan the deployment of a spec, with `assumed` free GPUs on every host if that is given."""
    try:
        spec = read_spec(locate(argument), may_await_job=True)
        server = server_for(spec)
        model = server.read_model(spec)
        if spec.awaits_job:
            enough = itertools.islice(
                spec.hosts.items(), model.shape.world_size * (spec.replicas or 1)
            )
            spec = replace(spec, hosts=dict(enough))
        offers, basis = _offers(spec, assumed)
    except TrtdError as error:
        return Preview(findings=by_importance(error.findings))
    inventories = {
        host: Inventory(
            gpus=offer,
            slots=spec.hosts[host].slots,
            interface=_interface_name(spec.hosts[host]),
            shape=model.shape,
        )
        for host, offer in offers.items()
    }
    planned = plan(inventories, PlacementConstraints(spec.head, spec.ranks_per_host))
    layout, world_size = planned.layout, model.shape.world_size
    corrections = server.corrections(model, layout.gpus_per_node if layout else None)
    found = (*planned.findings, *model.findings, *model.head_findings, *corrections)
    findings = by_importance(waiving_warnings(found, spec.waive))
    if layout is None:
        return Preview(findings=findings, basis=basis, world_size=world_size)
    replicas, next_copy = _replicas(spec, inventories, layout)
    if spec.replicas and len(replicas) < spec.replicas:
        findings = by_importance([*findings, rollout.too_few(len(replicas), spec.replicas)])
    used = {host for each in replicas for host in each.layout.hosts}
    full = {host for host, each in inventories.items() if each.gpus and not each.free_gpus}
    spares = (host for host in inventories if host not in used and host not in full)
    jobs, program = _jobs(spec, layout), server.guess_program(spec)
    return Preview(
        findings=findings,
        basis=basis,
        world_size=world_size,
        layout=layout,
        spares=() if spec.awaits_job else tuple(spares),
        ranks=tuple(
            each for job in jobs for each in rank_commands(job, model, program, set(spec.env))
        ),
        hostfile=jobs[0].hostfile(),
        mpirun=jobs[0].head_command() if launcher_for(spec).uses_mpi else (),
        ports=_ports(spec),
        sbatch=_sbatch(spec, layout),
        wanted_replicas=spec.replicas,
        replicas=replicas,
        next_copy=None if spec.awaits_job else next_copy,
    )


def _replicas(
    spec: Spec, inventories: Mapping[str, Inventory], first: Layout
) -> tuple[tuple[PlannedReplica, ...], Layout | None]:
    """Place the replicas as a leader would, and return them with the room for one more copy."""
    rooms = [placement.Room(first, 0)]
    if spec.replicas:
        constraints = PlacementConstraints(spec.head, spec.ranks_per_host)
        pool = placement.Pool(inventories=inventories, constraints=constraints, slots=spec.slots)
        rooms = placement.preview(pool, spec.replicas)
    replicas = tuple(
        PlannedReplica(
            replica=number,
            layout=room.layout,
            slot=room.slot,
            endpoints=endpoints_of(
                replace(spec, ports=spec.ports.of_slot(room.slot)), room.layout.head
            ),
        )
        for number, room in enumerate(rooms[: spec.replicas], 1)
    )
    return replicas, rooms[-1].layout if len(rooms) > len(replicas) else None


def _sbatch(spec: Spec, layout: Layout) -> tuple[str, ...]:
    nodes = f"--nodes={len(layout.placements) * (spec.replicas or 1)}"
    if spec.hosts[layout.head].declared_gpus is not None:
        return (nodes,)
    # Slurm gives a node's first GPUs, and `gpus` picks among those.
    restricted = [each for each in layout.placements if spec.hosts[each.host].gpus]
    picked = (gpu.index + 1 for each in restricted for gpu in each.gpus)
    return nodes, f"--gpus-per-node={max([layout.gpus_per_node, *picked])}"


def _offers(spec: Spec, assumed: int | None) -> tuple[Offers, str]:
    """Return each host's free GPUs from the best source there is, and a sentence that names it."""
    if assumed is not None:
        offers = {host: _assumed(settings, assumed) for host, settings in spec.hosts.items()}
        return offers, f"Every host is assumed to have {count(assumed, 'free GPU')}."
    with contextlib.suppress(TrtdError):
        status = daemons.connect(str(spec.path), own_first=True).status
        members = [m for m in status.members if m.role not in ("absent", "drained")]
        if status.coordinator and (known := [m for m in members if m.host in spec.hosts]):
            offers = {m.host: tuple(Gpu(id=str(i), index=i) for i in m.offered_gpus) for m in known}
            return offers, "The GPUs are those that the running members offer."
    guessed, basis = _guessed_offers(spec)
    taken = neighbours.taken_gpus(spec)
    offers = {
        host: tuple(
            msgspec.structs.replace(gpu, taken=True) if gpu.index in taken.get(host, ()) else gpu
            for gpu in offer
        )
        for host, offer in guessed.items()
    }
    if shared := [host for host, offer in offers.items() if any(gpu.taken for gpu in offer)]:
        basis += f" Those that other deployments hold on {fold(shared)} are left out."
    return offers, basis


def _guessed_offers(spec: Spec) -> tuple[Offers, str]:
    if all(settings.declared_gpus is not None for settings in spec.hosts.values()):
        offers = {host: gpus.discover(host, each)[0] for host, each in spec.hosts.items()}
        return offers, "The GPUs are those that the spec declares."
    try:
        here = len(gpus.discover("", HostSettings())[0])
    except TrtdError as error:
        message = f"No daemon can be asked for the hosts' GPUs. {error}"
        raise refusal(
            error.findings[0].cause, message, "Give their number with --assume-gpus N."
        ) from None
    offers = {host: _assumed(settings, here) for host, settings in spec.hosts.items()}
    return offers, f"Every host is assumed to have {count(here, 'GPU')}, like this one."


def _assumed(settings: HostSettings, number: int) -> tuple[Gpu, ...]:
    if settings.gpus is None:
        return tuple(Gpu(id=str(index), index=index) for index in range(number))
    allowed = (gpu for gpu in settings.gpus if isinstance(gpu, str) or gpu < number)
    chosen = (Gpu(id=str(g), index=g if isinstance(g, int) else i) for i, g in enumerate(allowed))
    return tuple(chosen)[:number]


def _interface_name(settings: HostSettings) -> str | None:
    """Return the interface if the spec names it. Only the host knows which has a given network."""
    return None if "/" in (settings.interface or "") else settings.interface


def _jobs(spec: Spec, layout: Layout) -> list[LauncherJob]:
    """Return each host's part in a first generation, with the head's first."""
    launcher, generation = launcher_for(spec), Generation(1, layout.head, 0)
    program = launcher.guess_program(spec)
    return [
        launcher.job(spec, layout, host, Scratch.of(spec.path, host, generation), program)
        for host in layout.hosts
    ]


def _ports(spec: Spec) -> dict[str, str]:
    ports, used = spec.ports, (name for name in PORT_NAMES if takes(spec.server, f"{name}_port"))
    single = {name: str(getattr(ports, name)) for name in used}
    if not launcher_for(spec).uses_mpi:  # its processes meet at the first of those ports
        return single | {"master": str(ports.master)}
    ranges = {"mpi_control": ports.mpi_control, "mpi_data": ports.mpi_data}
    return single | {name: f"{span[0]}-{span[-1]}" for name, span in ranges.items()}
