"""Decides what is to be done, from the surveys and trtd's dry runs. The tasks carry it out.

Nothing depends on what an earlier task has changed, as a handler would. So a run that follows an
interrupted one finds the same work left to do.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tomllib

Hosts = Mapping[str, Any]
# By deployment and host, whether its dry run asked for a restart. None if it gave no answer.
DryRuns = Mapping[str, Mapping[str, bool | None]]

# What a deployment's change may ask of a host, in the order in which the tasks do it.
_STEPS = (
    "record",  # what to go back to
    "restart_daemon",  # put the version in use on all members, under their ranks
    "write_spec",
    "make_key",
    "read_key",
    "write_key",
    "dry_run",  # ask trtd whether a reload can apply the new spec
    "check",
    "offline",  # that check reads only the spec and the model, since the ports and GPUs are taken
    "count_gpus",  # whether those of the hosts that stay suffice
    "stop",
    "start",
    "wait_daemon",  # until a started member can take part in the reload
    "reload",
    "wait_serving",  # for as long as a load takes
    "wait_joined",  # for a started member, once the deployment serves
    "enable",
    "disable",
    "remove_spec",
    "remove_key",
    "verify",  # that a deployment which needs no change serves
)
_COMMAND = "/usr/local/bin/trtd"  # the link that the unit runs
# trtd 0.2.0 has no dry run. These are the keys that its reload cannot change.
_RESTART_KEYS_OF_0_2_0 = ("port_base", "mesh_port", "health_port", "state_dir")
_MISSING = {
    "tritonserver": "Triton is missing. Install it, or give its path as `tritonserver` in the spec",
    "trtllm_serve": "trtllm-serve is missing. Install TensorRT-LLM, or give its path as "
    "`trtllm_serve` in the spec",
    "vllm": "vLLM is missing. Install it, or give its path as `vllm` in the spec",
    "mpirun": "Open MPI is missing. Install it, or give its path as `mpirun` in the spec",
    "driver": "The NVIDIA driver is missing: libnvidia-ml.so.1 does not load. Install it",
}


def plan(
    hosts: Hosts,
    desired: Mapping[str, Any],
    release: Mapping[str, Any],
    dry_runs: DryRuns | None = None,
) -> dict[str, Any]:
    """Return the plan: each host's work on the version, and the hosts of each deployment's steps.

    A dry run reads the files on the hosts. So the first plan counts on a reload for every changed
    spec, and a second one is made with `dry_runs` once the specs are written. Likewise, only an
    installed release tells whether it `lacks_supervisor`.
    """
    problems = [*_failed_surveys(hosts), *desired["problems"]]
    if problems or "problem" in release:
        return {"problems": [*problems, *filter(None, [release.get("problem")])]}
    surveys = {host: json.loads(each["survey"]["stdout"]) for host, each in hosts.items()}
    work = {host: _version_work(survey, release["env"]) for host, survey in surveys.items()}
    summary = [
        *_sentence(f"Install trtd {release['name']} on", _having(work, "install")),
        *_sentence(f"Put trtd {release['name']} in use on", _having(work, "is_upgrading")),
        *_sentence("Create the user trtd on", _having(work, "create_user")),
        *_sentence("Create /etc/trtd on", _having(work, "create_folder")),
        *_sentence("Finish an interrupted upgrade on", _having(surveys, "before")),
    ]
    new_key = any(each["variables"]["new_key"] for each in hosts.values())
    changes, loads, proxies = {}, {}, {}
    for name, goal in desired["deployments"].items():
        found = {h: s["deployments"][name] for h, s in surveys.items() if name in s["deployments"]}
        found = {h: each for h, each in found.items() if h in goal["hosts"] or _has_traces(each)}
        if not found:
            continue
        if obstacles := list(_obstacles(goal["hosts"], found)):
            problems += [f"{name}: {each}" for each in obstacles]
            continue
        answers = (dry_runs or {}).get(name, {})
        change = _Change(goal, found, release, answers, new_key=new_key)
        sentences = change.summary()
        summary += [f"{name}: {each}" for each in sentences]
        changes[name] = change.steps() if sentences else {"verify": goal["hosts"][:1]}
        loads[name] = change.most_loads()
        if goal["proxy"]:
            proxies[name] = goal["proxy"] | change.proxy_work()
    return {
        "problems": problems,
        "summary": summary,
        "release": dict(release),
        "specs": {name: goal["text"] for name, goal in desired["deployments"].items()},
        "version_work": work,
        "changes": changes,
        "loads": loads,
        "proxies": proxies,
        "installs": bool(_having(work, "install")),
        "switches": bool(_having(work, "is_upgrading")),
        "steps": [step for step in _STEPS if _having(changes, step)],
    }


def steps(changes: Mapping[str, Mapping[str, Sequence[str]]], host: str) -> dict[str, list[str]]:
    """Return one host's share of the changes: for each step, the deployments that need it."""
    own: dict[str, list[str]] = {step: [] for step in _STEPS}
    for name, change in changes.items():
        serving, started = change.get("serve", []), change.get("start", [])
        hosts = {
            **change,
            "wait_daemon": started if change.get("reload") else [],
            "wait_serving": serving[:1],
            "wait_joined": [each for each in serving[1:] if each in started],
        }
        for step in _STEPS:
            if host in hosts.get(step, ()):
                own[step].append(name)
    if set(own["remove_spec"]) & set(own["stop"]):  # another deployment may be taking its place
        own["offline"] = own["check"]
    return own


