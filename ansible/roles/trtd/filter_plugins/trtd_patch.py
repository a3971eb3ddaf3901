"""Decides from a host's `trtctl status --json` what patching it takes."""

import json
from collections.abc import Callable, Mapping
from typing import Any


def patch_plan(printed: str) -> dict[str, Any]:
    """Return the host's name in the specs, and lists of the deployments that run on it."""
    every = [each for each in json.loads(printed)["deployments"] if not each.get("remote")]
    running = {each["deployment"]: each for each in every if each["host"]}
    return {
        "host": next((each["host"] for each in running.values()), None),
        "running": list(running),
        "most_loads": sum(each.get("wanted_replicas") or 1 for each in running.values()),
        "silent": [each["summary"] for each in every if each["state"] == "unknown"],
        "in_use": [name for name, each in running.items() if _own(each)["role"] != "drained"],
        "unfit": [name for name, each in running.items() if _is_unfit(_own(each))],
        "would_go_down": [
            name
            for name, each in running.items()
            if _own(each)["gpus"] and not each.get("wanted_replicas")
        ],
    }


def newly_unfit(printed: str, before: Mapping[str, Any]) -> list[str]:
    """Return the deployments that could use the host at the time of `before`, and now cannot."""
    unfit = patch_plan(printed)["unfit"]
    return [name for name in before["in_use"] if name in unfit and name not in before["unfit"]]


def _is_unfit(member: Mapping[str, Any]) -> bool:
    """Return whether it could take no ranks, for another reason than a neighbour on its GPUs."""
    return member["role"] in ("waiting", "absent") and not member["taken_gpus"]


def _own(status: Mapping[str, Any]) -> Mapping[str, Any]:
    return next(each for each in status["members"] if each["host"] == status["host"])


class FilterModule:
    """The filters of this file, as Ansible finds them."""

    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"trtd_patch_plan": patch_plan, "trtd_newly_unfit": newly_unfit}
