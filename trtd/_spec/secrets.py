"""The env file, whose text must never reach output, logs or the mesh."""

import json
import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path

from trtd._causes import Cause
from trtd._findings import Finding, TrtdError
from trtd._spec.text import MAX_PROBLEMS, USE_UTF8, fits_locale, read_text

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
VARIABLE_USE = re.compile(r"\$[A-Za-z_{(]")

_SHORTEST_SECRET = 6  # hiding every "1" or "true" would only garble a log
_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|(?:^|_)(?:TOKEN|API_?KEY|(?:ACCESS|ACCOUNT|PRIVATE|STORAGE)_KEY)$",
    re.IGNORECASE,
)
# These say where a secret is, switch something, or mean a tokenizer's token.
_HARMLESS_NAME = re.compile(
    r"_(?:FILE|PATH|DIR)$|(?:^|_)(?:IMPLICIT|PER|FIRST|BOS|EOS|PAD|UNK|STOP)_TOKEN$", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_ASSIGNMENT = re.compile(rf"(?:export\s+)?({VARIABLE_NAME.pattern})\s*=(.*)")
_QUOTED = re.compile(r"""(?:'([^']*)'|"((?:[^"\\]|\\.)*)")(?:\s+#.*)?""")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def has_password(value: str) -> bool:
    """Whether the value holds a URL such as http://user:password@proxy."""
    return bool(_URL_PASSWORD.search(value))


def read_env_file(path: Path) -> dict[str, str]:
    text = read_text(
        path,
        kind="env file",
        cause=Cause.ENV_FILE_UNREADABLE,
        if_missing="Create it on every host, or correct `env_file` in the spec.",
        may_appear=True,  # secrets are often mounted or delivered late
    )
    variables = {}
    findings = []
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if not line or line.startswith(("#", ";")):
            continue
        try:
            name, value = _read_line(line)
            variables[name] = value
        except ValueError as error:
            message, remedy = error.args
            where = f"{path}:{number}"
            findings.append(
                Finding(cause=Cause.ENV_FILE_INVALID, where=where, message=message, remedy=remedy)
            )
            if len(findings) == MAX_PROBLEMS:
                break
    if findings:
        raise TrtdError(*findings)
    return variables


def redact(text: str, secrets: Mapping[str, str]) -> str:
    """Return the text with the env file's values hidden."""
    values = [
        value
        for name, value in secrets.items()
        if len(value) >= (1 if is_secret_name(name) else _SHORTEST_SECRET)
    ]
    # Programs print a URL in other spellings than the one they were given.
    values += [password for value in values for password in _URL_PASSWORD.findall(value)]
    values += [each for value in values for each in _escaped(value) if each != value]
    if not values:
        return text
    # Longest first, so that a secret which starts with another goes whole.
    pattern = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    return re.sub(pattern, "[redacted]", text)


def _escaped(value: str) -> set[str]:
    """Return the value as it would stand in JSON, in a Python string, and in a URL."""
    return {json.dumps(value)[1:-1], repr(value)[1:-1], urllib.parse.quote(value, safe="")}


def _read_line(line: str) -> tuple[str, str]:
    match = _ASSIGNMENT.fullmatch(line)
    if not match or "\0" in line:
        raise ValueError(
            "This line does not assign a variable.",
            "Write NAME=value on one line, with letters, digits and underscores in the name.",
        )
    if match[1] == "CUDA_VISIBLE_DEVICES":
        raise ValueError(
            "This line selects GPUs, which trtd does for each host.",
            "Remove it, and use `gpus` in the spec.",
        )
    if not fits_locale(match[2]):
        raise ValueError("This line has letters that this locale lacks.", USE_UTF8)
    return match[1], _read_value(match[2])


def _read_value(text: str) -> str:
    if text.lstrip().startswith(("\u201c", "\u201d", "\u2018", "\u2019")):
        raise ValueError("The value starts with a curly quote.", "Use straight quotes, or none.")
    if not text.lstrip().startswith(("'", '"')):
        value = re.split(r"\s#", text)[0].strip()
        if "\\" in value:
            raise ValueError(
                "The value has a backslash outside quotes, which may be text or an escape.",
                "Put the value on one line, in single quotes.",
            )
        return _without_variables(value)
    match = _QUOTED.fullmatch(text.lstrip())
    if not match:
        raise ValueError(
            "The value's quote is not closed on this line, or text follows it.",
            "Put the whole value on one line, in one pair of quotes.",
        )
    if match[2] is None:
        return match[1]
    return re.sub(r'\\([\\"$`])', r"\1", _without_variables(match[2]))


def _without_variables(value: str) -> str:
    # A shell would expand it and systemd would not, so either reading may be the wrong one.
    if VARIABLE_USE.search(re.sub(r"\\.", " ", value)):
        raise ValueError(
            "The value seems to use a variable, and variables are not expanded.",
            "Write the whole value or, if the $ is meant, put the value in single quotes.",
        )
    return value
