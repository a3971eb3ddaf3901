"""A digest of the model as the ranks see it, by which hosts tell that they have the same one."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from trtd._causes import Cause
from trtd._servers.reading import files
from trtd._servers.snapshot import Contents, sampled_hash
from trtd._servers.triton.repository import config, overlay
from trtd._servers.triton.repository.model import Model

_SAMPLES = 16
_WEIGHT_SAMPLES = 3  # a checkpoint may have hundreds of files
_STRAY_SUFFIXES = ("~", ".bak", ".orig", ".swp", ".pyc", ".log")


def contents_of(model: Model) -> Contents:
    """Hash the model: configs as they were read, and linked files as they are now."""
    linked: dict[Path, tuple[int, str]] = {}

    def link(path: Path, cause: Cause = Cause.MODEL_PATH_MISSING, samples: int = _SAMPLES) -> str:
        with files.reading(path, cause):
            linked[path] = samples, sampled_hash(path, samples)
        return linked[path][1]

    named = list(_parts(model, link))
    hashes = {name: _hash(part)[:12] for name, part in named}
    ranks = {
        found.tree.files[name]: rank
        for found in model.engines
        for rank, name in enumerate(found.config.needed_files)
    }
    return Contents(_hash([part for _, part in named]), hashes, linked, ranks)


def _parts(model: Model, link: Callable[..., str]) -> Iterator[tuple[str, tuple[str, str, str]]]:
    """Yield each part's name for messages, and what is hashed. Stored revisions depend on that."""
    # A fixed folder for the overlay keeps the engine's path out of the digest.
    for name, text in overlay.config_texts(model, Path("/")).items():
        yield f"{name}/{config.FILE_NAME}", ("config", name, text)
    for folder in model.folders:
        for version in folder.versions or ("1",):
            yield f"{folder.name}/{version}", ("version", folder.name, version)
        for name, path in folder.tree.files.items():
            if _is_in_revision(name):
                yield f"{folder.name}/{name}", (folder.name, name, link(path))
    yield "the number of ranks", ("ranks", model.name, str(model.shape))
    if model.settings:
        yield "model.yaml", ("llm-api", "settings", model.settings.text)
        for name, path in model.weights.items():
            yield f"weights/{name}", ("weights", name, link(path, samples=_WEIGHT_SAMPLES))
    for found in model.engines:
        yield f"{found.key}/config.json", ("engine", found.key, found.config.text)
        for name in found.config.needed_files:
            hashed = link(found.tree.files[name], Cause.ENGINE_FILE_MISSING)
            yield f"{found.key}/{name}", (found.key, name, hashed)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _is_in_revision(name: str) -> bool:
    """Whether a file is part of the revision. What an editor or a file server leaves is not."""
    parts = PurePosixPath(name).parts
    if (
        name == config.FILE_NAME
        or name.endswith(_STRAY_SUFFIXES)
        or any(p[0] == "." for p in parts)
    ):
        return False
    return name.endswith(".py") or (parts[0].isascii() and parts[0].isdigit())
