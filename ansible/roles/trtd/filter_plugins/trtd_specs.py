"""From the variable trtd_deployments to the text of specs, and to what the hosts must have."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

_HEADER = "# Written by Ansible, which will replace any edit.\n"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}(?<!\.toml)")
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_SERVICE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PROGRAMS = {
    "tritonserver": ["/opt/tritonserver/bin/tritonserver", "tritonserver"],
    "mpirun": ["mpirun"],
}


def toml(table: Mapping[str, Any]) -> str:
    """Raises ValueError. A key whose value is null is left out."""
    keys = {key: value for key, value in table.items() if value is not None}
    tables = {key: value for key, value in keys.items() if isinstance(value, Mapping)}
    lines = _pairs({key: value for key, value in keys.items() if key not in tables}, "")
    for key in sorted(tables, key=str):
        lines += ["", f"[{_key(key)}]", *_pairs(tables[key], f"{key}.")]
    return "".join(f"{line}\n" for line in lines)


def _pairs(table: Mapping[str, Any], place: str) -> list[str]:
    """Sorted, so that another order of the variables is no change."""
    keys = sorted((key for key in table if table[key] is not None), key=str)
    return [f"{_key(key)} = {_value(table[key], f'{place}{key}')}" for key in keys]


def _key(key: object) -> str:
    return str(key) if _BARE_KEY.fullmatch(str(key)) else _value(str(key), str(key))


def _value(value: object, place: str) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str):
        # JSON's escapes are TOML's too, but JSON lets DEL through.
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_pairs(value, f'{place}.'))} }}"
    if isinstance(value, Sequence):
        return f"[{', '.join(_value(each, place) for each in value)}]"
    raise ValueError(f"`{place}` holds {value!r}, which a spec cannot. Put it in quotes.")


def needs(deployments: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What the survey looks for. It is a first look: `trtctl check` has the last word."""
    named = (each for each in deployments if _is_name(each["name"]))
    return {each["name"]: _needs(_table(each.get("spec"))) for each in named}


def _table(value: object) -> Mapping[str, Any]:
    """The survey comes before the refusals, so it must bear with anything."""
    return value if isinstance(value, Mapping) else {}


def _needs(spec: Mapping[str, Any]) -> dict[str, Any]:
    def place(program: str) -> str:
        return os.path.join("/etc/trtd", program) if "/" in program else program

    scopes = [spec, *map(_table, _table(spec.get("host")).values())]
    return {
        "programs": {
            key: [place(str(spec[key]))] if spec.get(key) else usual
            for key, usual in _PROGRAMS.items()
        },
        "path": str(_table(spec.get("env")).get("PATH") or _SERVICE_PATH),
        "driver": all(scope.get("declared_gpus") is None for scope in scopes),
    }


def wanted(hosts: Mapping[str, Any], inventory: Sequence[str]) -> dict[str, Any]:
    """Each deployment's hosts and spec, from the wishes of the hosts that are in the play."""
    wishes = {host: each["wishes"] for host, each in hosts.items()}
    problems = [
        f"trtd_{key} differs between the hosts. Set one value, or run each group with --limit."
        for key in ("source", "install_dir", "python", "new_key")
        if len({each[key] for each in wishes.values()}) > 1
    ]
    if not next(iter(wishes.values()))["install_dir"].startswith("/"):
        problems.append("trtd_install_dir is a relative path. Give an absolute one.")
    described: dict[str, list[Any]] = {}
    for each in wishes.values():
        for deployment in each["deployments"]:
            described.setdefault(str(deployment["name"]), []).append(deployment)
    deployments = {}
    for name, (first, *others) in described.items():
        faults = list(_faults(first, others, wishes, inventory))
        problems += [f"{name}: {fault}" for fault in faults]
        if faults:
            continue
        spec = first.get("spec") or {}
        addresses = [wishes[h]["address"] if h in wishes else h for h in first["hosts"]]
        own = {"hosts": addresses, "key_file": spec.get("key_file") or f"{name}.key"}
        try:
            text = _HEADER + toml({**spec, **own})
        except ValueError as error:
            problems.append(f"{name}: {error}")
        else:
            deployments[name] = {
                "hosts": list(first["hosts"]),
                "addresses": dict(zip(first["hosts"], addresses, strict=True)),
                "text": text,
                "has_key": not spec.get("key_file"),
            }
    return {"problems": problems, "deployments": deployments}


def _faults(
    deployment: Mapping[str, Any],
    others: Sequence[Mapping[str, Any]],
    wishes: Mapping[str, Any],
    inventory: Sequence[str],
) -> Iterator[str]:
    name, hosts, spec = deployment["name"], deployment["hosts"], deployment.get("spec") or {}
    if not _is_name(name):
        yield "A name is text of at most 64 letters, digits, dashes, underscores and dots."
    is_list = isinstance(hosts, Sequence) and not isinstance(hosts, str)
    if not is_list or not all(isinstance(host, str) for host in hosts):
        yield "`hosts` must be a list of names, such as \"{{ groups['NAME'] }}\"."
        return
    if not isinstance(spec, Mapping):
        yield "`spec` must be a mapping."
        return
    if unknown := [host for host in hosts if host not in inventory]:
        yield f"The inventory has no {', '.join(unknown)}. Use its names, and trtd_address."
    if len(set(hosts)) < len(hosts):
        yield "`hosts` names a host twice."
    if "hosts" in spec or "hostfile" in spec:
        yield "The role writes the host list. Give `hosts` beside `spec`, and not in it."
    if hosts and not spec.get("model_repository"):
        yield "`spec` has no `model_repository`."
    unaware = [h for h in hosts if h in wishes and deployment not in wishes[h]["deployments"]]
    if unaware or any(other != deployment for other in others):
        yield "It is not described once, and alike on all its hosts. Set it in a group's variables."


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"trtd_needs": needs, "trtd_wanted": wanted}
