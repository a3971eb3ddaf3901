"""Hides secrets in text that leaves its host. Beyond `env_file`, it goes by names and shapes."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from trtd._spec import secrets
from trtd._spec.document import SpecDocument
from trtd._spec.schema import Spec

HIDDEN = "[redacted]"
# The last word of a secret's name, as in HF_TOKEN, --api-key and apiKey.
_WORD = r"(?:keys?|token|secrets?|pass(?:word|wd|phrase)?|auth(?:orization)?|credentials?)"
_SECRET_NAME = re.compile(rf"secret|password|{_WORD}(?:[_-]?(?:id|\d+))?$", re.IGNORECASE)
_PLACE_NAME = re.compile(r"[_-](?:file|path|dir)$", re.IGNORECASE)
_VALUE = r"""[^\s"',;&)\]}]{6,}"""
# What a secret looks like in text. In each pattern, the group is the secret.
_SHAPES = [
    re.compile(shape)
    for shape in (
        rf"""(?i)(?:(?:api|access|private|secret|account)[_-]?keys?|token|secret|passw(?:or)?d)"""
        rf"""\\?["']?\s?[=:]\s?\[?\\?["']?({_VALUE})""",
        rf"""(?i)--(?=[a-z])[\w-]{{0,40}}(?:-key|token|secret|password)"""
        rf"""["']?,? ["']?(?!-)({_VALUE})""",
        r"(?i)(?:bearer|authorization: basic) ([\w.~+/=-]{8,})",
        r"://[^/\s:@]*:([^/\s]+)@",
        r"restricted-(?:protocol|api)[= ][\w,-]+:[^=\s]+=(\S+)",  # Triton's header for access
        r"(?<![\w-])((?:hf_|sk-|nvapi-|gh[opsu]_|glpat-|xox[bp]-|AKIA|eyJ)[\w.-]{16,})",
        r"trtd-key-v\d+\s+(\w+)",
    )
]
_ACCESS_HEADER = re.compile(r"[a-z,-]+:[^=\s]+=(.+)")


def scrub(text: str, known: Mapping[str, str]) -> str:
    """Return the text without the `known` values, and without what looks like a secret."""
    text = secrets.redact(text, known)
    for shape in _SHAPES:
        text = shape.sub(_hide_group, text)
    return text


def scrub_all(value: object, known: Mapping[str, str]) -> object:
    """Scrub each string of a value that is made of JSON's types."""
    if isinstance(value, dict):
        return {key: scrub_all(each, known) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [scrub_all(each, known) for each in value]
    return scrub(value, known) if isinstance(value, str) else value


def of_spec(spec: Spec) -> dict[str, str]:
    """Return the secrets that a spec holds itself, in `env` and `server_args`."""
    return _named(_values(spec.env, spec.server_args))


def of_launch(spec: Spec, of_env_file: Mapping[str, str]) -> dict[str, str]:
    """Return all that a launch's output must hide. Merging two keeps both values of a variable."""
    return of_spec(spec) | {f"{value}_{name}": value for name, value in of_env_file.items()}


def spec_file(path: Path) -> tuple[str, dict[str, str]]:
    """Return a spec's text with its secrets hidden, and the secrets. It blocks; raises TrtdError.

    The text is written anew, since a comment may hold a secret too.
    """
    root = SpecDocument(path).root
    env, arguments = root.get("env"), root.get("server_args")
    arguments = arguments.split() if isinstance(arguments, str) else arguments
    found = _values(
        env if isinstance(env, dict) else {},
        list(map(str, arguments)) if isinstance(arguments, list) else [],
    )
    known = _named(found)
    return "".join(_statements(root, (), found, known)), known


def _statements(
    table: Mapping[str, object], place: tuple[str, ...], found: list[str], known: Mapping[str, str]
) -> Iterator[str]:
    def shown(value: object) -> object:
        if isinstance(value, list):
            return list(map(shown, value))
        if isinstance(value, str) and (value in found or value.partition("=")[2] in found):
            return HIDDEN if value in found else f"{value.partition('=')[0]}={HIDDEN}"
        return scrub_all(value, known)

    for name, value in table.items():
        path = (*place, name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name))
        if isinstance(value, dict):
            yield from _statements(value, path, found, known)
        else:
            hidden = HIDDEN if _is_secret(name) else shown(value)
            yield f"{'.'.join(path)} = {json.dumps(hidden, default=str, ensure_ascii=False)}\n"


def _values(env: Mapping[str, object], arguments: Sequence[str]) -> list[str]:
    found = [str(value) for name, value in env.items() if _is_secret(name)]
    flag = ""
    for argument in arguments:
        value = argument
        if argument.startswith("--"):
            flag, _, value = argument.partition("=")
        if _is_secret(flag):  # it may take several values
            found.append(value)
        elif flag.startswith(("--grpc-re", "--http-re")):
            found += _ACCESS_HEADER.findall(value)
        if value and value != argument:
            flag = ""
    for text in (*map(str, env.values()), *arguments):
        found += (value for shape in _SHAPES for value in shape.findall(text))
    return list(filter(None, found))


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _PLACE_NAME.search(name)


def _named(values: list[str]) -> dict[str, str]:
    """Return the values as `secrets.redact` takes them, under names that never collide."""
    return {f"{value}_": value for value in values}


def _hide_group(found: re.Match[str]) -> str:
    if found[1].strip("[]") == HIDDEN.strip("[]"):
        return found[0]
    return (
        found[0][: found.start(1) - found.start()]
        + HIDDEN
        + found[0][found.end(1) - found.start() :]
    )