def _version_work(survey: Mapping[str, Any], env: str) -> dict[str, Any]:
    commands = [f"{env}/bin/trtd", f"{env}/bin/trtctl"]
    is_in_use = survey["links"] == commands and f"ExecStart={_COMMAND} " in survey["unit"]
    is_upgrading = not is_in_use or bool(survey["before"])
    links = (survey["before"] or survey)["links"]
    previous = [each for each in survey["envs"] if f"{each}/bin/trtd" in links]
    kept = {env, *previous, *survey["in_use"]}
    return {
        "install": env not in survey["complete"],
        "is_upgrading": is_upgrading,
        "create_user": not survey["user"],
        "create_folder": not survey["folder"],
        "prune": [each for each in survey["envs"] if is_upgrading and each not in kept],
    }


def _has_traces(found: Mapping[str, Any]) -> bool:
    """Whether the host is a member of the deployment, or has been one."""
    return bool(found["spec"] or found["enabled"] or found["before"] or found["state"] != "stopped")


def _obstacles(members: Sequence[str], found: Hosts) -> Iterator[str]:
    if absent := [host for host in members if host not in found]:
        yield (
            f"The deployment's hosts change together, and {', '.join(absent)} cannot be reached, "
            "or is not in the play or its --limit. To go on without a host, take it out of `hosts`."
        )
    if own := _having(found, "has_own_unit"):
        yield (
            f"On {', '.join(own)}: The deployment has a unit of its own in /etc/systemd/system, as "
            "for a container, which the role cannot manage. Remove that unit, or take the "
            "deployment off the list."
        )
        return
    idle = [host for host in members if host in found and found[host]["state"] != "ready"]
    for what, sentence in _MISSING.items():
        if lacking := [host for host in idle if what in found[host]["missing"]]:
            yield f"On {', '.join(lacking)}: {sentence}. The role does not install it."


