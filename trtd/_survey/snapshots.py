"""Finds a revision's files on this host, and the spec with which that revision is launched."""

import contextlib
from dataclasses import replace

from trtd._causes import Cause
from trtd._core.targets import LaunchConfig
from trtd._findings import ConditionError, Finding, TrtdError
from trtd._servers.huggingface.hub_cache import COMMIT
from trtd._servers.registry import server_for
from trtd._servers.snapshot import ModelSnapshot
from trtd._spec.schema import OpenAiKeys, Spec

# The spec's keys that reach the ranks. They stay with their revision until a reload.
_LAUNCH_KEYS = (
    *("server", "tritonserver", "mpirun", "llmapi_launcher", "model_keys"),
    *("server_args", "env", "env_file", "ports"),
)


def read(spec: Spec) -> ModelSnapshot:
    """Read the revision that the spec leads to now. It blocks."""
    return server_for(spec).take_snapshot(spec)


def read_as_served(spec: Spec, origin: str | None) -> ModelSnapshot | None:
    """Read the spec's revision, to compare it with the one at a status's `origin`. It blocks.

    A branch on the hub is taken to name the commit that serves, since the caller's own cache may be
    older or newer than the daemons'. None if there is no such commit.
    """
    keys = spec.openai
    if not keys.is_from_hub or COMMIT.fullmatch(keys.model_revision or ""):
        return read(spec)
    if origin is None:
        return None
    name, _, commit = origin.rpartition("@")
    keys = replace(keys, model_revision=commit) if name == keys.model else keys
    return read(replace(spec, openai=keys))


def fetch(spec: Spec, *, for_reload: bool = False) -> ModelSnapshot:
    """Read the revision for a daemon, which downloads a model that the host lacks. It blocks."""
    return server_for(spec).fetch_snapshot(spec, for_reload=for_reload)


def find(spec: Spec, target_config: LaunchConfig) -> ModelSnapshot:
    """Read the target's revision: by this host's spec, or else where others found it. It blocks."""
    with contextlib.suppress(TrtdError):
        own = read(spec) if _names_a_model(spec) else None
        if own and own.is_whole and own.revision == target_config.revision:
            return own
    source = target_config.source
    if source.server != spec.server or source.server == "triton":  # drop another server's keys
        spec = replace(spec, server=source.server, openai=OpenAiKeys())
    try:
        found = server_for(spec).fetch_snapshot(spec, source)
    except TrtdError as error:
        if error.findings[0].cause == Cause.MODEL_DOWNLOADING:
            raise
        raise ConditionError(_not_found(target_config), *error.findings) from error
    if found.revision != target_config.revision:
        raise ConditionError(_not_found(target_config, found))
    return found


def for_launch(spec: Spec, snapshot: ModelSnapshot, host: str) -> Spec:
    """Return the spec with the snapshot's settings for all that reaches the ranks."""
    then, now = snapshot.spec, spec.openai
    openai = then.openai
    if then.server == spec.server:  # like `model_repository`, these only lead to the revision
        where = {key: getattr(now, key) for key in ("model", "model_revision", "options_file")}
        openai = replace(openai, **where)
    settings, keys = then.hosts[host], {key: getattr(then, key) for key in _LAUNCH_KEYS}
    if copy := spec.copy:  # only now, since the ports are a part of the revision
        settings, keys["ports"] = replace(settings, gpus=copy.gpus), then.ports.of_slot(copy.slot)
    return replace(spec, openai=openai, hosts={**spec.hosts, host: settings}, **keys)


def _names_a_model(spec: Spec) -> bool:
    """Whether the spec names a model for its server, which stored settings may have changed."""
    return bool(spec.openai.model) == (spec.server != "triton")


def _not_found(target_config: LaunchConfig, other: ModelSnapshot | None = None) -> Finding:
    message = (
        f"The deployment serves revision {target_config.revision}, and this host has no whole copy."
    )
    if other and (newest := other.contents.last_changed()):
        message += f" The file that changed last is {newest}."
    return Finding(
        cause=Cause.REVISION_MISMATCH,
        where=target_config.source.location,
        message=message,
        remedy="Copy that revision here, or the new one to every host and run `trtctl reload`.",
    )
