"""Decides what is to be done, from the surveys alone. The tasks carry it out.

Nothing depends on what an earlier task has changed, as a handler would. So a run that follows an
interrupted one finds the same work left to do.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Hosts = Mapping[str, Any]

# What a daemon cannot change while it runs, so that a reload would refuse it.
_FIXED = re.compile(r"^(?:port_base|mesh_port|health_port|state_dir) = .*", re.MULTILINE)
_HOSTS = re.compile(r"^hosts = \[.*", re.MULTILINE)
_MISSING = {
    "tritonserver": "Triton is missing. Install it, or give its path as `tritonserver` in the spec",
    "mpirun": "Open MPI is missing. Install it, or give its path as `mpirun` in the spec",
    "driver": "The NVIDIA driver is missing: libnvidia-ml.so.1 does not load. Install it",
}


def plan(hosts: Hosts, wanted: Mapping[str, Any], release: Mapping[str, Any]) -> dict[str, Any]:
    """`hosts` holds each host's work on the version, and `changes` the hosts of each step."""
    problems = [*_failed_surveys(hosts), *wanted["problems"]]
    if problems or "problem" in release:
        return {"problems": [*problems, *filter(None, [release.get("problem")])]}
    surveys = {host: json.loads(each["survey"]["stdout"]) for host, each in hosts.items()}
    work = {host: _of_version(survey, release["env"]) for host, survey in surveys.items()}
    summary = [
        *_sentence(f"Install trtd {release['name']} on", _having(work, "install")),
        *_sentence(f"Put trtd {release['name']} in use on", _having(work, "switch_version")),
        *_sentence("Create the user trtd on", _having(work, "create_user")),
        *_sentence("Create /etc/trtd on", _having(work, "create_folder")),
        *_sentence("Finish an interrupted upgrade on", _having(surveys, "before")),
    ]
    new_key = any(each["wishes"]["new_key"] for each in hosts.values())
    changes = {}
    for name, wish in wanted["deployments"].items():
        found = {h: s["deployments"][name] for h, s in surveys.items() if name in s["deployments"]}
        found = {host: each for host, each in found.items() if _is_concerned(host, each, wish)}
        if not found:
            continue
        if obstacles := list(_obstacles(wish["hosts"], found)):
            problems += [f"{name}: {each}" for each in obstacles]
            continue
        change = _Change(wish, found, release["env"], new_key=new_key)
        words = change.in_words()
        summary += [f"{name}: {each}" for each in words]
        changes[name] = change.steps() if words else {"verify": wish["hosts"][:1]}
    return {
        "problems": problems,
        "summary": summary,
        "release": dict(release),
        "specs": {name: wish["text"] for name, wish in wanted["deployments"].items()},
        "hosts": work,
        "changes": changes,
        "installs": bool(_having(work, "install")),
        "shares_keys": bool(_having(changes, "give_key")),
        "checks": bool(_having(changes, "check")),
        "switches": bool(_having(work, "switch_version")),
        "has_untouched": bool(_having(changes, "verify")),
    }


def _of_version(survey: Mapping[str, Any], env: str) -> dict[str, Any]:
    commands = [f"{env}/bin/trtd", f"{env}/bin/trtctl"]
    switches = survey["links"] != commands or commands[0].replace("%", "%%") not in survey["unit"]
    is_upgrading = switches or bool(survey["before"])
    links = (survey["before"] or survey)["links"]
    previous = [each for each in survey["envs"] if f"{each}/bin/trtd" in links]
    kept = {env, *previous, *survey["in_use"]}
    return {
        "install": env not in survey["complete"],
        "switch_version": switches,
        "is_upgrading": is_upgrading,
        "create_user": not survey["user"],
        "create_folder": not survey["folder"],
        "prune": [each for each in survey["envs"] if is_upgrading and each not in kept],
    }


def _is_concerned(host: str, found: Mapping[str, Any], wish: Mapping[str, Any]) -> bool:
    """Whether it is to be a member, or has traces of having been one."""
    has_traces = found["spec"] or found["enabled"] or found["before"] or found["state"] != "stopped"
    return host in wish["hosts"] or bool(has_traces)


def _obstacles(members: Sequence[str], found: Hosts) -> Iterator[str]:
    if absent := [host for host in members if host not in found]:
        yield (
            f"Its hosts change together, and {', '.join(absent)} cannot be reached, or is not in "
            "the play or its --limit. To go on without a host, take it out of the `hosts`."
        )
    if own := _having(found, "has_own_unit"):
        yield (
            f"On {', '.join(own)}: It has a unit of its own in /etc/systemd/system, as for a "
            "container, which the role cannot manage. Remove that, or take it off the list."
        )
        return
    idle = [host for host in members if host in found and found[host]["state"] != "ready"]
    for what, sentence in _MISSING.items():
        if lacking := [host for host in idle if what in found[host]["missing"]]:
            yield f"On {', '.join(lacking)}: {sentence}. The role does not install it."


