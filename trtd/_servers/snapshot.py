"""A revision of a model as one host has read it, whichever server has done the reading."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from trtd._causes import Cause
from trtd._core.targets import LaunchConfig, ModelSource
from trtd._findings import ConditionError, Finding
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.model_facts import Needs, Probe, Shape
from trtd._planning.names import short_hash
from trtd._spec.schema import Spec

_SAMPLE_BYTES = 64 << 10


class ServedModel(Protocol):
    """What trtd reads of a server's model. All else in it is for that server alone."""

    @property
    def shape(self) -> Shape: ...

    @property
    def probe(self) -> Probe: ...

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The model's warnings and notes."""

    @property
    def head_findings(self) -> tuple[Finding, ...]:
        """The errors that matter only on the host of rank 0."""


@dataclass(frozen=True, kw_only=True)
class ModelOutline:
    """Enough of a model to watch ranks that run it. It is plain data, so a keeper can hold it."""

    shape: Shape
    probe: Probe
    details: dict[str, Any] = field(default_factory=dict)  # for its server's watcher alone
    findings: tuple[Finding, ...] = ()
    head_findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Contents:
    """The hashes of a model's files, by which hosts tell that they have the same model."""

    digest: str
    parts: Mapping[str, str]  # a short hash of each, by a name that is the same on every host
    files: Mapping[Path, tuple[int, str]]  # those that the ranks open: samples taken, and hash
    ranks: Mapping[Path, int] = field(default_factory=dict)  # of the files that only one rank opens

    def verify(self) -> None:
        """Raise a ConditionError that names a file that is no longer what was read."""
        for path, (samples, expected) in self.files.items():
            try:
                fault = "" if sampled_hash(path, samples) == expected else "has changed"
            except OSError as error:
                fault = f"cannot be read any more ({error.strerror})"
            if fault:
                raise ConditionError(
                    Finding(
                        cause=Cause.REVISION_CHANGED,
                        where=str(path),
                        message=f"This file of the deployment's revision {fault}.",
                        remedy="Restore it, or finish the update on every host and run "
                        "`trtctl reload`.",
                    )
                )

    def last_changed(self) -> Path | None:
        try:
            return max(self.files, key=os.path.getctime, default=None)
        except OSError:
            return None


@dataclass(frozen=True, kw_only=True)
class ModelSnapshot:
    """A model with the hashes of its files, and the spec that led to it."""

    spec: Spec
    model: ServedModel
    contents: Contents
    needs: Needs
    source: ModelSource  # by which another host finds the same revision
    is_whole: bool = True  # if not, the model is yet to be downloaded, and `revision` means nothing

    @property
    def revision(self) -> str:
        spec = self.spec
        settings = json.dumps(
            [spec.server_args, sorted(spec.env.items()), repr(spec.ports.shifted(0))]
        )
        return short_hash(self.contents.digest, settings)

    def intact(self) -> "ModelSnapshot":
        """Return this snapshot if its files are unchanged. It blocks; raises ConditionError."""
        self.contents.verify()
        return self

    def launch_config(self) -> LaunchConfig:
        constraints = PlacementConstraints(self.spec.head, self.spec.ranks_per_host)
        return LaunchConfig(
            key=self.revision, revision=self.revision, constraints=constraints, source=self.source
        )


def sampled_hash(path: Path, samples: int) -> str:
    """Hash all of a small file; of a large one, its size and blocks spread from start to end."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        hashed = hashlib.sha256(b"%d\n" % size)
        if size <= samples * _SAMPLE_BYTES:
            hashed.update(file.read(size))
        else:
            for sample in range(samples):
                file.seek((size - _SAMPLE_BYTES) * sample // (samples - 1))
                hashed.update(file.read(_SAMPLE_BYTES))
    return hashed.hexdigest()
