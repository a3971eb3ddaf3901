"""Downloads a model from the hub. Each survey asks for it, and all share one download."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from trtd._findings import Finding, TrtdError
from trtd._servers.huggingface import hub_cache, hub_download, hub_findings
from trtd._servers.huggingface.hub_cache import HubModel
from trtd._servers.huggingface.hub_download import Download
from trtd._servers.huggingface.settings import ServerSettings

# In seconds.
_RETRY_AFTER = 30.0
_ASK_AGAIN_AFTER = 60.0  # so that members that start at different times come to the same commit
_RELOAD_WAIT = 20.0  # in which the hub answers, and a small model arrives


@dataclass(frozen=True)
class Fetched:
    """How far a model has come."""

    commit: str  # empty until it is known
    obstacle: TrtdError | None = None  # why the commit is not whole yet
    warnings: tuple[Finding, ...] = ()


@dataclass
class _Attempts:
    """The attempts to download one model."""

    latest: Download
    is_for_reload: bool
    before: Download | None = None  # its result stands until the latest has got further
    furthest: tuple[int, int] = (0, 0)  # the most files and bytes that a failed attempt had


_ATTEMPTS: dict[HubModel, _Attempts] = {}  # global, since the downloads are this process's children
_LOCK = threading.Lock()


def fetch(
    settings: ServerSettings, program: str, is_whole: Callable[[str], bool], *, for_reload: bool
) -> Fetched:
    """Start or follow the download. Only for a reload does it wait, and ask the hub anew.

    `program` is the server's. `is_whole` says whether the cache has all of a commit.
    """
    model, env = HubModel.of(settings.spec), hub_cache.environment(settings.spec)
    cached = model.known_commit()
    is_cached = bool(cached) and is_whole(cached)
    if is_cached and (model.is_pinned or hub_cache.is_offline(env)):
        return Fetched(cached)
    if hub_cache.is_offline(env):
        return Fetched("", hub_findings.offline(model))

    def start() -> Download:
        python = hub_download.python_for(program, env)
        return Download(model, python, env, prefers_consolidated=settings.prefers_consolidated)

    attempts = _attempts_for(model, start, for_reload=for_reload)
    if for_reload:
        attempts.latest.wait(_RELOAD_WAIT)
    download = _attempt_to_report(attempts)
    if download.ended_at is None:
        return Fetched(download.commit, download.progress())
    if download.failure is None:
        return Fetched(download.commit)
    if is_cached and download.commit in ("", cached):
        return Fetched(cached, warnings=(hub_findings.from_cache(download.failure, cached),))
    return Fetched("", download.failure)


def _attempts_for(model: HubModel, start: Callable[[], Download], *, for_reload: bool) -> _Attempts:
    """Return the model's attempts, after starting a new one if that is due."""
    with _LOCK:
        if for_reload:  # it replaces any earlier reload's download
            for other in [m for m, each in _ATTEMPTS.items() if each.is_for_reload and m != model]:
                _ATTEMPTS.pop(other).latest.cancel()
        attempts = _ATTEMPTS.get(model)
        if attempts and attempts.latest.ended_at is not None:
            last, age = attempts.latest, time.monotonic() - attempts.latest.ended_at
            if for_reload or not (last.failure or last.has_all_files):
                attempts = None
            elif age >= (_RETRY_AFTER if last.failure else _ASK_AGAIN_AFTER):
                furthest = max(attempts.furthest, last.downloaded()) if last.failure else (0, 0)
                attempts = _Attempts(start(), attempts.is_for_reload, last, furthest)
        _ATTEMPTS[model] = attempts or _Attempts(start(), for_reload)
        return _ATTEMPTS[model]


def _attempt_to_report(attempts: _Attempts) -> Download:
    """Return the attempt whose state to show.

    A retry hides the last failure only once it has got further. And asking the hub again about a
    whole model keeps the host out of plans only if the commit has changed.
    """
    latest, before = attempts.latest, attempts.before
    if before is None or latest.ended_at is not None:
        return latest
    if before.failure:
        return latest if latest.downloaded() > attempts.furthest else before
    return before if latest.commit in ("", before.commit) else latest
