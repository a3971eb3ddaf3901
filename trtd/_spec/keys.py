"""The spec's keys, and the checks of each value by itself."""

import ipaddress
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from trtd._spec import hostlist
from trtd._spec.schema import (
    MAX_REPLICAS,
    MAX_WORLD_SIZE,
    PORT_SPAN,
    SERVER_NAMES,
    Ports,
    ProbeValue,
)
from trtd._spec.text import fits_locale
from trtd._words import alternatives, quoted

_MAX_SECONDS = 365 * 24 * 3600
_MAX_GPUS = 1024
_MAX_PATH = 4096
_MAX_RANKS_PER_HOST = len(Ports.from_base().mpi_data)  # each needs a port
_MAX_PORT_BASE = 65536 - PORT_SPAN

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class SpecKey:
    """One key of a spec: the values that it takes, and how they are checked."""

    shape: Any  # a type, for msgspec
    takes: str  # the same in words
    example: str
    refine: Callable[[Any], Any] = lambda value: value  # a ValueError says what is wrong

    def read(self, name: str, value: object) -> Any:  # noqa: ANN401 (the shape decides)
        try:
            shaped = msgspec.convert(value, self.shape)
        except (msgspec.ValidationError, OverflowError):
            raise ValueError(f"`{name}` must be {self.takes}.") from None
        return self.refine(shaped)


def _path(text: str) -> Path:
    """Check a path, and expand `~`. A relative path stays relative."""
    if not text.strip():
        raise ValueError("The path is empty.")
    if len(text) > _MAX_PATH:
        raise ValueError(f"The path is longer than {_MAX_PATH} characters.")
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("The path holds a control character, perhaps from a backslash.")
    if url := re.match(r"([A-Za-z][A-Za-z0-9+]*)://", text):
        raise ValueError(
            f"This is a URL ({url[1]}://), but trtd reads only files that each host has on a "
            "disk or a mounted file system."
        )
    if text.startswith("$") or "${" in text:
        raise ValueError("The path holds a variable, and variables are not expanded in a spec.")
    if not fits_locale(text):
        raise ValueError("The path has letters that this locale lacks; use a UTF-8 one.")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"The home folder in {quoted(text)} is not known here.") from None


def _program(text: str) -> Path | str:
    if "/" in text:
        return _path(text)
    if not re.fullmatch(r"\w[\w.+-]*", text):
        raise ValueError(f"{quoted(text)} is neither a path nor a program's name alone.")
    return text


def _server(text: str) -> str:
    if text not in SERVER_NAMES:
        known = alternatives(list(map(quoted, SERVER_NAMES)))
        raise ValueError(f"{quoted(text)} is not a server that trtd runs, which is {known}.")
    return text


def _model(text: str) -> Path | str:
    """Return a path, or else text that may be a relative path or a name on the hub."""
    path = _path(text)
    return path if text.startswith(("/", ".", "~")) else text


def _model_revision(text: str) -> str:
    if not re.fullmatch(r"\w[\w./-]{0,199}", text, re.ASCII) or ".." in text:
        raise ValueError(f"{quoted(text)} is not the name of a branch, a tag or a commit.")
    return text


def _served_name(text: str) -> str:
    if not re.fullmatch(r"[^\s-]\S{0,255}", text) or not (text.isprintable() and fits_locale(text)):
        raise ValueError(
            f"{quoted(text)} is not a name of at most 256 characters, with no blank in it and no "
            "dash at its start."
        )
    return text


def _hosts(value: str | list[str]) -> list[str]:
    hosts: list[str] = []
    for item in [value] if isinstance(value, str) else value:
        hosts += hostlist.expand(item)
        if len(hosts) > hostlist.MAX_HOSTS:
            raise ValueError(hostlist.TOO_MANY)
    hostlist.check_members(hosts)
    return hosts


def _distinct(items: Sequence[_Item]) -> tuple[_Item, ...]:
    seen = set()
    for item in items:
        if item in seen:
            raise ValueError(f"The list has {quoted(str(item))} twice.")
        seen.add(item)
    return tuple(items)


def _gpu(item: int | str) -> int | str:
    text = str(item).strip()
    if re.fullmatch("[0-9]{1,4}", text):
        return int(text)
    if uuid := re.fullmatch(r"(GPU|MIG)-([0-9a-f][0-9a-f-]*)", text, re.IGNORECASE):
        return f"{uuid[1].upper()}-{uuid[2].lower()}"
    raise ValueError(f"{quoted(text)} is neither a GPU's index nor a UUID of `nvidia-smi -L`.")


