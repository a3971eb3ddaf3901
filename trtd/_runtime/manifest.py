"""What a daemon leaves with a keeper for its successors. It has secrets, and is never in a file.

Later releases read it. So a field that is added here, or to a class that it holds, needs a default.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trtd._core import events
from trtd._core.targets import ModelSource
from trtd._launchers.interface import LauncherJob
from trtd._planning.layout import Layout
from trtd._planning.model_facts import Needs
from trtd._planning.names import Generation
from trtd._runtime.launch_context import LaunchContext
from trtd._runtime.log_follower import Position
from trtd._servers.snapshot import Contents, ModelOutline, ModelSnapshot
from trtd._spec.schema import Spec
from trtd._survey.surveyor import LaunchInputs, Programs

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a generation was launched with on this host."""

    spec: Spec
    host: str
    generation: Generation
    layout: Layout
    log_root: Path
    log_folder: Path
    programs: Programs
    secrets: dict[str, str]
    model_spec: Spec  # this and the next four are the model snapshot's
    model: ModelOutline
    contents: Contents
    needs: Needs
    source: ModelSource
    job: dict[str, Any]  # as it was prepared. Its class is the launcher's
    launcher_environment: dict[str, str]  # which names the wrapper of the keeper's own release


@dataclass(frozen=True)
class Told:
    """A fault that a daemon has explained and emitted."""

    message: str  # before it was explained, by which a successor knows it again
    event: events.Faulted
    at: float  # when it happened, in Unix time


@dataclass(kw_only=True)
class Notes:
    """What daemons have learnt since the launch."""

    has_loaded: bool = False
    has_served: bool = False
    counts_iterations: bool = False
    expects_deaths: bool = False
    expects_worker_deaths: bool = False
    told: list[Told] = field(default_factory=list)
    positions: dict[int, Position] = field(default_factory=dict)  # in each rank's log
    # The logs' sizes by name, as long ago as a hang's cause may be, and as a crash's.
    sizes: list[dict[str, int]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class _KeptContext(LaunchContext):
    manifest: Manifest

    @cached_property
    def job(self) -> LauncherJob:
        return decode(self.manifest.job, type(super().job))

    def launcher_environment(self) -> dict[str, str]:
        return self.manifest.launcher_environment


def of(context: LaunchContext, log_folder: Path) -> Manifest:
    inputs, snapshot = context.launch_inputs, context.launch_inputs.snapshot
    return Manifest(
        spec=context.spec,
        host=context.host,
        generation=context.generation,
        layout=context.layout,
        log_root=context.log_root,
        log_folder=log_folder,
        programs=inputs.programs,
        secrets=dict(inputs.secrets),
        model_spec=snapshot.spec,
        model=context.server.outline(snapshot.model),
        contents=replace(snapshot.contents, files={}),  # no launch starts from it
        needs=snapshot.needs,
        source=snapshot.source,
        job=encode(context.job),
        launcher_environment=context.launcher_environment(),
    )


def context_of(manifest: Manifest) -> LaunchContext:
    """Return the launch context, for which no file is read. Its model is only an outline."""
    snapshot = ModelSnapshot(
        spec=manifest.model_spec,
        model=manifest.model,
        contents=manifest.contents,
        needs=manifest.needs,
        source=manifest.source,
    )
    return _KeptContext(
        spec=manifest.spec,
        host=manifest.host,
        generation=manifest.generation,
        layout=manifest.layout,
        launch_inputs=LaunchInputs(snapshot, manifest.programs, manifest.secrets),
        log_root=manifest.log_root,
        manifest=manifest,
    )


def encode(value: object) -> dict[str, Any]:
    encoded: dict[str, Any] = msgspec.to_builtins(value, enc_hook=_plain, str_keys=True)
    return encoded


def decode(encoded: object, kind: type[T]) -> T:
    """Return what `encode` was given. Raises msgspec.ValidationError."""
    return msgspec.convert(encoded, kind, dec_hook=_typed, str_keys=True)


def _plain(value: object) -> object:
    if isinstance(value, range):
        return value.start, value.stop
    if isinstance(value, Path):
        return str(value)
    raise NotImplementedError(type(value))


def _typed(kind: type, value: Any) -> object:  # noqa: ANN401
    return range(*value) if kind is range else kind(value)
