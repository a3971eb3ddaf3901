"""Gathers the hosts' results, and puts what has failed into words."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Failures = Sequence[Mapping[str, Any]]


def collect(hostvars: Mapping[str, Any], hosts: Sequence[str], name: str) -> dict[str, Any]:
    return {host: hostvars[host][name] for host in hosts}


def failures(registered: Mapping[str, Any], stage: str) -> list[dict[str, Any]]:
    """`registered` holds each host's result of a command, or of a loop over deployments."""
    return [
        {
            "name": result.get("item", ""),
            "host": host,
            "stage": "refused" if _printed(result).get("result") == "refused" else stage,
            "why": why,
        }
        for host, task in registered.items()
        for result in task.get("results", [task])
        if not result.get("skipped") and result.get("rc") != 0
        for why in _reasons(result)
    ]


def _printed(result: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(result.get("stdout", ""))
    except ValueError:
        return {}


def _reasons(result: Mapping[str, Any]) -> list[str]:
    findings = _printed(result).get("findings", [])
    errors = [each for each in findings if each.get("severity", "error") == "error"]
    said = (result.get("stderr") or result.get("msg", "")).strip().rpartition("\n")[2]
    return [_sentence(each) for each in errors or findings] or [said]


def _sentence(finding: Mapping[str, str]) -> str:
    cause = f"[{finding['cause']}]" if finding.get("cause") else ""
    where = f"{finding['where']}:" if finding.get("where") else ""
    return " ".join(filter(None, (cause, where, finding["message"], finding.get("remedy"))))


def without(names: Sequence[str], failed: Failures) -> list[str]:
    """The deployments that have not failed yet."""
    return [name for name in names if all(each["name"] != name for each in failed)]


def lines(failed: Failures) -> list[str]:
    """What several hosts say alike is said once."""
    hosts: dict[tuple[str, str], list[str]] = {}
    for each in failed:
        hosts.setdefault((each["name"] or "trtd", each["why"]), []).append(each["host"])
    return [f"{name} on {', '.join(of)}: {why}" for (name, why), of in hosts.items()]


def report(retreat: Mapping[str, Any], failed_again: Failures) -> list[str]:
    down = {each["name"] for each in failed_again}
    return [
        retreat["headline"],
        *lines(retreat["failures"]),
        *(f"{name} serves as it did before." for name in retreat["served"] if name not in down),
        *(["Going back has failed too:", *lines(failed_again)] if down else []),
    ]


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {
            "trtd_collect": collect,
            "trtd_failures": failures,
            "trtd_without": without,
            "trtd_lines": lines,
            "trtd_report": report,
        }
