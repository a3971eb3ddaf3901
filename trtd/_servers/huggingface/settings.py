"""Looks up the server's own settings, for the checks that depend on one."""

from dataclasses import dataclass

from trtd._servers.huggingface.options import Options
from trtd._spec.schema import Spec


@dataclass(frozen=True)
class ServerSettings:
    """A spec's `server_args` and options file together. `review_settings` has judged them."""

    spec: Spec
    options: Options

    @property
    def is_vllm(self) -> bool:
        return self.spec.server == "vllm"

    def flag(self, name: str) -> str | None:
        """Return the last value of a flag, spelt with dashes or underscores. A switch has ""."""
        arguments, found = self.spec.server_args, None
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
            flag, equals, value = argument.partition("=")
            if flag.startswith("--") and flag[2:].partition(".")[0].replace("-", "_") == name:
                found = value if equals else "" if following.startswith("-") else following
        return found

    def get(self, name: str, *inner: str) -> object:
        """Return a setting, or None. `inner` leads into a table of the options file."""
        if not inner and (given := self.flag(name)) is not None:
            return given or True
        value = {key.replace("-", "_"): v for key, v in self.options.values.items()}.get(name)
        for key in inner:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def has_any(self, *names: str) -> bool:
        """Whether any of these is set to something that has an effect."""
        return any(self.get(name) not in (None, False, "auto", "0") for name in names)

    @property
    def loads_usual_weights(self) -> bool:
        """Whether the folder's weights are loaded, and not random ones or those of a plugin."""
        usual = ("none", "auto", "hf", "safetensors", "mistral")
        return str(self.get("load_format")).lower() in usual

    @property
    def prefers_consolidated(self) -> bool:
        """Whether weights in Mistral's own format go before others, as vLLM has it."""
        return self.is_vllm and self.get("load_format") in (None, "auto", "mistral")
