"""Reads vLLM's options in `server_args` and the options file, and refuses unsuitable ones.

vLLM takes underscores for dashes, any unique start of a flag for the flag, and each key of the file
as a flag.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from trtd._causes import Cause
from trtd._findings import Finding
from trtd._servers.huggingface.options import Options
from trtd._servers.openai import user_options
from trtd._servers.openai.user_options import CONTROLLED, MORE_RANKS, Objection, UserOption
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
_SECRET = "but a secret must not be in a command line or a log"
_NO_PROBE = "but trtd's probe sends text to /v1/completions, over plain HTTP"
_ONE_COPY = "Remove it. For another copy of the model, set `replicas` in the spec."
# Why each is refused, and the remedy.
_REFUSED = {
    **user_options.replaced_by_keys(
        {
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
        }
    ),
    **dict.fromkeys(("node-rank", "headless"), (CONTROLLED, "Remove it.")),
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
        (MORE_RANKS, _ONE_COPY),
    ),
}


@dataclass(frozen=True, kw_only=True)
class Setting(UserOption):
    """One of vLLM's options. Its name has dashes only, and may be abbreviated."""

    values: tuple[str, ...]

    def means(self, name: str) -> bool:
        return bool(self.name) and name.startswith(self.name)


def read(spec: Spec, options: Options) -> list[Setting]:
    return [*_in_file(options), *_in_arguments(spec)]


def has(spec: Spec, options: Options, name: str) -> bool:
    return any(each.means(name) for each in read(spec, options))


def review(spec: Spec, options: Options) -> Iterator[Finding]:
    for setting in read(spec, options):
        if objection := next(_objections(setting, spec), None):
            yield setting.finding(*objection)
    if ADDRESS_VARIABLE in spec.env and len(spec.hosts) > 1:
        yield Finding(
            cause=Cause.SPEC_INVALID,
            where=spec.openai.where("env"),
            message=f"[env] gives all hosts the same {ADDRESS_VARIABLE}, but each needs its own.",
            remedy="Remove it. To choose the network, use `interface` in the spec.",
        )


def _objections(setting: Setting, spec: Spec) -> Iterator[Objection]:
    """Yield why the option is refused, with a remedy. One that agrees with the spec is allowed."""
    keys, values = spec.openai, set(setting.values)
    is_on = values != {"False"}  # in the file, that value leaves a switch off
    if is_on:
        yield from (objection for name, objection in _REFUSED.items() if setting.means(name))
    sizes = {"tensor_parallel": keys.tensor_parallel, "pipeline_parallel": keys.pipeline_parallel}
    for key, size in sizes.items():
        if setting.means(f"{key.replace('_', '-')}-size") and values != {str(size)}:
            yield user_options.contradiction(key, size)
    for name, wanted in (("enable-expert-parallel", is_on), ("no-enable-expert-parallel", False)):
        if (
            setting.means(name)
            and keys.tensor_parallel > 1
            and wanted != (keys.expert_parallel > 1)
        ):
            yield user_options.contradiction("expert_parallel", keys.expert_parallel)
    if setting.means("served-model-name") and keys.model_name not in values:
        why = "which lacks the spec's `model_name`"
        yield why, "Set `model_name` in the spec to one of these names."
    allowed = {
        "data-parallel-size": ({"1"}, MORE_RANKS, _ONE_COPY),
        "prefill-context-parallel-size": ({"1"}, MORE_RANKS, "Remove it."),
        "distributed-executor-backend": ({"mp"}, CONTROLLED, "Remove it: trtd needs no Ray."),
        "runner": ({"auto", "generate"}, _NO_PROBE, "Serve a model that generates text."),
    }
    for name, (harmless, why, remedy) in allowed.items():
        if setting.means(name) and not values <= harmless:
            yield why, remedy


def _in_file(options: Options) -> Iterator[Setting]:
    for key, value in options.values.items():
        values = tuple(map(str, value if isinstance(value, list) else [value]))
        subject = f"The options file has `{printable(key.partition('=')[0])}`"
        name = key.partition("=")[0].replace("_", "-")
        yield Setting(name=name, values=values, subject=subject, where=options.where(key))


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
        subject = f"`server_args` has {printable(flag)}"
        where = spec.openai.where("server_args")
        yield Setting(name=name, values=tuple(values), subject=subject, where=where)
