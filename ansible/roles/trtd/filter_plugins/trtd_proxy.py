"""Says which HAProxy gets which configuration."""

from collections.abc import Callable, Mapping
from typing import Any


def instances(proxies: Mapping[str, Any], registered: Mapping[str, Any]) -> list[dict[str, str]]:
    """Return each deployment's HAProxy on each host. One with no `config` is to be removed.

    A deployment for which `trtctl proxy-config` has failed is left out, and keeps what it has.
    """
    configs = {name: "" for name, proxy in proxies.items() if proxy["source"] is None}
    for task in registered.values():
        configs |= {each["item"]: each["stdout"] for each in task["results"] if each["rc"] == 0}
    return [
        {"name": name, "host": host, "config": config}
        for name, config in configs.items()
        for host in proxies[name]["hosts"]
    ]


class FilterModule:
    """The filters of this file, as Ansible finds them."""

    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"trtd_instances": instances}
