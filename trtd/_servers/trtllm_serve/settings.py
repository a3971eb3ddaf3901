"""Reads the options in `server_args` and the options file, and refuses unsuitable ones.

The file beats the flags in some releases and yields to them in others, so whatever trtd relies on
must be the same in both.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from trtd._findings import Finding
from trtd._servers.huggingface.options import Options
from trtd._servers.openai import user_options
from trtd._servers.openai.user_options import CONTROLLED, MORE_RANKS, Objection, UserOption
from trtd._spec.schema import Spec
from trtd._words import printable

# The flags' other spellings, each with the name that the LLM API has for it.
_ALIASES = {
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "cp_size": "context_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "hf_revision": "revision",
    "config": "extra_llm_api_options",
}
_NO_PROBE = "but trtd's probe sends text to /v1/completions, over HTTP"
# Why each is refused, and the remedy.
_REFUSED = {
    **user_options.replaced_by_keys(
        {
            "revision": "model_revision",
            "extra_llm_api_options": "options_file",
            "host": "listen_address",
            "port": "http_port",
        }
    ),
    "orchestrator_type": ("but trtd starts the ranks itself, with mpirun", "Remove it."),
    "openengine_endpoint": ("but trtd starts the engine itself", "Remove it."),
    **dict.fromkeys(
        ("grpc", "skip_tokenizer_init", "enable_visual_gen", "visual_gen_args"),
        (_NO_PROBE, "Remove it."),
    ),
}
_OFF = ("None", "False", "null", "false")  # as the file's values are printed, and as --set has them
_AUTOMATIC = ("None", "null", "-1")
_MOST_DIGITS = 9


@dataclass(frozen=True, kw_only=True)
class Setting(UserOption):
    """One of trtllm-serve's options. Its name is the LLM API's, or else the flag's."""

    value: str
    is_flag: bool

    @property
    def number(self) -> int | None:
        is_number = self.value.isdecimal() and len(self.value) <= _MOST_DIGITS
        return int(self.value) if is_number else None


def read(spec: Spec, options: Options) -> list[Setting]:
    return [*_in_file(options), *_in_arguments(spec)]


def named(spec: Spec, options: Options, name: str) -> list[Setting]:
    return [each for each in read(spec, options) if each.name == name]


def beam_width(spec: Spec, options: Options) -> int:
    return max((each.number or 1 for each in named(spec, options, "max_beam_width")), default=1)


def review(spec: Spec, options: Options) -> Iterator[Finding]:
    for setting in read(spec, options):
        if objection := next(_objections(setting, spec), None):
            yield setting.finding(*objection)
        if setting.name == "num_serve_frontends" and setting.number != 1:
            why = "but at a stop only the first of those processes finishes its requests"
            yield setting.finding(why, "Remove it, unless one is too slow.", "warning")
    widths = named(spec, options, "max_beam_width")
    if len({each.number for each in widths}) > 1:
        why = "which is given twice, with different values. The probe must ask for the right one"
        yield widths[-1].finding(why, "Keep one: which of them counts depends on the release.")


def _objections(setting: Setting, spec: Spec) -> Iterator[Objection]:
    """Yield why the option is refused, with a remedy. One that agrees with the spec is allowed."""
    keys, name = spec.openai, setting.name
    if name in _REFUSED and setting.value not in _OFF:
        yield _REFUSED[name]
    if name == "model":  # it would beat the command's, which has its links resolved
        yield CONTROLLED, "Remove it: `model` in the spec names the model."
    if name == "served_model_name" and setting.value != keys.model_name:
        yield "which contradicts `model_name`", "Remove it, and set `model_name` in the spec."
    sizes = {
        "tensor_parallel_size": ("tensor_parallel", keys.tensor_parallel),
        "pipeline_parallel_size": ("pipeline_parallel", keys.pipeline_parallel),
        "moe_expert_parallel_size": ("expert_parallel", keys.expert_parallel),
    }
    if name in sizes:
        key, size = sizes[name]
        is_unset = key == "expert_parallel" and size == 1 and setting.value in _AUTOMATIC
        if setting.number != size and not is_unset:
            yield user_options.contradiction(key, size)
    if name == "context_parallel_size" and setting.number != 1:
        yield MORE_RANKS, "Remove it."
    if name == "gpus_per_node" and setting.is_flag:  # the file's is corrected in the copy
        yield CONTROLLED, "Remove it, and use `ranks_per_host` in the spec."
    if name == "server_role" and setting.value.lower() not in ("context", "generation"):
        yield _NO_PROBE, "Remove it."


def _in_file(options: Options) -> Iterator[Setting]:
    for key, value in options.values.items():
        subject = f"The options file has `{printable(key)}`"
        where = options.where(key)
        yield Setting(name=key, value=str(value), subject=subject, where=where, is_flag=False)


def _in_arguments(spec: Spec) -> Iterator[Setting]:
    """Yield the flags. None may be abbreviated, and `--set NAME=VALUE` sets any option."""
    arguments = spec.server_args
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = argument.partition("=")
        if not flag.startswith("--"):
            continue
        name = flag[2:].replace("-", "_")
        value = value if equals or following.startswith("--") else following
        if name == "set":
            name, _, value = value.partition("=")
            flag = f"--set {name}"
        subject = f"`server_args` has {printable(flag)}"
        where = spec.openai.where("server_args")
        name = _ALIASES.get(name, name)
        yield Setting(name=name, value=value.strip(), subject=subject, where=where, is_flag=True)
