"""The target: what a deployment has settled on serving. Members pass it on, and the newest counts.

A target lasts until a reload, or until all members have stopped. It is stored only if it has
rolled a revision back, since a new start would otherwise bring that revision up again.
"""

import os
from collections.abc import Iterable

import msgspec

from trtd._causes import Cause
from trtd._findings import Finding
from trtd._planning.blocks import PlacementConstraints

KEEP_VERSIONS = "Keep each version in a folder of its own, and point the spec at a link to it."
_KEPT_LAUNCH_CONFIGS = 3  # that have served, the present one included

TargetVersion = tuple[int, int]  # `after` and `serial`. A later target has a higher one


class ModelSource(msgspec.Struct, frozen=True, kw_only=True):
    """Where a revision's files lie, for a member whose own spec no longer leads to them."""

    repository: bytes = b""  # paths have their links resolved, and need not be UTF-8
    engines: tuple[tuple[str, bytes], ...] = ()  # by Engine.key
    server_args: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    server_ports: tuple[int, int, int] = (0, 0, 0)  # HTTP, gRPC, metrics
    world_size: int | None = None
    mpi_model: str | None = None
    load_models: tuple[str, ...] = ()
    server: str = "triton"
    # The rest is for the servers of a Hugging Face model, whose folder is then `repository`.
    hub_name: str = ""  # if it is set, each host finds the folder in its own cache
    commit: str = ""
    model_name: str = ""
    sizes: tuple[int, int, int] = (1, 1, 1)  # TP, PP, EP
    options_file: bytes = b""

    @property
    def location(self) -> str:
        """The model's folder, or its name on the hub with the commit."""
        return "@".join(filter(None, (self.hub_name, self.commit))) or os.fsdecode(self.repository)


class LaunchConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A revision with each host's own settings for it. Changing either takes a new generation."""

    key: str  # its id: the revision, or `revision.generation.serial` if a reload made it
    revision: str
    constraints: PlacementConstraints = msgspec.field(default=PlacementConstraints(), name="pins")
    source: ModelSource = ModelSource()


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """The launch config that the deployment should serve, and the one to go back to."""

    launch_config: LaunchConfig = msgspec.field(name="edition")
    # The newest generation when the target was made. Those numbers outlast a stop, unlike `serial`.
    after: int
    serial: int = 1
    on_trial: bool = False  # it has yet to give a token
    fallback: LaunchConfig | None = None
    findings: tuple[Finding, ...] = ()  # why the last reload failed
    rejected: tuple[str, ...] = ()  # revisions that were rolled back, until the next reload
    restored: bool = False  # it comes from a member's disk, and has not served since
    inherited: bool = False  # from the Slurm job before this one, and has not served since

    @property
    def version(self) -> TargetVersion:
        return self.after, self.serial

    @property
    def is_rollback(self) -> bool:
        """Whether it is an operator's rollback that is still on trial."""
        return self.on_trial and bool(self.rejected)

    @property
    def trial_id(self) -> str:
        """The id of the record of this target's trial."""
        return f"{self.launch_config.key}@{self.after}.{self.serial}"


def newer(one: Target | None, other: Target | None) -> Target | None:
    if one is None or other is None:
        return one or other
    return other if _order(other) > _order(one) else one


def unless_outdated(target: Target | None, newest: TargetVersion) -> Target | None:
    """Return the target, unless it comes from the disk of a member that has missed a later one."""
    return None if target and target.restored and target.version < newest else target


def key(target: Target | None) -> str | None:
    return target.launch_config.key if target else None


def needed(target: Target | None) -> set[str]:
    """Return the keys of the launch configs that may yet be launched."""
    configs = (target.launch_config, target.fallback) if target else ()
    return {each.key for each in configs if each}


def settled(target: Target | None, served: LaunchConfig, generation: int) -> Target:
    """Return the target once that generation has given a token of `served`."""
    if target is None:
        return Target(launch_config=served, after=generation)
    wanted = target.launch_config
    if wanted.key != served.key:  # a member has brought the target from before a stop of the others
        return _next(target, served, generation)
    if target.on_trial or _has_failed(target):
        return _next(target, wanted, generation, rejected=target.rejected)
    if target.restored:
        return _next(target, wanted, generation, target.findings, target.rejected)
    return target


def with_served(served: tuple[LaunchConfig, ...], target: Target) -> tuple[LaunchConfig, ...]:
    """Return the launch configs that have served, the newest last, once this target is known."""
    newest, keys = target.launch_config, [each.key for each in served]
    if target.on_trial or target.restored or _has_failed(target):
        return served
    if target.rejected and newest.key in keys:  # the later ones were rolled back
        served = served[: keys.index(newest.key)]
    elif served and newest.key == served[-1].revision:  # it was started again, with no reload
        served = served[:-1]
    return (*(each for each in served if each.key != newest.key), newest)[-_KEPT_LAUNCH_CONFIGS:]


