"""Reads vLLM's options in `server_args` and the options file, and refuses those that cannot stay.

vLLM takes underscores for dashes, any unique start of a flag for the flag, and each key of the file
as a flag. No message quotes a value, since it may be a secret.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from trtd._causes import Cause
from trtd._findings import Finding
from trtd._servers.huggingface.options import Options
from trtd._spec.schema import Spec
from trtd._words import printable

ADDRESS_VARIABLE = "VLLM_HOST_IP"
KEY_VARIABLE = "VLLM_API_KEY"

_SHORT = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-n": "nnodes",
    "-r": "node-rank",
    "-asc": "api-server-count",
    "-dp": "data-parallel-size",
    "-dpn": "data-parallel-rank",
    "-dpr": "data-parallel-start-rank",
    "-dph": "data-parallel-hybrid-lb",
    "-dpe": "data-parallel-external-lb",
    "-dpm": "data-parallel-multi-port-external-lb",
}
_CONTROLLED = "which trtd must control"
_SECRET = "but a secret must not be in a command line or a log"
_NO_PROBE = "but trtd's probe sends text to /v1/completions, over plain HTTP"
_MORE_RANKS = "but trtd plans GPUs only for `tensor_parallel` times `pipeline_parallel` ranks"
_ONE_COPY = "Remove it. For another copy of the model, start another deployment."
# Why each is refused, and the remedy.
_REFUSED = {
    **{
        name: (_CONTROLLED, f"Remove it, and use `{key}` in the spec.")
        for name, key in {
            "model": "model",
            "revision": "model_revision",
            "config": "options_file",
            "host": "listen_address",
            "port": "http_port",
            "uds": "http_port",
            "master-port": "port_base",
            "master-addr": "head",
            "nnodes": "ranks_per_host",
            "device-ids": "gpus",
            "shutdown-timeout": "stop_timeout",
        }.items()
    },
    **dict.fromkeys(("node-rank", "headless"), (_CONTROLLED, "Remove it.")),
    "api-key": (_SECRET, f"Remove it, and set {KEY_VARIABLE} in the spec's `env_file`."),
    "hf-token": (_SECRET, "Remove it, and set HF_TOKEN in the spec's `env_file`."),
    **dict.fromkeys(
        ("ssl-keyfile", "ssl-certfile"),
        (_NO_PROBE, "Remove it, and end TLS in a proxy in front of the server."),
    ),
    **dict.fromkeys(("grpc", "skip-tokenizer-init", "tokens-only"), (_NO_PROBE, "Remove it.")),
    **dict.fromkeys(
        (
            *("data-parallel-rank", "data-parallel-start-rank", "data-parallel-hybrid-lb"),
            *("data-parallel-external-lb", "data-parallel-multi-port-external-lb"),
        ),
        (_MORE_RANKS, _ONE_COPY),
    ),
}


@dataclass(frozen=True)
class Setting:
    """One option that the user has given."""

    name: str  # in full, or as far as it was written, with dashes only
    values: tuple[str, ...]
    said: str  # starts a message: who has it, and how it is spelt there
    where: str

    def means(self, name: str) -> bool:
        return bool(self.name) and name.startswith(self.name)


def read(spec: Spec, options: Options) -> list[Setting]:
    return [*_in_file(options), *_in_arguments(spec)]


def has(spec: Spec, options: Options, name: str) -> bool:
    return any(each.means(name) for each in read(spec, options))


def review(spec: Spec, options: Options) -> Iterator[Finding]:
    for setting in read(spec, options):
        if objection := next(_objections(setting, spec), None):
            why, remedy = objection
            message = f"{setting.said}, {why}."
            yield Finding(
                cause=Cause.SPEC_INVALID, where=setting.where, message=message, remedy=remedy
            )
    if ADDRESS_VARIABLE in spec.env and len(spec.hosts) > 1:
        yield Finding(
            cause=Cause.SPEC_INVALID,
            where=spec.openai.where("env"),
            message=f"[env] gives all hosts the same {ADDRESS_VARIABLE}, but each needs its own.",
            remedy="Remove it. To choose the network, use `interface` in the spec.",
        )


def _objections(setting: Setting, spec: Spec) -> Iterator[tuple[str, str]]:
    """Yield why the setting cannot stay, with a remedy. One that agrees with the spec may."""
    keys, values = spec.openai, set(setting.values)
    if values != {"False"}:  # in the file, that leaves a switch off
        yield from (objection for name, objection in _REFUSED.items() if setting.means(name))
    sizes = {"tensor_parallel": keys.tensor_parallel, "pipeline_parallel": keys.pipeline_parallel}
    for key, size in sizes.items():
        if setting.means(f"{key.replace('_', '-')}-size") and values != {str(size)}:
            yield f"which contradicts `{key}` = {size}", f"Remove it, and set `{key}` in the spec."
    is_on = values != {"False"}
    for name, wanted in (("enable-expert-parallel", is_on), ("no-enable-expert-parallel", False)):
        if (
            setting.means(name)
            and keys.tensor_parallel > 1
            and wanted != (keys.expert_parallel > 1)
        ):
            why = f"which contradicts `expert_parallel` = {keys.expert_parallel}"
            yield why, "Remove it, and set `expert_parallel` in the spec."
    if setting.means("served-model-name") and keys.model_name not in values:
        why = "which lacks the spec's `model_name`"
        yield why, "Set `model_name` in the spec to one of these names."
    allowed = {
        "data-parallel-size": ({"1"}, _MORE_RANKS, _ONE_COPY),
        "prefill-context-parallel-size": ({"1"}, _MORE_RANKS, "Remove it."),
        "distributed-executor-backend": ({"mp"}, _CONTROLLED, "Remove it: trtd needs no Ray."),
        "runner": ({"auto", "generate"}, _NO_PROBE, "Serve a model that generates text."),
    }
    for name, (harmless, why, remedy) in allowed.items():
        if setting.means(name) and not values <= harmless:
            yield why, remedy


def _in_file(options: Options) -> Iterator[Setting]:
    for key, value in options.values.items():
        values = tuple(map(str, value if isinstance(value, list) else [value]))
        said = f"The options file has `{printable(key.partition('=')[0])}`"
        yield Setting(key.partition("=")[0].replace("_", "-"), values, said, options.where(key))


def _in_arguments(spec: Spec) -> Iterator[Setting]:
    flags: list[tuple[str, list[str]]] = []
    for argument in spec.server_args:
        if joined := re.fullmatch(r"(-[nr])(\d+)", argument):
            flags.append((joined[1], [joined[2]]))
        elif re.match(r"--?[A-Za-z]", argument):
            flag, equals, value = argument.partition("=")
            flags.append((flag, [value] if equals else []))
        elif flags:
            flags[-1][1].append(argument)
    for flag, values in flags:
        name = flag[2:].replace("_", "-") if flag.startswith("--") else _SHORT.get(flag, "")
        said = f"`server_args` has {printable(flag)}"
        yield Setting(name, tuple(values), said, spec.openai.where("server_args"))
