"""From a spec file to a Spec, or to all that is wrong with it."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trtd._findings import TrtdError
from trtd._spec import hostlist, job, locate, secrets, server_args
from trtd._spec.document import Document, Place
from trtd._spec.hostfile import read_hostfile
from trtd._spec.keys import HOST_KEYS, KEYS, Key
from trtd._spec.schema import (
    DEFAULT_PORT_BASE,
    MAX_WORLD_SIZE,
    HostSettings,
    ModelKeys,
    Ports,
    Restarts,
    Spec,
    Timeouts,
)
from trtd._spec.text import quoted

_PORT_NAMES = ("http", "grpc", "metrics", "mesh", "health")
_MODEL_KEYS = ("world_size", "mpi_model", "probe_model", "probe")
_MAX_TABLE_HOSTS = 8 * hostlist.MAX_HOSTS  # named by the headers of all tables together
_HOST_LISTS = ("hosts", "hostfile")

# Words from neighbouring tools, which spelling alone would not lead to the right key.
_SYNONYMS = {
    "nodes": "hosts",
    "nodelist": "hosts",
    "machinefile": "hostfile",
    "model": "model_repository",
    "master": "head",
    "args": "server_args",
    "environment": "env",
    "port": "http_port",
    "np": "world_size",
    "ranks": "world_size",
    "slots": "ranks_per_host",
    "gpus_per_node": "ranks_per_host",
}

Values = dict[str, Any]


def read_spec(path: Path, *, may_await_job: bool = False) -> Spec:
    """Touches only the spec and its hostfile. A TrtdError holds every problem of both.

    With `may_await_job`, a spec with no host list gets more stand-ins than any model needs.
    """
    path = locate.absolute(path)
    if job.is_record(path):
        return read_for_job(job.read_record(path), path)
    return _read(path, None, may_await_job=may_await_job)


def read_for_job(record: job.Record, path: Path) -> Spec:
    """`path` is where the record is, or is going to be."""
    spec = _read(Path(record.spec), record, may_await_job=False)
    key_file = path.with_name(job.KEY_FILE)
    return dataclasses.replace(spec, path=path, source=spec.path, job=record.job, key_file=key_file)


def _read(path: Path, record: job.Record | None, *, may_await_job: bool) -> Spec:
    name = locate.name_of(path)
    document = Document(path)
    values = _read_table(document, (), document.root, KEYS)
    awaits_job = may_await_job and document.root.keys().isdisjoint(_HOST_LISTS)
    _check_required(document, needs_hosts=not (record or awaits_job))
    if record:
        hosts = _read_nodes(document, values, record.hosts, record.job)
    elif awaits_job:
        stand_ins = [f"node{number + 1}" for number in range(MAX_WORLD_SIZE)]
        hosts = _read_nodes(document, values, stand_ins, None)
    else:
        hosts = _read_hosts(document, values)
    head = None if awaits_job else _read_head(document, values.get("head"), hosts)
    ports = _read_ports(document, values, record.port_base if record else DEFAULT_PORT_BASE)
    env = _read_env(document, values.get("env", {}))
    for message, remedy in server_args.refusals(values.get("server_args", ())):
        document.refuse(("server_args",), message, remedy)
    for misplaced in KEYS.keys() & values.get("probe", {}).keys():
        document.refuse(("probe", misplaced), *_misplaced(misplaced, "[probe]"))
    timeouts = _read_timeouts(document, values)
    document.raise_problems()
    return Spec(
        name=name,
        path=path,
        model_repository=values["model_repository"],
        hosts=hosts,
        key_file=values.get("key_file", path.parent / "cluster.key"),
        head=head,
        tritonserver=str(values["tritonserver"]) if "tritonserver" in values else None,
        mpirun=str(values.get("mpirun", Spec.mpirun)),
        llmapi_launcher=str(values.get("llmapi_launcher", Spec.llmapi_launcher)),
        model_keys=_read_model_keys(document, values),
        server_args=values.get("server_args", ()),
        env=env,
        env_file=values.get("env_file"),
        state_dir=values.get("state_dir"),
        ranks_per_host=values.get("ranks_per_host"),
        ports=ports,
        timeouts=timeouts,
        restarts=Restarts(
            budget=values.get("restart_budget", Restarts.budget),
            max_backoff=values.get("max_backoff", Restarts.max_backoff),
        ),
        waive=values.get("waive", Spec.waive),
        awaits_job=awaits_job,
    )


def _read_table(document: Document, place: Place, table: Values, keys: Mapping[str, Key]) -> Values:
    """The table's sound values. The others are refused and left out."""
    values = {}
    for name, written in table.items():
        if name not in keys:
            document.refuse((*place, name), *_explain_stray(place, name, written, keys))
            continue
        try:
            value = keys[name].read(name, written)
        except ValueError as error:
            example = f"{name} = {keys[name].example}"
            if name == "host":
                example = 'hosts = "gpu[01-04]", or [host.gpu01] above the keys of that host'
            document.refuse((*place, name), str(error), f"Write, for example, {example}.")
        else:
            values[name] = _from(document.path.parent, value) if isinstance(value, Path) else value
    return values