def _gpus(value: int | list[int | str]) -> tuple[int | str, ...]:
    if isinstance(value, int):
        raise ValueError(
            f"`gpus = {value}` could be a count or an index: it takes a list of indices, "
            "and `ranks_per_host` takes a count."
        )
    return _distinct([_gpu(item) for item in value])


def _names(names: Sequence[str], pattern: str, kind: str) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(pattern, name, re.ASCII):
            raise ValueError(f"{quoted(name)} is not {kind}.")
    return _distinct(names)


def _declared_gpus(value: int | list[str]) -> tuple[str, ...]:
    if isinstance(value, int):
        return tuple(map(str, range(value)))
    return _names(value, r"\w[\w.-]{0,63}", "a name of letters, digits, dots and dashes")


def _rdma_devices(value: list[str]) -> tuple[str, ...]:
    return _names(value, r"\w[\w.-]{0,63}(:[0-9]{1,3})?", "one RDMA device, with or without a port")


def _causes(value: list[str]) -> frozenset[str]:
    kind = "a cause id as `trtctl check` shows it, in small letters with dashes"
    return frozenset(_names(value, r"[a-z0-9]+(-[a-z0-9]+)*", kind))


def _model_name(text: str) -> str:
    if not text or "/" in text or not text.isprintable():
        raise ValueError(f"{quoted(text)} is not the name of a folder in the model repository.")
    return text


def _probe(table: dict[str, ProbeValue | list[ProbeValue]]) -> dict[str, tuple[ProbeValue, ...]]:
    return {name: tuple(v) if isinstance(v, list) else (v,) for name, v in table.items()}


def _interface(text: str) -> str:
    if re.fullmatch("[0-9.]+", text):
        raise ValueError(f"{quoted(text)} is not a network, which ends in a length such as /24.")
    if re.fullmatch(r"\w[\w.-]{0,14}(:\w+)?", text, re.ASCII):
        return text
    try:
        return str(ipaddress.IPv4Network(text, strict=False))
    except ValueError:
        raise ValueError(
            f"{quoted(text)} is neither one interface's name nor an IPv4 network."
        ) from None


def _address(text: str) -> str:
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise ValueError(f"{quoted(text)} is not an IPv4 address.") from None


def _sbatch_options(options: tuple[str, ...]) -> tuple[str, ...]:
    for option in options:
        if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", option) or not option.isprintable():
            raise ValueError(f"{quoted(option)} is not of the form --NAME or --NAME=VALUE.")
    return options


def _path_key(example: str) -> SpecKey:
    return SpecKey(str, "a path in quotes", f'"{example}"', _path)


def _program_key(example: str) -> SpecKey:
    return SpecKey(str, "a path or a program's name, in quotes", f'"{example}"', _program)


def _number_key(least: int, most: int, example: int) -> SpecKey:
    shape = Annotated[int, Meta(ge=least, le=most)]
    return SpecKey(shape, f"a whole number from {least} to {most}, with no quotes", str(example))


def _seconds_key(least: int | None, example: int) -> SpecKey:
    bound = Meta(gt=0) if least is None else Meta(ge=least)
    words = "above 0" if least is None else f"at least {least}"
    return SpecKey(
        Annotated[float, bound, Meta(le=_MAX_SECONDS)],
        f"a number of seconds, {words} and at most a year, with no quotes or unit",
        str(example),
    )


# At the top for all hosts, or in a table for some. These are the fields of HostSettings.
HOST_KEYS = {
    "gpus": SpecKey(int | list[int | str], "a list of GPU indices or UUIDs", "[0, 1]", _gpus),
    "declared_gpus": SpecKey(
        Annotated[int, Meta(ge=0, le=_MAX_GPUS)] | Annotated[list[str], Meta(max_length=_MAX_GPUS)],
        f"a count or a list of names in quotes, of at most {_MAX_GPUS} GPUs",
        "2",
        _declared_gpus,
    ),
    "interface": SpecKey(
        str, "an interface's name or an IPv4 network, in quotes", '"ib0"', _interface
    ),
    "rdma_devices": SpecKey(
        list[str], "a list of devices", '["mlx5_0", "mlx5_1:1"]', _rdma_devices
    ),
    "listen_address": SpecKey(str, "an IPv4 address in quotes", '"0.0.0.0"', _address),
}

