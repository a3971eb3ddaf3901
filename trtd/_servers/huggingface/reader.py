"""Reads a Hugging Face model's folder, and collects all that is wrong with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from trtd._findings import ConditionError, TrtdError
from trtd._servers.huggingface import config, folder, names, purpose, splitting, tokenizer, weights
from trtd._servers.huggingface.config import ModelConfig
from trtd._servers.huggingface.folder import Folder
from trtd._servers.huggingface.settings import ServerSettings
from trtd._servers.reading.collector import FindingCollector

_MOST_FAULTY_SHARDS = 5  # to report, since after a clone without Git LFS all are faulty


@dataclass(frozen=True)
class ModelFiles:
    """What could be read of a model's folder."""

    config: ModelConfig | None = None
    files: Mapping[str, Path] = field(default_factory=dict)  # all that the server reads
    weight_bytes: int = 0


def read(path: Path, settings: ServerSettings, collector: FindingCollector) -> ModelFiles:
    try:
        listed = folder.listing(path)
    except TrtdError as error:
        collector.stop(error)
    described = read_config(listed, settings, collector)
    if described is None:  # it may be no model at all, and then all else is beside the point
        collector.stop()
    if tokenizer.is_needed(settings):
        with collector.catching():
            tokenizer.check_whole(tokenizer.find(listed))
            collector.add(tokenizer.review_template(listed, settings, described.architecture))
    shards: dict[str, Path] = {}
    if settings.loads_usual_weights:
        with collector.catching():
            shards = weights.find(listed, prefers_consolidated=settings.prefers_consolidated)
    supporting = {name: listed.files[name] for name in names.supporting(listed.files)}
    return ModelFiles(described, supporting | shards, _total_size(shards, collector))


def read_config(
    listed: Folder, settings: ServerSettings, collector: FindingCollector
) -> ModelConfig | None:
    """Read config.json, and check the spec's sizes against it."""
    with collector.catching():
        described = config.read(listed)
        collector.add(purpose.review(listed, described, settings))
        collector.add(splitting.review(described, settings))
        return described
    return None


def read_so_far(path: Path, settings: ServerSettings, collector: FindingCollector) -> ModelFiles:
    """Check what an unfinished download already has, so that a wrong spec wastes no more of it."""
    try:
        listed = folder.listing(path)
    except TrtdError:
        return ModelFiles()
    has_config = any(name in listed.files for name in names.CONFIGS)
    return ModelFiles(read_config(listed, settings, collector) if has_config else None)


def has_all_files(path: Path, settings: ServerSettings) -> bool:
    """Whether a snapshot in the hub's cache lacks nothing. A file there is whole or absent."""
    try:
        listed = folder.listing(path)
        weights.find(listed, prefers_consolidated=settings.prefers_consolidated)
        if tokenizer.is_needed(settings):
            tokenizer.find(listed)
    except TrtdError as error:
        return not isinstance(error, ConditionError)  # any other fault is for `read` to report
    return any(name in listed.files for name in names.CONFIGS)


def _total_size(shards: Mapping[str, Path], collector: FindingCollector) -> int:
    sizes: list[int] = []
    for tried, path in enumerate(shards.values()):
        if tried - len(sizes) == _MOST_FAULTY_SHARDS:
            break
        with collector.catching():
            sizes.append(weights.whole_size(path))
    return sum(sizes)