def _from(folder: Path, path: Path) -> Path:
    # Only a leading ".." can be dropped: the folder holds no symlinks, but the path may.
    parts = list(path.parts)
    while parts[:1] == [".."]:
        folder = folder.parent
        del parts[0]
    return folder.joinpath(*parts)


def _nearest(name: str, keys: Iterable[str]) -> str | None:
    choices = {key: key for key in keys if key != "host"}
    choices |= {word: key for word, key in _SYNONYMS.items() if key in choices}
    matches = difflib.get_close_matches(name[:80].lower().replace("-", "_"), choices, n=1)
    return choices[matches[0]] if matches else None


def _misplaced(name: str, table: str) -> tuple[str, str]:
    return (
        f"`{name}` is a top-level key, but it stands below the header of {table}, "
        "which makes it a part of that table.",
        "Move it above the first table header.",
    )


def _explain_stray(
    place: Place, name: str, value: object, keys: Mapping[str, Key]
) -> tuple[str, str]:
    if place and name in KEYS:
        return _misplaced(name, "a host's table")
    message = f"{quoted(name)} is not a key of " + ("a host's table." if place else "a spec.")
    if place and isinstance(value, dict):
        return message, 'Put a name with dots in quotes, as in [host."gpu01.example.com"].'
    if secrets.is_secret_name(name):
        return message, "Put secrets in a file of NAME=value lines, and name it in `env_file`."
    if name.isupper() and name.lower() not in keys:
        return message, "If it is an environment variable, put it in the table [env]."
    if nearest := _nearest(name, keys):
        return message, f"Did you mean `{nearest}`?"
    if isinstance(value, dict):
        return message, "Remove the header: the only tables are [env], [probe] and [host.NAME]."
    return message, f"Remove it, or use one of: {', '.join(keys)}."


def _check_required(document: Document, *, needs_hosts: bool) -> None:
    # A key that is misspelt or misplaced has been reported as that.
    tried = {name if name in KEYS else _nearest(name, KEYS) for name in document.root}
    tables = [document.root]
    while tables:
        table = tables.pop()
        tried.update(name for name, value in table.items() if not isinstance(value, dict))
        tables += (value for value in table.values() if isinstance(value, dict))
    for names in [("model_repository",), *[_HOST_LISTS] * needs_hosts]:  # one of each
        if tried.isdisjoint(names):
            wanted = " or ".join(f"`{name}`" for name in names)
            remedy = f"Add a line such as {names[0]} = {KEYS[names[0]].example}."
            remedy += " Only a Slurm job needs none." if names is _HOST_LISTS else ""
            document.refuse((), f"The spec has no {wanted}.", remedy)
    if "hosts" in document.root and "hostfile" in document.root:
        document.refuse(("hostfile",), "The spec has both `hosts` and `hostfile`.", "Remove one.")


