"""A member's part in one generation, from the claim until its processes are gone."""

from dataclasses import dataclass, replace

from trtd._causes import Cause
from trtd._core import actions
from trtd._core.config import OVERDUE, Config
from trtd._core.messages import Assignment, GrantStage, GrantStatus, Health, Step
from trtd._findings import Finding
from trtd._planning.layout import Layout
from trtd._planning.names import Generation

PROBE_ERRORS = 5  # in a row, which fail a generation


@dataclass(frozen=True)
class Grant:
    """A member's promise of its GPUs to one generation, and how far that generation is here."""

    generation: Generation
    layout: Layout  # with the GPUs of this host only
    stage: GrantStage = "preparing"
    step: Step = "claim"  # the last that was begun
    done: Step | None = None  # the last that has ended
    pids: tuple[tuple[int, int], ...] = ()  # (rank, pid)
    remote_command_started: bool = False
    probing: bool = False
    progress_at: float | None = None  # when rank 0 last showed progress
    is_progress_assumed: bool = False  # only an earlier daemon has seen any
    counts_iterations: bool = False
    probe_errors: int = 0
    health: Health = "none"
    hung_since: float | None = None  # `progress_at` in Unix time, once the health is "hung"

    @property
    def status(self) -> GrantStatus:
        """The part of it that the head is told."""
        return GrantStatus(
            generation=self.generation,
            stage=self.stage,
            pids=self.pids,
            health=self.health,
            hung_since=self.hung_since,
            done=self.done,
        )


Result = tuple[Grant, list[actions.HostAction]]


def obey(grant: Grant, assignment: Assignment, config: Config) -> Result:
    """Take the step that the head assigns. An assignment that is repeated starts nothing twice."""
    if assignment.step == "claim" or grant.stage not in ("granted", "launched"):
        return grant, []
    step, is_head = assignment.step, grant.layout.head == config.host
    todo: list[actions.HostAction] = []
    if is_head and grant.stage == "granted":
        todo.append(actions.StartLauncher())
    if assignment.command and not grant.remote_command_started:
        todo.append(actions.RunRemoteCommand(assignment.command))
        grant = replace(grant, remote_command_started=True)
    grant, switch = probe(grant, on=is_head and step in ("launch", "serve"))
    todo += switch
    if step != grant.step:
        if step == "serve":
            todo.append(actions.Loaded())
        elif step == "examine":
            todo.append(actions.SaveStacks())
        elif step == "drain" and is_head:
            todo.append(actions.DrainRequests())
    return replace(grant, step=step, stage="launched"), todo


def probe(grant: Grant, *, on: bool) -> Result:
    """Start or stop asking rank 0 for tokens."""
    if grant.probing == on:
        return grant, []
    return replace(grant, probing=on), [actions.SetProbing(on)]


def with_health(grant: Grant, config: Config, now: float) -> Grant:
    """On the head, compare the time since rank 0's last progress with the spec's timeouts."""
    if grant.progress_at is None or grant.layout.head != config.host:
        return grant
    quiet = now - grant.progress_at
    health: Health = "steady"
    if quiet >= config.timeouts.until_hung(counts_iterations=grant.counts_iterations):
        health = "hung"
    elif quiet >= config.timeouts.stall:
        health = "stalled"
    elif quiet >= OVERDUE:
        health = "overdue"
    if health == grant.health:
        return grant
    since = grant.progress_at + config.epoch if health == "hung" else None
    return replace(grant, health=health, hung_since=since)


def rank_on(grant: Grant, host: str, gpu_id: str) -> int | None:
    """Return the rank that runs on that GPU of the host, if one does."""
    own = grant.layout.placement(host)
    ranks = (rank for rank, gpu in zip(own.ranks, own.gpus, strict=False) if gpu.id == gpu_id)
    return next(ranks, None)


def probe_failure(error: str) -> Finding:
    return Finding(
        cause=Cause.PROBE_FAILED,
        message=f"A request for one token failed {PROBE_ERRORS} times in a row: {error}",
        remedy="Read rank 0's log with `trtctl logs`.",
    )
