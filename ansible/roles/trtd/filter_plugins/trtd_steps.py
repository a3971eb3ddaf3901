"""One host's share of the changes: a plan names each step's hosts, and a task its deployments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

# In the order in which they are taken.
_STEPS = (
    "record",  # what to go back to
    "write_spec",
    "make_key",
    "give_key",
    "take_key",
    "check",
    "offline",  # that check reads only the spec and the model, since the ports and GPUs are taken
    "count_gpus",  # whether those of the hosts that stay suffice
    "stop",
    "start",
    "reload",
    "watch",  # wait for as long as a load takes
    "join",  # wait for a member that has started, once the deployment serves
    "enable",
    "disable",
    "leave",  # lose the spec
    "lose_key",
    "verify",  # that a deployment which needs no change serves
)


def steps(changes: Mapping[str, Mapping[str, Sequence[str]]], host: str) -> dict[str, list[str]]:
    mine: dict[str, list[str]] = {step: [] for step in _STEPS}
    for name, change in changes.items():
        serving = change.get("serve", [])
        joining = [each for each in serving[1:] if each in change["start"]]
        hosts = {**change, "watch": serving[:1], "join": joining}
        for step in _STEPS:
            if host in hosts.get(step, ()):
                mine[step].append(name)
    if set(mine["leave"]) & set(mine["stop"]):  # another deployment may be taking its place
        mine["offline"] = mine["check"]
    return mine


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"trtd_steps": steps}