def _read_hosts(document: Document, values: Values) -> dict[str, HostSettings]:
    """Empty where the list was refused."""
    slots: dict[str, int | None] = dict.fromkeys(values.get("hosts", ()))
    if "hostfile" in values and "hosts" not in document.root:
        try:
            slots = read_hostfile(values["hostfile"])
        except TrtdError as error:
            document.include(error)
    shared = {name: values[name] for name in HOST_KEYS if name in values}
    own = _read_host_tables(document, values.get("host", {}), slots, is_whole_list=True)
    return {host: HostSettings(slots=slots[host], **(shared | own[host])) for host in slots}


def _read_nodes(
    document: Document, values: Values, nodes: Iterable[str], job_id: int | None
) -> dict[str, HostSettings]:
    """Slurm's nodes replace any host list, and tables may be for nodes that it did not give."""
    shared = {name: values[name] for name in HOST_KEYS if name in values}
    known = nodes if job_id else ()  # a stand-in is no node that a table could mean
    own = _read_host_tables(document, values.get("host", {}), known, is_whole_list=False)
    return {node: HostSettings(job=job_id, **(shared | own.get(node, {}))) for node in nodes}


def _read_host_tables(
    document: Document, tables: Values, hosts: Iterable[str], *, is_whole_list: bool
) -> dict[str, Values]:
    own: dict[str, Values] = {host: {} for host in hosts}
    namesakes: dict[str, list[str]] = {}
    for host in own:
        namesakes.setdefault(hostlist.short_name(host), []).append(host)
    named = 0
    for title, table in tables.items():
        place = ("host", title)
        if not isinstance(table, dict):
            message = f"{quoted(title)} under `host` is not a host's table."
            document.refuse(place, message, "Start the table with a header such as [host.gpu01].")
            continue
        settings = _read_table(document, place, table, HOST_KEYS)
        if any(isinstance(value, dict) for value in table.values()):
            continue  # the title is only the start of a name with dots
        names = _expand_title(document, title)
        named += len(names)
        if named > _MAX_TABLE_HOSTS:
            message = f"The tables name more than the limit of {_MAX_TABLE_HOSTS} hosts in all."
            document.refuse(place, message, "Give each host one table.")
            break
        chosen, strangers = _find_hosts(names, namesakes)
        if strangers and namesakes and is_whole_list:
            document.refuse(
                place,
                f"The table is for {quoted(hostlist.fold(strangers))}, "
                "which is not in the host list.",
                "Write each host as the list does, or add it to the list.",
            )
        for name, value in settings.items():
            if again := [host for host in chosen if name in own[host]]:
                message = f"An earlier table also sets `{name}` for {quoted(hostlist.fold(again))}."
                document.refuse((*place, name), message, "Set it in one table for each host.")
            for host in chosen:
                own[host][name] = value
    return own


def _expand_title(document: Document, title: str) -> list[str]:
    try:
        names = hostlist.expand(title)
        if not names:
            raise ValueError("The table's header names no host.")
    except ValueError as error:
        document.refuse(("host", title), str(error), 'Write, for example, [host."gpu[01-02]"].')
        return []
    return names


def _find_hosts(
    names: Iterable[str], namesakes: Mapping[str, list[str]]
) -> tuple[list[str], list[str]]:
    """The hosts that the names mean, and the names that mean none."""
    found = {
        name: hostlist.find(name, namesakes.get(hostlist.short_name(name), ())) for name in names
    }
    strangers = [name for name, host in found.items() if host is None]
    return [host for host in found.values() if host], strangers