def before(
    histories: Iterable[tuple[LaunchConfig, ...]], present: LaunchConfig
) -> LaunchConfig | None:
    """Return the last launch config that served before `present`, which may never have served.

    A member that was down has gaps in its history. So the answer of most members counts, and
    among equals that of the longest history.
    """
    votes: dict[str, list[tuple[int, LaunchConfig]]] = {}
    for served in histories:
        if previous := _before(served, present):
            votes.setdefault(previous.key, []).append((len(served), previous))
    best = max(votes.values(), key=lambda v: (len(v), max(n for n, _ in v)), default=None)
    return best[0][1] if best else None


def _before(served: tuple[LaunchConfig, ...], present: LaunchConfig) -> LaunchConfig | None:
    is_from_start = present.key == present.revision
    for each in reversed(served):
        if each.key != present.key and not (is_from_start and each.revision == present.key):
            return each
    return None


def rolled_back(
    target: Target | None, present: LaunchConfig, previous: LaunchConfig, generation: int
) -> Target:
    """Return the target for an operator's rollback. It is on trial like any other change."""
    return Target(
        launch_config=previous,
        after=max(generation, target.after if target else 0),
        serial=target.serial + 1 if target else 1,
        on_trial=True,
        fallback=None if target is None or target.on_trial else way_back(target),
        rejected=(*(target.rejected if target else ()), present.revision),
    )


def renewed(target: Target, found: LaunchConfig) -> Target:
    """Return the target once a reload has found its revision again, perhaps in another place."""
    if target.on_trial:
        return target
    same_key = msgspec.structs.replace(found, key=target.launch_config.key)
    return _next(target, same_key, target.after, target.findings if _has_failed(target) else ())


def switched(
    target: Target | None, new: LaunchConfig, fallback: LaunchConfig | None, generation: int
) -> Target:
    """Return the target for a reload that needs a launch."""
    serial = target.serial + 1 if target else 1
    return Target(
        launch_config=msgspec.structs.replace(new, key=f"{new.revision}.{generation}.{serial}"),
        after=max(generation, target.after if target else 0),
        serial=serial,
        on_trial=True,
        fallback=fallback,
    )


def way_back(target: Target | None) -> LaunchConfig | None:
    """Return the last launch config that served, to go back to. An unproven one does not count."""
    if target is None or _has_failed(target):
        return None
    return target.fallback if target.on_trial else target.launch_config


def given_up(
    target: Target,
    reasons: tuple[Finding, ...],
    generation: int,
    *,
    launched: bool,
    served: bool = False,
) -> Target:
    """Return the target after a trial that has failed. Only a launched revision is blamed."""
    revision, fallback = target.launch_config.revision, target.fallback
    failed = f"Revision {revision} gave no token after its reload"
    fix = "Fix it or put the old one back"
    if not launched:
        how_far = " for every replica" if served else ", which was never tried"
        failed = f"The hosts were not able to launch revision {revision}{how_far}"
        fix = "Fix what the other findings name"
    elif served:
        failed = f"Revision {revision} failed during its rollout"
    if fallback:
        finding = Finding(
            cause=Cause.RELOAD_ROLLED_BACK,
            message=f"{failed}, so the deployment has gone back to {fallback.revision}.",
            remedy=f"{fix}, then run `trtctl reload`.",
        )
        rejected = (*target.rejected, revision)
        return _next(target, fallback, generation, (finding, *reasons), rejected)
    finding = Finding(
        cause=Cause.RELOAD_NO_WAY_BACK,
        message=f"{failed}, and there is none to go back to.",
        remedy=f"{fix}, then run `trtctl reload`. {KEEP_VERSIONS}",
    )
    return _next(target, target.launch_config, target.after, (finding, *reasons), target.rejected)


def _has_failed(target: Target) -> bool:
    """Whether it is the target only because its trial failed with nothing to go back to."""
    return any(finding.cause == Cause.RELOAD_NO_WAY_BACK for finding in target.findings)


def _next(
    target: Target,
    launch_config: LaunchConfig,
    after: int,
    findings: tuple[Finding, ...] = (),
    rejected: tuple[str, ...] = (),
) -> Target:
    return Target(
        launch_config=launch_config,
        after=max(after, target.after),
        serial=target.serial + 1,
        findings=findings,
        rejected=rejected,
    )


def _order(target: Target) -> tuple[int, int, bool, str, bool]:
    # A trial may end while the next reload is checked, and in a partition it may end in two ways.
    return *target.version, target.on_trial, target.launch_config.key, not target.findings
