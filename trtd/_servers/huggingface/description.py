"""Describes a Hugging Face model in sentences, for someone who is about to write its spec."""

from collections.abc import Iterator
from pathlib import Path

from trtd._findings import TrtdError
from trtd._servers.huggingface import config, folder, reader, splitting
from trtd._servers.huggingface.hub_cache import HubModel
from trtd._servers.huggingface.options import Options
from trtd._servers.huggingface.settings import ServerSettings
from trtd._servers.reading.collector import FindingCollector
from trtd._sizes import size
from trtd._spec.schema import Spec
from trtd._words import alternatives, count


def is_model(path: Path) -> bool:
    """Whether a folder has the config of a Hugging Face model."""
    try:
        found = config.read(folder.listing(path))
    except TrtdError:
        return False
    return bool(found.architecture or found.layers)


def sentences(spec: Spec) -> Iterator[str]:
    """Yield what the model is. Raises TrtdError if it is none, and ignores other faults."""
    keys, settings = spec.openai, ServerSettings(spec, Options())
    path, ranks = Path(keys.model), keys.tensor_parallel * keys.pipeline_parallel
    if keys.is_from_hub:
        cached = HubModel.of(spec)
        path = cached.snapshot(cached.known_commit())
        yield f"{keys.model} is taken for a name on the hub. Each host downloads it."
        if not is_model(path):
            return
    contents = reader.read(path, settings, FindingCollector(frozenset()))
    if found := contents.config:
        counts = {"layer": found.layers, "attention head": found.heads, "expert": found.experts}
        parts = [count(number, noun) for noun, number in counts.items() if number]
        parts += [f"{size(contents.weight_bytes)} of weights"] * bool(contents.weight_bytes)
        yield f"Found {found.architecture or 'a model'}{': ' * bool(parts)}{', '.join(parts)}."
        if found.heads:
            legal = splitting.legal_sizes(found, settings)
            yield f"Its tensor_parallel can be {alternatives(list(map(str, legal)))}."
    if ranks > 1 and contents.weight_bytes:
        yield f"Each GPU gets about {size(contents.weight_bytes // ranks)} of the weights."
