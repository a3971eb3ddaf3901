"""Decides what each host does, from the surveys alone. The tasks carry it out.

Nothing depends on what an earlier task has changed, as a handler would. So a run that follows an
interrupted one finds the same work left to do.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Hosts = Mapping[str, Any]

_VERSION = "@version"  # the subject of its undo record, beside the deployments' names
_READY = ("active", "reloading")
_RUNNING = (*_READY, "activating", "deactivating")
_STEPS = ("stop", "start", "reload", "watch", "join")
_LISTS = (
    *("subjects", "write_specs", "make_keys", "give_keys", "take_keys", "checks"),
    *("verify", "enable", "disable", "leave"),
)
# What a daemon cannot change while it runs, so that a reload would refuse it.
_FIXED = re.compile(r"^(?:port_base|mesh_port|health_port|state_dir) = .*", re.MULTILINE)
_MISSING = {
    "tritonserver": "Triton is missing. Install it, or give its path as `tritonserver` in the spec",
    "mpirun": "Open MPI is missing. Install it, or give its path as `mpirun` in the spec",
    "driver": "The NVIDIA driver is missing: libnvidia-ml.so.1 does not load. Install it",
}


def plan(hosts: Hosts, wanted: Mapping[str, Any], release: Mapping[str, Any]) -> dict[str, Any]:
    problems = [*_failed_surveys(hosts), *wanted["problems"]]
    if problems or "problem" in release:
        return {"problems": [*problems, *filter(None, [release.get("problem")])]}
    surveys, env = _surveys(hosts), release["env"]
    work = {host: _of_version(survey, env) for host, survey in surveys.items()}
    summary = [
        *_sentence(f"Install trtd {release['name']} on", _having(work, "install")),
        *_sentence(f"Put trtd {release['name']} in use on", _having(work, "switch_version")),
        *_sentence("Create the user trtd on", _having(work, "create_user")),
        *_sentence("Finish an interrupted upgrade on", _having(surveys, "before")),
    ]
    new_key = any(each["wishes"]["new_key"] for each in hosts.values())
    for name, wish in wanted["deployments"].items():
        found = {h: s["deployments"][name] for h, s in surveys.items() if name in s["deployments"]}
        leavers = [h for h in found if h not in wish["hosts"] and _has_traces(found[h])]
        if not leavers and not any(host in found for host in wish["hosts"]):
            continue
        if obstacles := list(_obstacles(wish["hosts"], found)):
            problems += [f"{name}: {each}" for each in obstacles]
            continue
        changes = _Change(name, wish, found, leavers, env, new_key=new_key).assign(work)
        summary += [f"{name}: {each}" for each in changes]
    for mine in work.values():
        if set(mine["leave"]) & set(mine["steps"]["stop"]):  # its ports and GPUs are still taken
            mine["checks"] = [{**each, "flags": ["--offline"]} for each in mine["checks"]]
    return {
        "problems": problems,
        "summary": summary,
        "release": dict(release),
        "specs": {name: wish["text"] for name, wish in wanted["deployments"].items()},
        "members": {name: wish["hosts"] for name, wish in wanted["deployments"].items()},
        "unfinished": _recorded(surveys),
        "hosts": work,
        "installs": bool(_having(work, "install")),
        "shares_keys": bool(_having(work, "give_keys")),
        "checks": bool(_having(work, "checks") or _having(work, "switch_version")),
        "has_untouched": bool(_having(work, "verify")),
    }


def _of_version(survey: Mapping[str, Any], env: str) -> dict[str, Any]:
    commands = [f"{env}/bin/trtd", f"{env}/bin/trtctl"]
    switches = survey["links"] != commands or commands[0].replace("%", "%%") not in survey["unit"]
    in_hand = switches or bool(survey["before"])
    links = (survey["before"] or survey)["links"]
    previous = [each for each in survey["envs"] if f"{each}/bin/trtd" in links]
    kept = {env, *previous, *survey["in_use"]}
    return {
        **{key: [] for key in _LISTS},
        "steps": {step: [] for step in _STEPS},
        "install": env not in survey["complete"],
        "switch_version": switches,
        "create_user": not survey["user"],
        "create_folder": not survey["folder"],
        "subjects": [_VERSION] if in_hand else [],
        "prune": [each for each in survey["envs"] if in_hand and each not in kept],
    }


def _obstacles(members: Sequence[str], found: Hosts) -> Iterator[str]:
    if absent := [host for host in members if host not in found]:
        yield (
            f"Its hosts change together, and {', '.join(absent)} cannot be reached, or is not in "
            "the play or its --limit. To go on without a host, take it out of the `hosts`."
        )
    idle = [host for host in members if host in found and found[host]["state"] not in _READY]
    for what, sentence in _MISSING.items():
        if lacking := [host for host in idle if what in found[host]["missing"]]:
            yield f"On {', '.join(lacking)}: {sentence}. The role does not install it."


class _Change:
    """What one deployment needs. Each list holds hosts."""

    def __init__(
        self,
        name: str,
        wish: Mapping[str, Any],
        found: Hosts,
        leavers: list[str],
        env: str,
        *,
        new_key: bool,
    ) -> None:
        self.name, self.found, self.members, self.leavers = name, found, wish["hosts"], leavers
        members = self.members
        self.unfinished = [host for host in (*members, *leavers) if found[host]["before"]]
        self.specs = [host for host in members if found[host]["spec"] != wish["text"]]
        self.makers, self.giver, self.takers, strangers = [], "", [], []
        if wish["has_key"] and members:
            strangers = self._share_key(new_key=new_key)
        changed = {*self.specs, *self.makers, *self.takers, *self.unfinished}

        def must_restart(host: str) -> bool:
            # A reload reaches neither a member with another key, nor one that is still starting.
            is_deaf = host in strangers or (found[host]["state"] not in _READY and host in changed)
            return is_deaf or not _can_go_on(found[host], env, wish["text"])

        running = [host for host in members if found[host]["state"] in _RUNNING]
        self.restarts = [host for host in running if must_restart(host)]
        self.staying = [host for host in running if host not in self.restarts]
        self.starts = [host for host in members if host not in self.staying]
        self.reloads = self.staying[:1] if changed.intersection(self.staying) else []
        self.enables = [host for host in members if not found[host]["enabled"]]

    def _share_key(self, *, new_key: bool) -> list[str]:
        """The key in widest use wins. Returns the members whose daemon has read another."""
        keys = {host: self.found[host]["key"] for host in self.members if self.found[host]["key"]}

        def support(host: str) -> tuple[int, int]:
            alike = [self.found[other] for other in keys if keys[other] == keys[host]]
            return sum(each["state"] in _READY for each in alike), len(alike)

        self.giver = max(keys, key=support, default=self.members[0])
        others = [host for host in keys if keys[host] != keys[self.giver]]
        if new_key or not keys:
            self.makers = [self.giver]
        self.takers = [
            host
            for host in self.members
            if self.makers or host in others or not self.found[host]["key_is_private"]
        ]
        return [host for host in others if host not in self.unfinished]

    def assign(self, work: dict[str, Any]) -> list[str]:
        """Adds it to each host's work, and returns it in words."""
        name, found, words = self.name, self.found, self._in_words()
        if not words:
            work[self.members[0]]["verify"].append({"name": name})
            return []
        stops = [*self.restarts, *(h for h in self.leavers if found[h]["state"] in _RUNNING)]
        lists = {
            "subjects": [*self.members, *self.leavers],
            "write_specs": self.specs,
            "make_keys": self.makers,
            "give_keys": [self.giver] if self.takers else [],
            "enable": self.enables,
            "disable": [host for host in self.leavers if found[host]["enabled"]],
            "leave": self.leavers,
        }
        for key, hosts in lists.items():
            for host in hosts:
                work[host][key].append(name)
        for host in self.takers:
            work[host]["take_keys"].append({"name": name, "giver": self.giver})
        # A reload checks for itself, but too late for a host that was stopped before it.
        for host in (*self.starts, *(self.reloads if stops else ())):
            flags = ["--offline"] if found[host]["state"] in _RUNNING else []
            work[host]["checks"].append({"name": name, "flags": flags})
        _add_steps(work, name, stops, self.starts, self.reloads, [*self.staying, *self.starts])
        return words

    def _in_words(self) -> list[str]:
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