class _Change:
    """What one deployment needs. Each list holds hosts."""

    def __init__(self, wish: Mapping[str, Any], found: Hosts, env: str, *, new_key: bool) -> None:
        self.found, self.members, self.has_key = found, wish["hosts"], wish["has_key"]
        members = self.members
        self.leavers = [host for host in found if host not in members]
        self.unfinished = _having(found, "before")
        self.specs = [host for host in members if found[host]["spec"] != wish["text"]]
        self.makers, self.givers, self.takers, strangers = [], [], [], []
        if self.has_key and members:
            strangers = self._share_key(new_key=new_key)
        changed = {*self.specs, *self.makers, *self.takers, *self.unfinished}

        def must_restart(host: str) -> bool:
            # A reload reaches neither a member with another key, nor one that is still starting.
            is_deaf = host in strangers or (found[host]["state"] != "ready" and host in changed)
            return is_deaf or not _can_go_on(
                found[host], env, wish["text"], wish["addresses"][host]
            )

        self.restarts = [host for host in self._running(members) if must_restart(host)]
        self.staying = [host for host in self._running(members) if host not in self.restarts]
        self.starts = [host for host in members if host not in self.staying]
        self.reloads = self.staying[:1] if changed.intersection(self.staying) else []
        self.enables = [host for host in members if not found[host]["enabled"]]

    def _running(self, hosts: Sequence[str]) -> list[str]:
        return [host for host in hosts if self.found[host]["state"] != "stopped"]

    def _share_key(self, *, new_key: bool) -> list[str]:
        """The key in widest use wins. Returns the members whose daemon has read another."""
        keys = {host: self.found[host]["key"] for host in self.members if self.found[host]["key"]}

        def support(host: str) -> tuple[int, int]:
            alike = [self.found[other] for other in keys if keys[other] == keys[host]]
            return sum(each["state"] == "ready" for each in alike), len(alike)

        giver = max(keys, key=support, default=self.members[0])
        others = [host for host in keys if keys[host] != keys[giver]]
        self.makers = [giver] if new_key or not keys else []
        self.takers = [
            host
            for host in self.members
            if self.makers or host in others or not self.found[host]["key_is_private"]
        ]
        self.givers = [giver] if self.takers else []
        return [host for host in others if host not in self.unfinished]

    def steps(self) -> dict[str, list[str]]:
        """trtd_steps.py says what each is."""
        stops = [*self.restarts, *self._running(self.leavers)]
        # A reload checks for itself, but too late for a host that was stopped before it.
        checks = [*self.starts, *(self.reloads if stops else ())]
        return {
            "record": list(self.found),
            "write_spec": self.specs,
            "make_key": self.makers,
            "give_key": self.givers,
            "take_key": self.takers,
            "check": checks,
            "offline": self._running(checks),
            # The daemons know nothing yet of the GPUs of a host that is to start.
            "count_gpus": self.reloads if stops and not self.starts else [],
            "stop": stops,
            "start": self.starts,
            "reload": self.reloads,
            "serve": [*self.staying, *self.starts],
            "enable": self.enables,
            "disable": [host for host in self.leavers if self.found[host]["enabled"]],
            "leave": self.leavers,
            "lose_key": self.leavers if self.has_key else [],
            "interrupted": self.unfinished,
        }

    def in_words(self) -> list[str]:
        return [
            *_sentence("finish an interrupted change on", self.unfinished),
            *_sentence("remove it from", self.leavers),
            *_sentence("write the spec on", self.specs),
            *_sentence("make a key on", self.makers),
            *_sentence("write the key on", self.takers),
            *_sentence("restart on", self.restarts),
            *_sentence("start on", [host for host in self.starts if host not in self.restarts]),
            *_sentence("reload from", self.reloads),
            *_sentence("enable the unit on", self.enables),
        ]


def _can_go_on(found: Mapping[str, Any], env: str, text: str, address: str) -> bool:
    read = (found["spec"], (found["before"] or found)["spec"])  # the daemon has one of these
    return (
        found["state"] != "stopping"
        and f"{env}/bin/" in found["command"]
        and all(_FIXED.findall(each) == _FIXED.findall(text) for each in read if each)
        and all(f'"{address}"' in hosts for each in read for hosts in _HOSTS.findall(each))
    )


def _failed_surveys(hosts: Hosts) -> Iterator[str]:
    for host, each in hosts.items():
        result = each["survey"]
        if result.get("rc") != 0:
            said = result.get("stderr") or result.get("module_stderr") or result.get("msg", "")
            why = " ".join(said.split())[-400:]
            yield f"{host}, asked with trtd_python {each['wishes']['python']}: {why}"


def _having(tables: Mapping[str, Any], key: str) -> list[str]:
    return [name for name, table in tables.items() if table.get(key)]


def _sentence(start: str, hosts: Sequence[str]) -> list[str]:
    return [f"{start} {', '.join(hosts)}."] if hosts else []


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"trtd_plan": plan}