KEYS = {
    "server": SpecKey(str, "a server's name in quotes", '"vllm"', _server),
    "model_repository": _path_key("/models/mixtral"),
    "model": SpecKey(str, "a path or a name on the hub, in quotes", '"/models/llama-70b"', _model),
    "model_revision": SpecKey(
        str, "a branch, a tag or a commit, in quotes", '"main"', _model_revision
    ),
    "model_name": SpecKey(str, "a name in quotes", '"llama"', _served_name),
    "tensor_parallel": _number_key(1, MAX_WORLD_SIZE, 8),
    "pipeline_parallel": _number_key(1, MAX_WORLD_SIZE, 2),
    "expert_parallel": _number_key(1, MAX_WORLD_SIZE, 8),
    "options_file": _path_key("llama.yaml"),
    "hosts": SpecKey(
        str | list[str], "host names in quotes, or a list of them", '"gpu[01-04]"', _hosts
    ),
    "hostfile": _path_key("/etc/trtd/hostfile"),
    "head": SpecKey(str, "one host's name in quotes", '"gpu01"', str.strip),
    "replicas": _number_key(1, MAX_REPLICAS, 2),
    "tritonserver": _program_key("/opt/tritonserver/bin/tritonserver"),
    "trtllm_serve": _program_key("/usr/local/bin/trtllm-serve"),
    "vllm": _program_key("/opt/vllm/bin/vllm"),
    "mpirun": _program_key("/usr/bin/mpirun"),
    "llmapi_launcher": _program_key("/usr/local/bin/trtllm-llmapi-launch"),
    "load_models": SpecKey(
        Annotated[list[str], Meta(min_length=1)],
        "a list of one or more models' names in quotes",
        '["ensemble"]',
        lambda names: _distinct([_model_name(name) for name in names]),
    ),
    "world_size": _number_key(1, MAX_WORLD_SIZE, 2),
    "mpi_model": SpecKey(str, "a model's name in quotes", '"llama"', _model_name),
    "probe_model": SpecKey(str, "a model's name in quotes", '"ensemble"', _model_name),
    "probe": SpecKey(
        dict[str, ProbeValue | Annotated[list[ProbeValue], Meta(min_length=1)]],
        "a table of inputs, each with a value or a flat list of values",
        '{ prompt = "Hi", max_new_tokens = 1 }',
        _probe,
    ),
    "server_args": SpecKey(tuple[str, ...], "a list of arguments in quotes", '["--log-verbose=1"]'),
    "env": SpecKey(dict[str, Any], "a table of variables", '{ NCCL_DEBUG = "WARN" }'),
    "env_file": _path_key("mixtral.env"),
    "key_file": _path_key("cluster.key"),
    "state_dir": _path_key("/var/lib/trtd"),
    "ranks_per_host": _number_key(1, _MAX_RANKS_PER_HOST, 4),
    "port_base": _number_key(1024, _MAX_PORT_BASE, 8100),
    "http_port": _number_key(1, 65535, 9000),
    "grpc_port": _number_key(1, 65535, 9001),
    "metrics_port": _number_key(1, 65535, 9002),
    "mesh_port": _number_key(1, 65535, 9003),
    "health_port": _number_key(1, 65535, 9004),
    "gather_timeout": _seconds_key(0, 5),
    "load_timeout": _seconds_key(None, 1800),
    "host_timeout": _seconds_key(3, 10),
    "drain_delay": _seconds_key(0, 2),
    "min_ready_time": _seconds_key(0, 15),
    "stop_timeout": _seconds_key(None, 30),
    "stall_timeout": _seconds_key(2, 10),
    "hang_timeout": _seconds_key(2, 30),
    "wait_timeout": _seconds_key(3, 300),
    "restart_budget": _number_key(1, 1_000_000, 10),
    "max_backoff": _seconds_key(0, 300),
    "renew": SpecKey(bool, "true or false, with no quotes", "false"),
    "renew_queue_time": _seconds_key(0, 900),
    "renew_args": SpecKey(
        tuple[str, ...], "a list of sbatch's options in quotes", '["--qos=long"]', _sbatch_options
    ),
    "read_ahead_rate": _number_key(0, 100_000, 200),
    "waive": SpecKey(list[str], "a list of cause ids in quotes", '["shm-too-small"]', _causes),
    "host": SpecKey(dict[str, Any], "tables such as [host.gpu01]; the list is `hosts`", "{}"),
    **HOST_KEYS,
}
