"""The supervisor's decisions, as functions of values. Nothing here does I/O or reads a clock."""

REASONS = ("killed", "crashed", "frozen", "upgrade")  # for which a daemon is started again
START_SECONDS = 30.0  # of silence from a daemon that has not read the spec yet
DYING_SECONDS = 2.0  # after which a daemon that has been killed counts as gone
MAX_DEATHS = 5
_SETTLE_SECONDS = 5.0  # by when a daemon has renewed its keepers' leases
_LONGEST_STEP = 1.0


class Streak:
    """Daemons that have died in a row, and when the first of them did."""

    def __init__(self, deaths: int = 0, since: float = 0.0, crashes: int = 0) -> None:
        self.deaths, self.since = deaths, since
        self.crashes = crashes  # of those that had been welcomed, and so could read the checkpoint


def frozen_after(host_timeout: float | None) -> float:
    """Return the silence after which a daemon is killed, in time to keep its host in the gang."""
    return START_SECONDS if host_timeout is None else min(max(0.3 * host_timeout, 2.0), 5.0)


def verdicts_last(host_timeout: float | None) -> float:
    """Return for how long /ready is answered without a daemon: until just before peers move on."""
    return 0.0 if host_timeout is None else min(max(0.8 * host_timeout, 2.0), 30.0)


def counted(seconds: float) -> float:
    """Return how much of one step of a wait counts. In a long one, this process was paused too."""
    return min(seconds, _LONGEST_STEP)


def after_death(
    streak: Streak, reason: str, well_for: float | None, now: float, *, was_welcomed: bool
) -> Streak:
    """Return the streak with one more death. A daemon that had proved itself begins a new one."""
    had_settled = well_for is not None and (reason != "crashed" or well_for >= _SETTLE_SECONDS)
    if had_settled or not streak.deaths:
        streak = Streak(since=now)
    crashes = streak.crashes + (was_welcomed and reason == "crashed")
    return Streak(streak.deaths + 1, streak.since, crashes)


def undoes_upgrade(reason: str, worked_for: float) -> bool:
    """Whether the end of the daemon that an upgrade has started is the new code's own failure."""
    return reason != "killed" and worked_for < _SETTLE_SECONDS


def restart_delay(streak: Streak) -> float:
    return min(0.25 * (streak.deaths - 1), 1.0)


def gives_up(streak: Streak, host_timeout: float | None, now: float) -> bool:
    """Whether to start no more daemons. It tries for about as long as the ranks' lease lasts."""
    seconds = 0.0 if host_timeout is None else min(max(host_timeout, 5.0), 60.0)
    return streak.deaths >= MAX_DEATHS and now - streak.since >= seconds
