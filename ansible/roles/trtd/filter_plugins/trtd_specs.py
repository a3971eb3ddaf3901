"""Turns the variable trtd_deployments into specs, and into what the hosts must have."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

try:
    import tomli_w
except ImportError:  # Ansible would say only that it has no such filter
    tomli_w = None

_HEADER = "# Written by Ansible, which will replace any edit.\n"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}(?<!\.toml)")
# Where trtd looks. The survey cannot ask it, since it runs before anything is installed.
_SERVICE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PROGRAMS = {
    "tritonserver": ["/opt/tritonserver/bin/tritonserver", "tritonserver"],
    "trtllm_serve": ["trtllm-serve"],
    "vllm": ["vllm"],
    "mpirun": ["mpirun"],
}
# Each server's key for its model, and those of its programs.
_SERVERS = {
    "triton": ("model_repository", ("tritonserver", "mpirun")),
    "trtllm-serve": ("model", ("trtllm_serve", "mpirun")),
    "vllm": ("model", ("vllm",)),
}


def _plain(value: object, place: str = "") -> object:
    """Return the value for the TOML writer, without nulls. Raises ValueError.

    Keys are sorted, so that another order of the variables gives the same text. A date is refused,
    since YAML makes one of unquoted text, and no key of a spec takes one.
    """
    if isinstance(value, Mapping):
        table = {str(key): each for key, each in value.items() if each is not None}
        return {key: _plain(table[key], f"{place}.{key}") for key in sorted(table)}
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Sequence):
        return [_plain(each, place) for each in value]
    raise ValueError(f"`{place[1:]}` holds {value!r}, which a spec cannot. Put it in quotes.")


def prerequisites(deployments: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return what the survey looks for. `trtctl check` looks more closely, after the install."""
    named = (each for each in deployments if _is_name(each["name"]))
    return {each["name"]: _prerequisites(_table(each.get("spec"))) for each in named}


def _table(value: object) -> Mapping[str, Any]:
    """Return the value if it is a mapping. The survey runs before wrong variables are refused."""
    return value if isinstance(value, Mapping) else {}


def _server(spec: Mapping[str, Any]) -> str:
    return "triton" if spec.get("server") is None else str(spec["server"])


def _prerequisites(spec: Mapping[str, Any]) -> dict[str, Any]:
    def place(program: str) -> str:
        return os.path.join("/etc/trtd", program) if "/" in program else program

    scopes = [spec, *map(_table, _table(spec.get("host")).values())]
    _, programs = _SERVERS.get(_server(spec), ("", ()))
    return {
        "programs": {
            key: [place(str(spec[key]))] if spec.get(key) else _PROGRAMS[key] for key in programs
        },
        "path": str(_table(spec.get("env")).get("PATH") or _SERVICE_PATH),
        "driver": all(scope.get("declared_gpus") is None for scope in scopes),
    }


def desired(hosts: Mapping[str, Any], inventory: Sequence[str]) -> dict[str, Any]:
    """Return each deployment's hosts and spec, from the variables of the hosts in the play."""
    if tomli_w is None:
        problem = f"Ansible's Python, {sys.executable}, lacks tomli-w. Install that package there."
        return {"problems": [problem], "deployments": {}}
    variables = {host: each["variables"] for host, each in hosts.items()}
    problems = [
        f"trtd_{key} differs between the hosts. Set one value, or run each group with --limit."
        for key in ("source", "install_dir", "python", "new_key")
        if len({each[key] for each in variables.values()}) > 1
    ]
    if not next(iter(variables.values()))["install_dir"].startswith("/"):
        problems.append("trtd_install_dir is a relative path. Give an absolute one.")
    described: dict[str, list[Any]] = {}
    for each in variables.values():
        for deployment in each["deployments"]:
            described.setdefault(str(deployment["name"]), []).append(deployment)
    deployments = {}
    for name, (first, *others) in described.items():
        mistakes = list(_mistakes(first, others, variables, inventory))
        problems += [f"{name}: {mistake}" for mistake in mistakes]
        if mistakes:
            continue
        spec = first.get("spec") or {}
        addresses = [variables[h]["address"] if h in variables else h for h in first["hosts"]]
        own = {"hosts": addresses, "key_file": spec.get("key_file") or f"{name}.key"}
        try:
            text = _HEADER + tomli_w.dumps(_plain({**spec, **own}))
        except ValueError as error:
            problems.append(f"{name}: {error}")
        else:
            deployments[name] = {
                "hosts": list(first["hosts"]),
                "addresses": dict(zip(first["hosts"], addresses, strict=True)),
                "text": text,
                "has_key": not spec.get("key_file"),
                "proxy": _proxy(first["proxy"]) if first.get("proxy") else None,
            }
    return {"problems": problems, "deployments": deployments}


def _proxy(proxy: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the hosts that run HAProxy, and the arguments of `trtctl proxy-config`."""
    addresses = [f"--{key}={proxy[key]}" for key in ("http", "grpc") if proxy.get(key)]
    return {"hosts": list(proxy["hosts"]), "args": [*addresses, *map(str, proxy.get("args") or [])]}


def _mistakes(
    deployment: Mapping[str, Any],
    others: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
    inventory: Sequence[str],
) -> Iterator[str]:
    name, hosts, spec = deployment["name"], deployment["hosts"], deployment.get("spec") or {}
    if not _is_name(name):
        yield "A name is text of at most 64 letters, digits, dashes, underscores and dots."
    if not _is_list_of_text(hosts):
        yield "`hosts` must be a list of names, such as \"{{ groups['NAME'] }}\"."
        return
    if not isinstance(spec, Mapping):
        yield "`spec` must be a mapping."
        return
    proxy = deployment.get("proxy") or {"hosts": []}
    if not _is_list_of_text(_table(proxy).get("hosts")):
        yield "`proxy` must be a mapping, whose `hosts` is a list of names."
        return
    if proxy.get("args") and not _is_list_of_text(proxy["args"]):
        yield "The `args` of `proxy` must be a list of words."
    if unknown := [host for host in (*hosts, *proxy["hosts"]) if host not in inventory]:
        yield f"The inventory has no {', '.join(unknown)}. Use its names, and trtd_address."
    if len(set(hosts)) < len(hosts):
        yield "`hosts` names a host twice."
    if "hosts" in spec or "hostfile" in spec:
        yield "The role writes the host list. Give `hosts` beside `spec`, and not in it."
    if hosts:
        yield from _model_mistakes(spec)
    unaware = [h for h in hosts if h in variables and deployment not in variables[h]["deployments"]]
    if unaware or any(other != deployment for other in others):
        yield (
            "The deployment must be described once, and alike on all its hosts. "
            "Set it in a group's variables."
        )


def _model_mistakes(spec: Mapping[str, Any]) -> Iterator[str]:
    if (server := _server(spec)) not in _SERVERS:
        yield f"`server` is {server!r}. It must be one of {', '.join(_SERVERS)}."
    elif not spec.get(key := _SERVERS[server][0]):
        advice = " `model` needs a `server` other than Triton." if spec.get("model") else ""
        yield f"`spec` has no `{key}`.{advice}"


def _is_list_of_text(value: object) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return is_list and all(isinstance(each, str) for each in value)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


class FilterModule:
    """The filters of this file, as Ansible finds them."""

    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"trtd_prerequisites": prerequisites, "trtd_desired": desired}
