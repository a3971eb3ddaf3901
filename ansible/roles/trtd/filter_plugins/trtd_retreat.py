"""Decides what to undo after a failure, from surveys that were taken after it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Hosts = Mapping[str, Any]


def retreat(
    hosts: Hosts, changes: Mapping[str, Any], failures: Sequence[Mapping[str, Any]], version: str
) -> dict[str, Any]:
    """It takes the plan's `changes`, and gives those that undo them."""
    surveys = {host: json.loads(each["survey"]["stdout"]) for host, each in hosts.items()}
    found = {
        name: {host: surveys[host]["deployments"][name] for host in change["record"]}
        for name, change in changes.items()
        if "record" in change
    }
    stages = {each["name"]: each["stage"] for each in failures}
    is_early = "check" in stages.values()
    served = [name for name in found if any(map(_was_ready, found[name].values()))]
    upgraded = [host for host, survey in surveys.items() if (survey["before"] or {}).get("links")]
    is_version_at_fault = not is_early and any(
        host in upgraded and _was_ready(found[name][host]) and _has_turned(found[name][host])
        for name in stages
        for host in changes[name]["serve"]
    )
    undone = [
        name
        for name, of_hosts in found.items()
        if is_early
        or (name in stages and name in served)
        or (is_version_at_fault and any(map(_has_turned, of_hosts.values())))
    ]

    def needs_reload(name: str) -> bool:
        was_taken_up = not is_early and stages.get(name) not in ("answers", "refused")
        return was_taken_up or bool(changes[name]["interrupted"])

    if is_early:
        headline = "A check failed before anything was stopped. The files are as they were."
    elif is_version_at_fault:
        headline = f"trtd {version} does not serve, and was rolled back."
    else:
        headline = " ".join(
            f"The change to {name} failed, and was undone."
            if name in undone
            else f"{name} does not serve. It was not ready before, so it is left as it is."
            for name in stages
        )
    return {
        "headline": headline,
        "failures": list(failures),
        "served": [name for name in undone if name in served and not is_early],
        "restores_version": is_early or is_version_at_fault,
        "changes": {name: _way_back(found[name], reload=needs_reload(name)) for name in undone},
    }


def _way_back(found: Hosts, *, reload: bool) -> dict[str, list[str]]:
    turned = [host for host, each in found.items() if _has_turned(each)]
    ready = [host for host, each in found.items() if _was_ready(each)]
    staying = [host for host in ready if host not in turned]
    return {
        "record": list(found),
        "stop": [host for host in turned if found[host]["state"] != "stopped"],
        "start": [host for host in turned if found[host]["before"]["state"] != "stopped"],
        "reload": staying[:1] if reload else [],
        "serve": [*staying, *(host for host in ready if host in turned)],
    }


def _was_ready(found: Mapping[str, Any]) -> bool:
    return found["before"]["state"] == "ready"


def _has_turned(found: Mapping[str, Any]) -> bool:
    """Whether the member was stopped or started since its record was made."""

    def daemon(unit: Mapping[str, Any]) -> str | None:
        return None if unit["state"] == "stopped" else unit["invocation"]

    return daemon(found) != daemon(found["before"])


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"trtd_retreat": retreat}
