"""What to tell an operator of a download."""

import errno
import os
from collections.abc import Mapping

import msgspec

from trtd._causes import Cause
from trtd._findings import ConditionError, Finding, TrtdError, refusal
from trtd._servers.huggingface.hub_cache import HubModel
from trtd._sizes import size

_OF_THE_CACHE = (errno.EROFS, errno.EACCES, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)
_OTHER_CACHE = (
    "Set HF_HOME in the spec's [env] to a folder with room that trtd may write to. Under systemd, "
    "add it to the unit's ReadWritePaths."
)
_TOKEN = "put HF_TOKEN in `env_file`"


class Report(msgspec.Struct, frozen=True):
    """A line of hub_program: a commit with the sizes of its files, or a failure."""

    commit: str = ""
    sizes: dict[str, int] = {}
    errors: tuple[str, ...] = ()  # the names of the exception's class and of its causes'
    status: int = 0  # of HTTP
    errno: int = 0


def failure(model: HubModel, report: Report, python: str) -> TrtdError:
    """Return a refusal if the hub has said no, and otherwise a condition."""
    if "RevisionNotFoundError" in report.errors:
        message = f"The model has no branch, tag or commit {model.revision!r} on the hub."
        return refusal(Cause.HUB_REFUSED, message, "Correct `model_revision`.", model.name)
    if "GatedRepoError" in report.errors:
        message = "The model is gated, and this host has no token that opens it."
        remedy = f"Accept its terms on the hub, and {_TOKEN}."
        return refusal(Cause.HUB_REFUSED, message, remedy, model.name)
    if "RepositoryNotFoundError" in report.errors:
        message = "The hub has no such model, or does not show it without the right token."
        remedy = f"Correct `model`, and start a relative path with ./. For a private one, {_TOKEN}."
        return refusal(Cause.HUB_REFUSED, message, remedy, model.name)
    if {"ImportError", "ModuleNotFoundError"} & set(report.errors[:1]):
        return without_client(model, python)
    if report.errno in _OF_THE_CACHE:
        message = f"The download cannot be written to {model.cache}: {os.strerror(report.errno)}."
        return _condition(Cause.FOLDER_NOT_WRITABLE, model, message, _OTHER_CACHE)
    if report.status:
        reason = f"it has answered {report.status}"
    elif report.errno > 0:
        reason = os.strerror(report.errno)
    else:
        reason = report.errors[0] if report.errors else "the download's process has ended early"
    message = f"The model cannot be fetched from the hub: {reason}."
    remedy = "trtd tries again. Check the network, and HTTPS_PROXY, HF_ENDPOINT and HF_TOKEN."
    return _condition(Cause.HUB_UNREACHABLE, model, message, remedy)


def without_client(model: HubModel, python: str) -> ConditionError:
    message = f"Neither trtd's Python nor {python} can import huggingface_hub, to download this."
    remedy = "Install trtd[hub], or download the model to a folder and give that as `model`."
    return _condition(Cause.PROGRAM_MISSING, model, message, remedy)


def too_large(model: HubModel, missing: int) -> ConditionError:
    message = f"The download needs another {size(missing)}, and {model.cache} has less free."
    return _condition(Cause.FOLDER_NOT_WRITABLE, model, message, _OTHER_CACHE)


def offline(model: HubModel) -> ConditionError:
    message = f"HF_HUB_OFFLINE is set, and {model.cache} has no whole copy of {model.revision}."
    remedy = "Put it there with `hf download`, point HF_HOME at a cache that has it, or go online."
    return _condition(Cause.MODEL_PATH_MISSING, model, message, remedy)


def progress(
    model: HubModel, commit: str, sizes: Mapping[str, int], whole: int, done: int
) -> ConditionError:
    """Return the download's state, in whole percent so that a status seldom changes."""
    message = "Asking the hub for the model's files."
    if commit and not (total := sum(sizes.values())):  # some mirrors give no sizes
        message = f"Downloading commit {commit[:7]}: {whole} of {len(sizes)} files."
    elif commit:
        percent = min(100 * done // total, 99)
        message = f"Downloading commit {commit[:7]}: {percent}% of {size(total)}."
    remedy = "Wait: it goes on in the background. Repeat a reload that has given up on it."
    return _condition(Cause.MODEL_DOWNLOADING, model, message, remedy)


def not_cached(model: HubModel) -> Finding:
    return Finding(
        cause=Cause.MODEL_NOT_CACHED,
        severity="note",
        where=model.name,
        message=f"This is a name on the hub, and {model.cache} has no whole copy, so its weights "
        "were not checked.",
        remedy="Each host's daemon downloads and checks it before the launch. If you meant a "
        "folder, give its path.",
    )


def from_cache(error: TrtdError, commit: str) -> Finding:
    message = f"{error.findings[0].message} This host goes on with its cached commit {commit[:7]}."
    return msgspec.structs.replace(error.findings[0], severity="warning", message=message)


def _condition(cause: Cause, model: HubModel, message: str, remedy: str) -> ConditionError:
    return ConditionError(Finding(cause=cause, where=model.name, message=message, remedy=remedy))