def _can_go_on(found: Mapping[str, Any], env: str, text: str) -> bool:
    read = (found["spec"], (found["before"] or found)["spec"])  # the daemon has one of these
    return (
        found["state"] != "deactivating"
        and f"{env}/bin/" in found["command"]
        and all(_FIXED.findall(each) == _FIXED.findall(text) for each in read if each)
    )


def _add_steps(
    work: dict[str, Any],
    name: str,
    stops: Sequence[str],
    starts: Sequence[str],
    reloads: Sequence[str],
    serving: Sequence[str],
) -> None:
    """One host waits as long as a load takes. The others that start then need only join."""
    joins = [host for host in serving[1:] if host in starts]
    for host in stops:
        work[host]["steps"]["stop"].append(name)
    steps = {"start": starts, "reload": reloads, "watch": serving[:1], "join": joins}
    for step, hosts in steps.items():
        for host in hosts:
            work[host]["steps"][step].append({"name": name})


def retreat(
    hosts: Hosts, planned: Mapping[str, Any], failures: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The way back, from surveys that were taken after the failures."""
    surveys = _surveys(hosts)
    found = {
        name: {
            host: survey["deployments"][name]
            for host, survey in surveys.items()
            if name in planned["hosts"][host]["subjects"]
        }
        for name in planned["members"]
    }
    found = {name: each for name, each in found.items() if each}
    stages = {each["name"]: each["stage"] for each in failures}
    is_early = "check" in stages.values()
    served = [n for n in found if any(e["before"]["state"] in _READY for e in found[n].values())]
    upgraded = [host for host, survey in surveys.items() if (survey["before"] or {}).get("links")]
    is_version_at_fault = not is_early and any(
        host in upgraded and each["before"]["state"] in _READY and _has_turned(each)
        for name in stages
        for host, each in found.get(name, {}).items()
        if host in planned["members"][name]
    )
    undone = [
        name
        for name, of_hosts in found.items()
        if is_early
        or (name in stages and name in served)
        or (is_version_at_fault and any(map(_has_turned, of_hosts.values())))
    ]
    work: dict[str, Any] = {
        host: {"subjects": [], "steps": {step: [] for step in _STEPS}} for host in surveys
    }
    if is_early or is_version_at_fault:
        for host in _having(surveys, "before"):
            work[host]["subjects"].append(_VERSION)
    for name in undone:
        was_taken = not is_early and stages.get(name) not in ("answers", "refused")
        _go_back(work, name, found[name], reload=was_taken or name in planned["unfinished"])

    if is_early:
        headline = "A check failed before anything was stopped. The files are as they were."
    elif is_version_at_fault:
        headline = f"trtd {planned['release']['name']} does not serve, and was rolled back."
    else:
        headline = " ".join(
            f"The change to {name} failed, and was undone."
            if name in undone
            else f"{name} does not serve. It had not before, so it is left as it is."
            for name in stages
        )
    return {
        "headline": headline,
        "failures": list(failures),
        "undone": undone,
        "served": [name for name in undone if name in served and not is_early],
        "hosts": work,
    }


def _go_back(work: dict[str, Any], name: str, found: Hosts, *, reload: bool) -> None:
    turned = [host for host, each in found.items() if _has_turned(each)]
    ran = [host for host, each in found.items() if each["before"]["state"] in _RUNNING]
    ready = [host for host in ran if found[host]["before"]["state"] in _READY]
    staying = [host for host in ready if host not in turned]
    for host in found:
        work[host]["subjects"].append(name)
    _add_steps(
        work,
        name,
        stops=[host for host in turned if found[host]["state"] in _RUNNING],
        starts=[host for host in ran if host in turned],
        reloads=staying[:1] if reload else [],
        serving=[*staying, *(host for host in ready if host in turned)],
    )


def _has_turned(found: Mapping[str, Any]) -> bool:
    """Whether the member was stopped or started since its record was made."""

    def daemon(unit: Mapping[str, Any]) -> str | None:
        return unit["invocation"] if unit["state"] in _RUNNING else None

    return daemon(found) != daemon(found["before"])


def _has_traces(found: Mapping[str, Any]) -> bool:
    return bool(found["spec"] or found["enabled"] or found["before"] or found["state"] in _RUNNING)


def _recorded(surveys: Hosts) -> list[str]:
    names = (_having(survey["deployments"], "before") for survey in surveys.values())
    return sorted({name for each in names for name in each})


def _failed_surveys(hosts: Hosts) -> Iterator[str]:
    for host, each in hosts.items():
        result = each["survey"]
        if result.get("rc") != 0:
            said = result.get("stderr") or result.get("module_stderr") or result.get("msg", "")
            why = " ".join(said.split())[-400:]
            yield f"{host}, asked with trtd_python {each['wishes']['python']}: {why}"


def _surveys(hosts: Hosts) -> dict[str, Any]:
    return {host: json.loads(each["survey"]["stdout"]) for host, each in hosts.items()}


def _having(tables: Mapping[str, Any], key: str) -> list[str]:
    return [name for name, table in tables.items() if table[key]]


def _sentence(start: str, hosts: Sequence[str]) -> list[str]:
    return [f"{start} {', '.join(hosts)}."] if hosts else []


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"trtd_plan": plan, "trtd_retreat": retreat}
