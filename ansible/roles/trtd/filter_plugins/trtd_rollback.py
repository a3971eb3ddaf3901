"""Decides what to undo after a failure, from surveys that were taken after it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Hosts = Mapping[str, Any]


def rollback(
    hosts: Hosts,
    changes: Mapping[str, Any],
    failures: Sequence[Mapping[str, Any]],
    release: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the changes that undo the plan's `changes`, and what to say about them."""
    surveys = {host: json.loads(each["survey"]["stdout"]) for host, each in hosts.items()}
    found = {
        name: {host: surveys[host]["deployments"][name] for host in change["record"]}
        for name, change in changes.items()
        if "record" in change
    }
    stages = {each["name"]: each["stage"] for each in failures}
    is_early = bool({"daemon", "check"} & set(stages.values()))  # no unit was stopped or reloaded
    served = [name for name in found if any(map(_was_ready, found[name].values()))]
    upgraded = [host for host, survey in surveys.items() if (survey["before"] or {}).get("links")]
    # By deployment, the hosts on which the release's daemon has taken over from another.
    taken_over = {
        name: [
            host
            for host, each in of_hosts.items()
            if host in upgraded
            and f"{release['env']}/bin/" in each["command"]
            and not _was_stopped_or_started(each)
        ]
        for name, of_hosts in found.items()
    }
    is_version_at_fault = not is_early and any(
        _was_stopped_or_started(found[name][host])
        or (host in taken_over[name] and stage != "refused")
        for name, stage in stages.items()
        for host in changes[name]["serve"]
        if host in upgraded and _was_ready(found[name][host])
    )
    restores_version = is_early or is_version_at_fault
    undone = [
        name
        for name, of_hosts in found.items()
        if is_early
        or (name in stages and name in served)
        or (is_version_at_fault and any(map(_was_stopped_or_started, of_hosts.values())))
        or (is_version_at_fault and taken_over[name])
    ]

    def needs_reload(name: str) -> bool:
        was_applied = not is_early and stages.get(name) not in ("answering", "refused")
        return was_applied or bool(changes[name]["interrupted"])

    if "daemon" in stages.values():
        headline = f"trtd {release['name']} does not take over, and was rolled back."
    elif is_early:
        headline = "A check failed before anything was stopped. The files are as they were."
    elif is_version_at_fault:
        headline = f"trtd {release['name']} does not serve, and was rolled back."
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
        "served": [name for name in undone if name in served and "check" not in stages.values()],
        "restores_version": restores_version,
        "changes": {
            name: _undo_steps(found[name], reload=needs_reload(name))
            | {"restart_daemon": taken_over[name][:1] if restores_version else []}
            for name in undone
        },
    }


def _undo_steps(found: Hosts, *, reload: bool) -> dict[str, list[str]]:
    touched = [host for host, each in found.items() if _was_stopped_or_started(each)]
    ready = [host for host, each in found.items() if _was_ready(each)]
    staying = [host for host in ready if host not in touched]
    return {
        "record": list(found),
        "stop": [host for host in touched if found[host]["state"] != "stopped"],
        "start": [host for host in touched if found[host]["before"]["state"] != "stopped"],
        "reload": staying[:1] if reload else [],
        "serve": [*staying, *(host for host in ready if host in touched)],
    }


def _was_ready(found: Mapping[str, Any]) -> bool:
    return found["before"]["state"] == "ready"


def _was_stopped_or_started(found: Mapping[str, Any]) -> bool:
    """Whether the member has another daemon, or none, since its record was made."""

    def daemon(unit: Mapping[str, Any]) -> str | None:
        return None if unit["state"] == "stopped" else unit["invocation"]

    return daemon(found) != daemon(found["before"])


class FilterModule:
    """The filters of this file, as Ansible finds them."""

    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"trtd_rollback": rollback}
