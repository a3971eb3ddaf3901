"""Makes a first spec from what a Triton repository or a Hugging Face model holds."""

import json
import os
import re
import shlex
import shutil
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from trtd._api import packaged_files
from trtd._api.check import check
from trtd._causes import Cause
from trtd._findings import Finding, TrtdError, errors, refusal
from trtd._host.folders import matches
from trtd._planning.model_facts import Shape
from trtd._servers.huggingface import description as huggingface
from trtd._servers.huggingface.server import shape_of
from trtd._servers.triton.repository.config import FILE_NAME
from trtd._servers.triton.repository.model import Model, read_model
from trtd._spec.keys import KEYS
from trtd._spec.locate import is_for_a_unit, locate, name_of
from trtd._spec.schema import ModelKeys, OpenAiKeys, Spec
from trtd._spec.server_keys import is_hub_name, takes
from trtd._words import alternatives, count, one_line

_WORD_FOR_KEY = {
    "model_repository": "REPOSITORY",
    "model": "REPOSITORY",
    "server": "--server",
    "tensor_parallel": "--tensor-parallel",
    "pipeline_parallel": "--pipeline-parallel",
    "hosts": "--hosts",
    "replicas": "--replicas",
    "load_models": "--load-model",
    "world_size": "--world-size",
    "mpi_model": "--mpi-model",
}
_KEY = re.compile(r"(?:`(load_models|world_size|mpi_model)`|(model_repository))(?: in the spec)?")
_COMMENTS = {
    "server": 'Or the other of "trtllm-serve" and "vllm".',
    "model_repository": "At the same path on every host.",
    "model": "A folder at the same path on every host, or a name on the hub.",
    "tensor_parallel": "The GPUs that share each layer. Keep them within a host if you can.",
    "pipeline_parallel": "The stages that the layers are divided into, often one for each host.",
    "hosts": 'A list, or folded as in "gpu[01-05]". Hosts that the model does not need are spares.'
    "\n# For Slurm, remove it: `trtctl plan` then sizes the allocation.",
    "replicas": "How many serve at once. `trtctl proxy-config` puts HAProxy in front of them.",
    "load_models": "The other models are left out. An ensemble brings its steps.",
    "world_size": "The number of ranks.",
    "mpi_model": "The model that every rank loads. The others run on rank 0 only.",
}
_KINDS = {"engine": "prebuilt engines", "llm-api": "an LLM API model", "other": "a Triton model"}
_MOST_SUGGESTIONS = 5


class BadValueError(TrtdError):
    """A value that no spec may hold. Its finding's `where` is the command's word for it."""


@dataclass(frozen=True)
class NewSpec:
    """A spec that has been written, and what an offline check of it finds."""

    path: Path
    argument: str  # the shortest SPEC that names it
    hosts: str
    shape: Shape
    description: list[str]  # sentences about the model
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class _Draft:
    shape: Shape
    description: list[str]
    example: str  # the file whose commented keys follow


def new_spec(
    repository: str, spec: str | None, given: Mapping[str, object], *, replace: bool
) -> NewSpec:
    """Write a commented spec for a model. `given` has the spec's keys that the options set.

    Of the model's faults, only a size that cannot be read keeps the spec from being written.
    The others are among the findings, since a key of the spec may be what fixes them.
    """
    folder = _full_path(repository)
    path = locate(f"{_name_for(folder)}.toml" if spec is None else spec)
    name_of(path)  # refuses a name that no deployment may have
    values = _values(repository, folder, given)
    for key, value in values.items():
        _checked(key, value)
    draft = _for_openai(path, values) if "model" in values else _for_triton(path, values)
    description = [one_line(sentence) for sentence in draft.description]
    if replicas := values.get("replicas"):
        description.append(_gpus_for(replicas, draft.shape.world_size))
    is_for_unit = is_for_a_unit(path) and path.suffix == ".toml"
    if is_for_unit:
        os.umask(0o022)  # the user trtd must read it, and a spec holds no secret
    _write(path, _text(description, values, draft.example), replace=replace)
    findings = check(str(path), offline=True, deep=False, host=None).findings
    argument = path.stem if is_for_unit else str(path)
    return NewSpec(path, argument, values["hosts"], draft.shape, description, findings)


def _gpus_for(replicas: int, world_size: int) -> str:
    return (
        f"For {count(replicas, 'replica')} that makes {count(replicas * world_size, 'GPU')}. "
        f"With {world_size} more, a new copy loads before an old one leaves."
    )


