"""A member and its own host: surveys, GPUs, an operator's orders, and news of its ranks."""

from dataclasses import replace

import msgspec

from trtd._causes import Cause
from trtd._core import events, incidents
from trtd._core.config import DRAIN_MARGIN, SILENCE, Config
from trtd._core.incidents import Fault, Weight
from trtd._core.member import grants, state, surveys
from trtd._core.member.state import Member, Result
from trtd._core.messages import Outcome
from trtd._core.persistent_state import Quarantined
from trtd._findings import Finding


def on_tick(member: Member, config: Config, now: float) -> Result:
    if member.grant:
        member = replace(member, grant=grants.with_health(member.grant, config, now))
    member = _refusing(_reserving(member, config, now), config, now)
    if now >= member.leave_by:
        return state.release(member)
    serving = member.view is not None and member.view.state == "serving"
    if config.replicas and member.inventory and any(gpu.held for gpu in member.inventory.gpus):
        serving = False  # it may be a retired copy's memory, and a rollout may want the GPU
    interval = surveys.INTERVAL_WHILE_SERVING if serving else surveys.INTERVAL
    return state.survey(member, now, interval)


def on_host_event(member: Member, config: Config, event: events.HostEvent, now: float) -> Result:
    persistent = member.persistent
    match event:
        case events.StopAsked(at_once=True):
            member = state.leaving(member, Outcome("stopped"), now)
            return state.release(replace(member, leave_by=min(member.leave_by, now)))
        case events.StopAsked():
            # Launched ranks stay until the head has drained them.
            draining = config.timeouts.drain_delay + config.timeouts.stop + DRAIN_MARGIN
            member = state.leaving(member, Outcome("stopped"), now + draining + SILENCE)
            return (member, []) if member.launched else state.release(member)
        case events.Surveyed():
            # Beside a grant, the survey may have taken this member's own GPU locks for another's.
            cache = surveys.ended(member.inventory_cache, None if member.grant else event, now)
            member = replace(member, inventory_cache=cache)
            member = _refusing(_still_rolled_back(member, event.inventory.revision), config, now)
            return state.survey_if_outdated(member, now)
        case events.SurveyAsked():
            return state.survey(member, now)
        case events.HostDrainAsked(drained):
            set_aside = persistent.set_aside if drained else None
            member = member.persisting(replace(persistent, drained=drained, set_aside=set_aside))
            is_resumed = persistent.drained and not drained
            return state.survey_anew(member, now) if is_resumed else (member, [])
        case events.GpuFailed():
            return _on_gpu_failed(member, config, event, now), []
        case events.QuarantineCleared(ids):
            kept = tuple(each for each in persistent.quarantine if each.id not in ids)
            return state.survey_anew(member.persisting(replace(persistent, quarantine=kept)), now)
        case events.ReadAheadChanged(read_ahead):
            return replace(member, read_ahead=read_ahead), []
        case events.Warned(warnings):
            return replace(member, warnings=warnings), []


def on_grant_event(member: Member, config: Config, event: events.GrantEvent, now: float) -> Result:
    """Apply news of this host's ranks. News of an earlier generation has no effect."""
    grant = member.grant
    if grant is None or grant.generation != event.generation:
        return member, []
    match event:
        case events.Released():
            member = replace(member, grant=None, reserved_until=now + config.timeouts.wait)
            member = member.persisting(replace(member.persistent, running=None))
            return state.survey_anew(member, now)
        case events.NotPrepared(findings=findings):
            cache = surveys.with_prepare_errors(member.inventory_cache, findings, now)
            return state.release(replace(member, inventory_cache=cache))
        case events.Faulted():
            return _with_fault(member, config, event, now - event.ago), []
        case events.Prepared() if grant.stage == "preparing":
            grant = replace(grant, stage="granted")
        case events.RankStarted(rank=rank, pid=pid):
            grant = replace(grant, pids=tuple(sorted({**dict(grant.pids), rank: pid}.items())))
        case events.StepDone(step=step):
            grant = replace(grant, done=step)
        case events.ProgressSeen(counts_iterations=counts):
            grant = replace(grant, progress_at=now, counts_iterations=counts, probe_errors=0)
            grant = grants.with_health(replace(grant, is_progress_assumed=False), config, now)
        case events.ProbeFailed(error=error) if grant.layout.head == config.host:
            grant = replace(grant, probe_errors=grant.probe_errors + 1)
            if grant.probe_errors == grants.PROBE_ERRORS:
                finding = grants.probe_failure(error)
                failure = events.Faulted(grant.generation, finding, Weight.SECONDARY, 0)
                member = _with_fault(member, config, failure, grant.progress_at or now)
    return replace(member, grant=grant), []