class _Change:
    """What one deployment needs. Each list holds hosts."""

    def __init__(
        self,
        goal: Mapping[str, Any],
        found: Hosts,
        release: Mapping[str, Any],
        dry_runs: Mapping[str, bool | None],
        *,
        new_key: bool,
    ) -> None:
        self.goal, self.found, self.members = goal, found, goal["hosts"]
        members = self.members
        self.leaving = [host for host in found if host not in members]
        self.unfinished = _having(found, "before")
        self.write_spec = [h for h in members if _differ(found[h]["spec"], goal["text"])]
        self.make_key, self.read_key, self.write_key, with_other_key = [], [], [], []
        if goal["has_key"] and members:
            with_other_key = self._share_key(new_key=new_key)
        changed = {*self.write_spec, *self.make_key, *self.write_key, *self.unfinished}
        outdated = [h for h in members if f"{release['env']}/bin/" not in found[h]["command"]]
        keeps_ranks = not release.get("lacks_supervisor") and all(
            found[host]["follows_link"] for host in self._running(list(found))
        )

        def can_reload(host: str) -> bool:
            # A reload reaches neither a member with another key, nor one that is still starting.
            state = found[host]["state"]
            return (
                (state == "ready" or (state == "starting" and host not in changed))
                and host not in with_other_key
                and (keeps_ranks or host not in outdated)
                and not self._changes_address(host)
            )

        askers = self._askers([host for host in members if can_reload(host)])
        refusing = [host for host in askers if self._needs_restart(host, askers[host], dry_runs)]
        self.staying = [host for host in members if can_reload(host) and host not in refusing]
        self.restart_daemon = self.staying[:1] if set(outdated) & set(self.staying) else []
        self.dry_run = [host for host, asker in askers.items() if host == asker]
        self.is_provisional = any(host not in dry_runs for host in self.dry_run)
        self.start = [host for host in members if host not in self.staying]
        self.restart = self._running(self.start)
        self.reload = self.staying[:1] if changed.intersection(self.staying) else []
        self.enable = [host for host in members if not found[host]["enabled"]]

    def _running(self, hosts: Sequence[str]) -> list[str]:
        return [host for host in hosts if self.found[host]["state"] != "stopped"]

    def _old_specs(self, host: str) -> list[str]:
        """Return the specs that the host's daemon may be using: two, after an interrupted run."""
        found = self.found[host]
        return [text for text in (found["spec"], (found["before"] or found)["spec"]) if text]

    def _changes_address(self, host: str) -> bool:
        lists = (_parsed(text).get("hosts") for text in self._old_specs(host))
        address = self.goal["addresses"][host]
        return any(isinstance(each, list) and address not in each for each in lists)

    def _askers(self, hosts: Sequence[str]) -> dict[str, str]:
        """Return the hosts whose spec changes, each with the host that makes the dry run for it.

        Hosts with the same old spec share one. After an interrupted run each asks for itself,
        since some daemons may have restarted on other ports, and no longer hear the rest.
        """
        first: dict[str, str] = {}
        return {
            host: host if self.unfinished else first.setdefault(self.found[host]["spec"], host)
            for host in hosts
            if not self.found[host]["spec"]
            or any(_differ(text, self.goal["text"]) for text in self._old_specs(host))
        }

    def _needs_restart(self, host: str, asker: str, dry_runs: Mapping[str, bool | None]) -> bool:
        answer = dry_runs.get(asker, False)
        if answer is not None:
            return answer
        new, olds = _parsed(self.goal["text"]), map(_parsed, self._old_specs(host))
        return any(old.get(key) != new.get(key) for old in olds for key in _RESTART_KEYS_OF_0_2_0)

    def _share_key(self, *, new_key: bool) -> list[str]:
        """Choose the key in widest use, and return the members whose daemon has read another."""
        keys = {host: self.found[host]["key"] for host in self.members if self.found[host]["key"]}

        def support(host: str) -> tuple[int, int]:
            alike = [self.found[other] for other in keys if keys[other] == keys[host]]
            return sum(each["state"] == "ready" for each in alike), len(alike)

        source = max(keys, key=support, default=self.members[0])
        others = [host for host in keys if keys[host] != keys[source]]
        self.make_key = [source] if new_key or not keys else []
        self.write_key = [
            host
            for host in self.members
            if self.make_key or host in others or not self.found[host]["key_is_private"]
        ]
        self.read_key = [source] if self.write_key else []
        return [host for host in others if host not in self.unfinished]

    def most_loads(self) -> int:
        """Return the loads in a row that a reload may take: one for each replica, and back."""
        specs = [self.goal["text"], *(s for host in self.found for s in self._old_specs(host))]
        counts = (_parsed(text).get("replicas") for text in specs)
        return 2 * max([1, *(each for each in counts if isinstance(each, int))])

    def proxy_work(self) -> dict[str, Any]:
        """Return who makes HAProxy's configuration, and whether a rollback must do so again."""
        source = self.members[0] if self.members else None
        is_changed = source in self.write_spec or source in self.unfinished
        had_spec = source and (self.found[source]["before"] or self.found[source])["spec"]
        return {"source": source, "can_go_back": bool(is_changed and had_spec)}

    def steps(self) -> dict[str, list[str]]:
        stop = [*self.restart, *self._running(self.leaving)]
        # A reload checks for itself, but too late for a host that was stopped before it.
        check = [*self.start, *(self.reload if stop else ())]
        return {
            "record": list(self.found),
            "restart_daemon": self.restart_daemon,
            "write_spec": self.write_spec,
            "make_key": self.make_key,
            "read_key": self.read_key,
            "write_key": self.write_key,
            "dry_run": self.dry_run,
            "check": check,
            "offline": self._running(check),
            # The daemons know nothing yet of the GPUs of a host that is to start.
            "count_gpus": self.reload if stop and not self.start else [],
            "stop": stop,
            "start": self.start,
            "reload": self.reload,
            "serve": [*self.staying, *self.start],
            "enable": self.enable,
            "disable": [host for host in self.leaving if self.found[host]["enabled"]],
            "remove_spec": self.leaving,
            "remove_key": self.leaving if self.goal["has_key"] else [],
            "interrupted": self.unfinished,
        }

    def summary(self) -> list[str]:
        proviso = ", or restart if trtd says that it must" if self.is_provisional else ""
        return [
            *_sentence("finish an interrupted change on", self.unfinished),
            *_sentence("restart the daemons under their ranks, from", self.restart_daemon),
            *_sentence("remove it from", self.leaving),
            *_sentence("write the spec on", self.write_spec),
            *_sentence("make a key on", self.make_key),
            *_sentence("write the key on", self.write_key),
            *_sentence("restart on", self.restart),
            *_sentence("start on", [host for host in self.start if host not in self.restart]),
            *(f"reload from {host}{proviso}." for host in self.reload),
            *_sentence("enable the unit on", self.enable),
        ]


def _parsed(spec: str) -> dict[str, Any]:
    try:
        return tomllib.loads(spec)
    except tomllib.TOMLDecodeError:  # a host's spec may have been edited by hand
        return {}


def _differ(spec: str, other: str) -> bool:
    """Whether the content of two specs differs. JSON tells 1 from true, as == does not."""
    return len({json.dumps(_parsed(s), sort_keys=True, default=repr) for s in (spec, other)}) > 1


def _failed_surveys(hosts: Hosts) -> Iterator[str]:
    for host, each in hosts.items():
        result = each["survey"]
        if result.get("rc") != 0:
            said = result.get("stderr") or result.get("module_stderr") or result.get("msg", "")
            why = " ".join(said.split())[-400:]
            yield f"{host}, surveyed with trtd_python {each['variables']['python']}: {why}"


def _having(tables: Mapping[str, Any], key: str) -> list[str]:
    return [name for name, table in tables.items() if table.get(key)]


def _sentence(start: str, hosts: Sequence[str]) -> list[str]:
    return [f"{start} {', '.join(hosts)}."] if hosts else []


class FilterModule:
    """The filters of this file, as Ansible finds them."""

    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"trtd_plan": plan, "trtd_steps": steps}