def _read_head(
    document: Document, name: str | None, hosts: Mapping[str, HostSettings]
) -> str | None:
    if name is None or not hosts:
        return None
    head = hostlist.find(name, hosts)
    if head is None:
        message = f"The head {quoted(name)} is not one host of {quoted(hostlist.fold(hosts))}."
        document.refuse(("head",), message, "Write it as the list does, or remove `head`.")
    elif hosts[head].slots == 0 or () in (hosts[head].gpus, hosts[head].declared_gpus):
        message = f"The head holds rank 0, but {head} is given no slots or no GPUs."
        document.refuse(("head",), message, "Choose another head, or remove `head`.")
    return head


def _read_model_keys(document: Document, values: Values) -> ModelKeys:
    given = {name: values[name] for name in _MODEL_KEYS if name in values}
    return ModelKeys(**given, places=document.places_of(given))


def _read_ports(document: Document, values: Values, default_base: int) -> Ports:
    base = values.get("port_base", default_base)
    defaults = Ports.from_base(base)
    given = {name: values[f"{name}_port"] for name in _PORT_NAMES if f"{name}_port" in values}
    if "port_base" in document.root and "port_base" not in values:
        return defaults  # refused, so the ranges are not known
    kept = range(defaults.health + 1, defaults.mpi_data.stop)
    taken = {
        getattr(defaults, name): name for name in _PORT_NAMES if f"{name}_port" not in document.root
    }
    for name, port in given.items():
        if port in kept:
            clash = f"lies in {kept[0]}-{kept[-1]}, which trtd keeps for MPI and itself"
        elif port in taken:
            clash = f"is also the `{taken[port]}_port`"
        else:
            taken[port] = name
            continue
        remedy = "Choose another port, or move trtd's other ports away with `port_base`."
        document.refuse((f"{name}_port",), f"The `{name}_port` {port} {clash}.", remedy)
    return dataclasses.replace(defaults, **given)


def _read_timeouts(document: Document, values: Values) -> Timeouts:
    timeouts = Timeouts(
        **{key.removesuffix("_timeout"): values[key] for key in values if "_timeout" in key}
    )
    if timeouts.hang is not None and timeouts.hang < timeouts.stall:
        document.refuse(
            ("hang_timeout",),
            f"The `hang_timeout` {timeouts.hang:g} is below `stall_timeout` {timeouts.stall:g}.",
            "Readiness ends before a restart: raise the first, or lower the second.",
        )
    return timeouts


def _read_env(document: Document, table: Values) -> dict[str, str]:
    for name, value in table.items():
        if problem := _variable_problem(name, value):
            document.refuse(("env", name), *problem)
    return {name: str(value) for name, value in table.items() if isinstance(value, str | int)}


def _variable_problem(name: str, value: object) -> tuple[str, str] | None:
    """No value is ever shown: it may be a secret."""
    if name in KEYS:
        return _misplaced(name, "[env]")
    if not secrets.VARIABLE_NAME.fullmatch(name):
        return (
            "A name in `env` is not that of an environment variable.",
            "Use letters, digits and underscores, and do not start with a digit.",
        )
    if name == "CUDA_VISIBLE_DEVICES":
        return (
            "`env` has CUDA_VISIBLE_DEVICES, which trtd sets for each host.",
            "Remove it, and choose GPUs with `gpus`, as in gpus = [0, 1].",
        )
    if secrets.is_secret_name(name) or secrets.has_password(str(value)):
        return (
            f"{name} looks like a secret, and `env` is shown in plans and sent between hosts.",
            "Move it to a file of NAME=value lines, and name that file in `env_file`.",
        )
    if type(value) not in (str, int) or "\0" in str(value):
        return f"The value of {name} must be text or a whole number.", "Put it in quotes."
    if secrets.VARIABLE_USE.search(str(value)):
        return (
            f"The value of {name} uses a variable, and variables are not expanded in a spec.",
            "Write the whole value. If the $ is meant, put it in single quotes in `env_file`.",
        )
    return None