def with_ranks_left(member: Member, config: Config) -> Member:
    """Add to a leaving member's outcome that its ranks have not ended, if that is so.

    The next daemon then records no incident for them.
    """
    outcome, grant = member.outcome, member.grant
    if outcome is None or grant is None:
        return member
    pids = ", ".join(f"rank {rank} had pid {pid}" for rank, pid in grant.pids)
    left = Finding(
        cause=Cause.RANKS_NOT_ENDED,
        severity="warning",
        where=config.host,
        message=f"Processes of generation {grant.generation.number} were killed, but had not "
        f"ended when trtd left{f' ({pids})' if pids else ''}. Their GPUs stay locked until "
        "they do.",
        remedy="Wait: a driver can take minutes to free a GPU. If `ps` shows them in state D for "
        "good, reboot the host.",
    )
    member = replace(member, outcome=Outcome(outcome.state, (*outcome.findings, left)))
    return member.persisting(replace(member.persistent, running=None))


def _reserving(member: Member, config: Config, now: float) -> Member:
    """Keep the last generation's GPUs for `wait_timeout`, and through any back-off.

    They are not kept for ever, or two deployments that each lack a host could block one another.
    """
    if member.grant or not member.reserved:
        return member
    if member.persistent.drained or now >= member.reserved_until:
        return replace(member, reserved=())
    if member.view and member.view.state == "backoff":
        return replace(member, reserved_until=now + config.timeouts.wait)
    return member


def _still_rolled_back(member: Member, revision: str) -> Member:
    """After a start, take up a stored rollback unless the spec now leads to another revision.

    An inherited target holds whatever the spec leads to, as one that other members pass on does.
    """
    stored = member.persistent.rolled_back
    if stored is None or member.target:
        return member
    if revision and revision not in stored.rejected and not stored.inherited:
        return member.persisting(replace(member.persistent, rolled_back=None))
    return state.with_target(member, msgspec.structs.replace(stored, restored=True))


def _refusing(member: Member, config: Config, now: float) -> Member:
    """Exit if the model is wrong for good, and the deployment has never served."""
    refusal = member.inventory_cache.refusal
    if not refusal or member.has_served or member.target:
        return member
    # It may have started in the middle of an update, and the others may know a whole revision.
    if len(config.hosts) > 1 and now - member.started_at < SILENCE:
        return member
    return state.leaving(member, Outcome("refused", refusal), now)


def _on_gpu_failed(member: Member, config: Config, event: events.GpuFailed, now: float) -> Member:
    gpu, quarantine = event.gpu, member.persistent.quarantine
    if all(each.id != gpu.id for each in quarantine):
        since, reason = now + config.epoch, event.finding.message
        entry = Quarantined(id=gpu.id, index=gpu.index, since=since, reason=reason)
        member = member.persisting(replace(member.persistent, quarantine=(*quarantine, entry)))
    grant = member.grant
    if grant is None or (rank := grants.rank_on(grant, config.host, gpu.id)) is None:
        return member
    failure = events.Faulted(grant.generation, event.finding, Weight.HARDWARE, rank)
    return _with_fault(member, config, failure, now)


def _with_fault(member: Member, config: Config, event: events.Faulted, at: float) -> Member:
    fault = Fault(
        generation=event.generation,
        finding=msgspec.structs.replace(event.finding, where=config.host),
        weight=event.weight,
        at=at + config.epoch,
        host=config.host,
        rank=event.rank,
        lines=event.lines,
    )
    return replace(member, fault=incidents.weightiest([member.fault, fault]))
