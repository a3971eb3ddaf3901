"""Lists a model's folder. If it holds no model, says what it holds instead."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from trtd._causes import Cause
from trtd._findings import ConditionError, Finding, TrtdError, refusal
from trtd._host.folders import matches
from trtd._servers.huggingface import names
from trtd._servers.reading import files

# What rsync, and then other programs, call a file while they write it.
_UNFINISHED = re.compile(r"\.([^_].*)\.[A-Za-z0-9]{6}|(.+)\.(?:part|partial|incomplete|aria2)")
_HF_DOWNLOAD = ".cache/huggingface/download/*.incomplete"


@dataclass(frozen=True)
class Folder:
    """A model's folder as it was when it was listed."""

    path: Path
    files: Mapping[str, Path]  # by name. A broken link is no file
    unfinished: Mapping[str, Path]  # temporary files, by the name that each will get, if known
    broken_links: tuple[Path, ...] = ()

    def lacks(self, cause: Cause, message: str, remedy: str) -> ConditionError:
        """Return the error for a missing file, with any sign of why it is missing."""
        if self.unfinished:
            cause, remedy = Cause.MODEL_BEING_COPIED, "Wait for it to end, or start it again."
            temporary = min(self.unfinished.values()).relative_to(self.path)
            message += f" A copy is under way or was interrupted: there is {str(temporary)!r}."
        elif self.broken_links:
            message += f" There is a link that leads nowhere: {self.broken_links[0].name!r}."
            remedy = (
                "A snapshot in the hub's cache has only links to its ../../blobs. Copy it with "
                "`cp -rL`, or mount the whole cache."
            )
        return ConditionError(
            Finding(cause=cause, where=str(self.path), message=message, remedy=remedy)
        )

    def overwritten(self) -> Iterator[Finding]:
        """Yield an error for each file that a copy is about to replace."""
        for name in sorted(self.unfinished.keys() & self.files.keys()):
            yield Finding(
                cause=Cause.MODEL_BEING_COPIED,
                where=str(self.unfinished[name]),
                message=f"This is an unfinished copy of {name!r}.",
                remedy="Reload once the copy has ended. If it was interrupted, delete this file.",
            )


def listing(path: Path) -> Folder:
    if os.path.isfile(path):
        message = "`model` names a file, but trtd serves only a whole Hugging Face folder."
        remedy = "Give the folder that holds config.json, the weights and the tokenizer."
        raise refusal(Cause.MODEL_UNSUPPORTED, message, remedy, str(path))
    with files.reading(path, Cause.MODEL_PATH_MISSING):
        entries = [*sorted(path.iterdir()), *matches(path, f"{names.TEMPLATE_FOLDER}/*")]
        found = {str(each.relative_to(path)): each for each in entries if each.is_file()}
    temporary = filter(None, map(_UNFINISHED.fullmatch, found))
    unfinished = {each[1] or each[2]: found[each[0]] for each in temporary}
    unfinished |= {each.name: each for each in matches(path, _HF_DOWNLOAD)}
    return Folder(path, found, unfinished, tuple(filter(files.is_dangling, entries)))


def without_config(folder: Folder) -> TrtdError:
    """Return why a folder has no config: it is something else, or it is not all there yet."""
    path, message = folder.path, "The folder has no config.json."
    if "adapter_config.json" in folder.files:
        what, remedy = "a LoRA adapter", "Give the base model, and the adapter in `server_args`."
    elif matches(path, "*/config.pbtxt"):
        what, remedy = "a Triton repository", "Remove `server`, and use `model_repository`."
    elif below := matches(path, "snapshots/*/config.json") or matches(path, "*/config.json"):
        what, remedy = "other folders with models", f"Give one of those, such as {below[0].parent}."
    elif any(name.endswith(".gguf") for name in folder.files):
        what, remedy = "GGUF files", "Use the model's safetensors release."
    else:
        remedy = "Correct the path, or mount or copy the model there on every host."
        return folder.lacks(Cause.MODEL_PATH_MISSING, message, remedy)
    return refusal(Cause.MODEL_UNSUPPORTED, f"{message} It holds {what}.", remedy, str(path))