def _values(repository: str, folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the new spec's keys, in their order."""
    server = given.get("server") or _server_for(folder)
    for key in (key for key in given if not takes(server, key)):
        message = f"It does not apply to the server {server}. Choose another with --server."
        raise _bad_value(key, message)
    values: dict[str, object] = {"hosts": socket.gethostname(), **given}
    if server == "triton":
        values.pop("server", None)
        values["model_repository"] = str(folder)
    else:
        is_on_hub = is_hub_name(repository) and not os.path.exists(folder)
        values = {"tensor_parallel": 1, "pipeline_parallel": 1, **values, "server": server}
        values["model"] = repository if is_on_hub else str(folder)
    return {key: values[key] for key in _COMMENTS if key in values}


def _server_for(folder: Path) -> str:
    """Choose by what the folder is, and then by what is installed here."""
    if matches(folder, f"*/{FILE_NAME}") or not huggingface.is_model(folder):
        return "triton"
    return "vllm" if shutil.which("vllm") and not shutil.which("trtllm-serve") else "trtllm-serve"


def _for_triton(path: Path, values: Mapping[str, Any]) -> _Draft:
    keys = ModelKeys(
        load_models=tuple(values.get("load_models", ())),
        world_size=values.get("world_size"),
        mpi_model=values.get("mpi_model"),
    )
    shape, model = _read(Path(values["model_repository"]), path.parent, keys)
    return _Draft(shape, list(_sentences(shape, model)), "mixtral.toml")


def _for_openai(path: Path, values: Mapping[str, Any]) -> _Draft:
    keys = OpenAiKeys(
        **{key: values[key] for key in values.keys() - {"server", "hosts", "replicas"}}
    )
    spec = Spec(name="", path=path, hosts={}, key_file=path, server=values["server"], openai=keys)
    shape = shape_of(spec)
    takes_gpus = f"With {shape}, {spec.server} takes {count(shape.world_size, 'GPU')}."
    return _Draft(shape, [*huggingface.sentences(spec), takes_gpus], f"{spec.server}.toml")


def _full_path(repository: str) -> Path:
    """Make the path absolute. Links stay, since an update may turn one to a new version."""
    path = _current_folder() / Path(_checked("model_repository", repository))
    return Path(os.path.realpath(path)) if ".." in path.parts else path


def _current_folder() -> Path:
    """Return the shell's name for the current folder, which alone has the links that led there."""
    named = Path(os.environ.get("PWD", ""))
    return named if named.is_absolute() and named.resolve() == Path.cwd() else Path.cwd()


def _name_for(repository: Path) -> str:
    """Name a deployment after its repository, so that a unit's name can hold it unescaped."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", repository.name).strip("-.") or "model"


def _text(description: list[str], values: Mapping[str, object], example: str) -> str:
    # JSON's strings and numbers are TOML's too.
    settings = [
        f"# {_COMMENTS[key]}\n{key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
    ]
    heading = "\n".join(f"# {sentence}" for sentence in description)
    return "\n\n".join([heading, *settings, _overrides(example)])


def _write(path: Path, text: str, *, replace: bool) -> None:
    try:
        with open(path, "w" if replace else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        remedy = "Give another SPEC, or replace it with --force."
        raise refusal(
            Cause.SPEC_EXISTS, "There is such a file already.", remedy, str(path)
        ) from None
    except OSError as error:
        remedy = "Give as SPEC a file in a folder of yours. For /etc/trtd, run `trtctl install`"
        message = f"The spec cannot be written: {error.strerror}."
        raise refusal(
            Cause.FOLDER_NOT_WRITABLE, message, f"{remedy} and this as root.", str(path)
        ) from None


def _checked(key: str, value: object) -> Any:  # noqa: ANN401 (the key decides)
    try:
        str(value).encode()
        return KEYS[key].read(key, value)
    except ValueError as error:
        why = (
            "The value is not UTF-8, as a spec must be."
            if isinstance(error, UnicodeError)
            else error
        )
        raise _bad_value(key, str(why)) from None


def _bad_value(key: str, message: str) -> BadValueError:
    where, remedy = _WORD_FOR_KEY[key], "Give another value."
    return BadValueError(
        Finding(cause=Cause.SPEC_INVALID, where=where, message=message, remedy=remedy)
    )


def _read(repository: Path, base: Path, keys: ModelKeys) -> tuple[Shape, Model | None]:
    shapes = []

    def note(shape: Shape) -> tuple[()]:
        shapes.append(shape)
        return ()

    try:
        model = read_model(repository, base, keys=keys, review_shape=note)
    except TrtdError as error:
        if shapes and keys.world_size in (None, shapes[0].world_size):
            return shapes[0], None
        findings = (_reworded(each, repository) for each in errors(error.findings))
        raise TrtdError(*findings) from None
    return model.shape, model


def _reworded(finding: Finding, repository: Path) -> Finding:
    """Make a finding speak of the command's options, since there is no spec with keys yet."""
    message, remedy = (
        _KEY.sub(lambda key: _WORD_FOR_KEY[key[1] or key[2]], text)
        for text in (finding.message, finding.remedy)
    )
    if "REPOSITORY" in remedy and (near := _repositories_near(repository)):
        remedy += f" Try {alternatives([shlex.quote(str(each)) for each in near])}."
    if finding.where == str(repository) and not os.path.lexists(repository):
        remedy += " For a name on the hub, give --server."
    return msgspec.structs.replace(finding, message=message, remedy=remedy)


def _repositories_near(folder: Path) -> list[Path]:
    for model in (folder, folder.parent):  # the latter of a version folder
        if os.path.isfile(model / FILE_NAME):
            return [model.parent]
    below = dict.fromkeys(config.parents[1] for config in matches(folder, f"*/*/{FILE_NAME}"))
    return list(below)[:_MOST_SUGGESTIONS]


def _sentences(shape: Shape, model: Model | None) -> Iterator[str]:
    release = f" of TensorRT-LLM {shape.version}" if shape.version else ""
    name = f" in {model.name!r}" if model else ""
    size = "" if shape.kind == "other" else f"{shape}, so "
    yield f"Found {_KINDS[shape.kind]}{release}{name}: {size}{count(shape.world_size, 'rank')}."
    yield f"The model takes {count(shape.world_size, 'GPU')}, in equal numbers on the fewest hosts."
    if model:
        if others := [folder.name for folder in model.folders if folder.name != model.name]:
            yield f"Rank 0 also loads {', '.join(others)}."
        yield f"The deployment is ready when {model.probe.model!r} answers."


def _overrides(name: str) -> str:
    """Return an example spec's commented keys, which follow its heading and its first keys."""
    example = packaged_files.by_name()[name].read_text(encoding="utf-8")
    return example.split("\n\n", 2)[2]
