"""Reads a spec file into a Spec, or raises all that is wrong with it."""

import dataclasses
from pathlib import Path

from trtd._spec import job, locate, secrets, server_args, server_keys
from trtd._spec.document import SpecDocument
from trtd._spec.hosts import read_head, read_hosts, read_nodes
from trtd._spec.keys import KEYS
from trtd._spec.renewal import read_renewal
from trtd._spec.schema import (
    DEFAULT_PORT_BASE,
    MAX_WORLD_SIZE,
    PORT_NAMES,
    ModelKeys,
    Ports,
    Restarts,
    Spec,
    Timeouts,
)
from trtd._spec.tables import Values, misplaced, nearest_key, read_table
from trtd._spec.text import USE_UTF8, fits_locale

_MODEL_KEYS = ("load_models", "world_size", "mpi_model", "probe_model", "probe")
_MODEL_PLACES = ("model_repository", "model")
_HOST_LISTS = ("hosts", "hostfile")


def read_spec(path: Path, *, may_await_job: bool = False) -> Spec:
    """Read a spec and its hostfile, and no other file. A TrtdError holds every problem of both.

    With `may_await_job`, a spec without a host list gets placeholder hosts, enough for any model.
    """
    path = locate.absolute(path)
    if job.is_record(path):
        return read_for_job(job.read_record(path), path)
    return _read(path, None, may_await_job=may_await_job)


def read_for_job(record: job.Record, path: Path) -> Spec:
    """Read the spec as a Slurm job sees it. `path` is where the job's record is, or will be."""
    spec = _read(Path(record.spec), record, may_await_job=False)
    key_file = path.with_name(job.KEY_FILE)
    return dataclasses.replace(spec, path=path, source=spec.path, job=record.job, key_file=key_file)


def _read(path: Path, record: job.Record | None, *, may_await_job: bool) -> Spec:
    name = locate.name_of(path)
    document = SpecDocument(path)
    values = read_table(document, (), document.root, KEYS)
    awaits_job = may_await_job and document.root.keys().isdisjoint(_HOST_LISTS)
    server = _read_server(document, values)
    _check_required(document, server, needs_hosts=not (record or awaits_job))
    if record:
        hosts = read_nodes(document, values, record.hosts, record.job)
    elif awaits_job:
        placeholders = [f"node{number + 1}" for number in range(MAX_WORLD_SIZE)]
        hosts = read_nodes(document, values, placeholders, None)
    else:
        hosts = read_hosts(document, values)
    head = None if awaits_job else read_head(document, values.get("head"), hosts)
    if "head" in document.root and "replicas" in document.root:
        document.refuse(
            ("head",),
            "The spec has both `head` and `replicas`, but each replica has a head of its own, "
            "which moves at an update.",
            "Remove `head`. `trtctl proxy-config` gives clients one address for all replicas.",
        )
    base = record.port_base if record else DEFAULT_PORT_BASE
    ports = _read_ports(document, values, server, base)
    renewal = read_renewal(document, values, ports)
    openai = server_keys.read_openai_keys(document, values, server)
    env = _read_env(document, values.get("env", {}))
    # The other servers refuse their own flags when they read the model.
    refusals = server_args.refusals if server == "triton" else server_args.malformed
    for message, remedy in refusals(values.get("server_args", ())):
        document.refuse(("server_args",), message, remedy)
    for key in KEYS.keys() & values.get("probe", {}).keys():
        document.refuse(("probe", key), *misplaced(key, "[probe]"))
    timeouts = _read_timeouts(document, values)
    document.raise_problems()
    if openai.model:
        openai = dataclasses.replace(openai, places=document.places_of(values))
    return Spec(
        name=name,
        path=path,
        server=server,
        model_repository=values.get("model_repository", Spec.model_repository),
        openai=openai,
        hosts=hosts,
        key_file=values.get("key_file", path.parent / "cluster.key"),
        head=head,
        replicas=values.get("replicas"),
        tritonserver=str(values["tritonserver"]) if "tritonserver" in values else None,
        mpirun=str(values.get("mpirun", Spec.mpirun)),
        llmapi_launcher=str(values.get("llmapi_launcher", Spec.llmapi_launcher)),
        model_keys=_read_model_keys(document, values),
        server_args=values.get("server_args", ()),
        env=env,
        env_file=values.get("env_file"),
        state_dir=values.get("state_dir"),
        ranks_per_host=values.get("ranks_per_host"),
        ports=ports.shifted(record.port_shift) if record else ports,
        timeouts=timeouts,
        restarts=Restarts(
            budget=values.get("restart_budget", Restarts.budget),
            max_backoff=values.get("max_backoff", Restarts.max_backoff),
        ),
        read_ahead_rate=values.get("read_ahead_rate", Spec.read_ahead_rate / 1e6) * 1e6,
        waive=values.get("waive", Spec.waive),
        renewal=renewal,
        awaits_job=awaits_job,
    )


def _read_server(document: SpecDocument, values: Values) -> str:
    """Return the spec's server. If its name was refused, return one that the other keys suggest."""
    if "server" in document.root and "server" not in values:
        return "trtllm-serve" if "model" in document.root else Spec.server
    server: str = values.get("server", Spec.server)
    server_keys.refuse_foreign_keys(document, server)
    return server


def _check_required(document: SpecDocument, server: str, *, needs_hosts: bool) -> None:
    # A key that is misspelt or misplaced is already reported, and so not also as missing.
    tried = {name if name in KEYS else nearest_key(name, KEYS) for name in document.root}
    tables = [document.root]
    while tables:
        table = tables.pop()
        tried.update(name for name, value in table.items() if not isinstance(value, dict))
        tables += (value for value in table.values() if isinstance(value, dict))
    if not tried.isdisjoint(_MODEL_PLACES):  # the other server's is already refused
        tried.update(_MODEL_PLACES)
    for names in [(server_keys.model_key(server),), *[_HOST_LISTS] * needs_hosts]:  # one of each
        if tried.isdisjoint(names):
            wanted = " or ".join(f"`{name}`" for name in names)
            remedy = f"Add a line such as {names[0]} = {KEYS[names[0]].example}."
            remedy += " Only a Slurm job needs none." if names is _HOST_LISTS else ""
            document.refuse((), f"The spec has no {wanted}.", remedy)
    if "hosts" in document.root and "hostfile" in document.root:
        document.refuse(("hostfile",), "The spec has both `hosts` and `hostfile`.", "Remove one.")


def _read_model_keys(document: SpecDocument, values: Values) -> ModelKeys:
    given = {name: values[name] for name in _MODEL_KEYS if name in values}
    return ModelKeys(**given, places=document.places_of(given))


def _read_ports(document: SpecDocument, values: Values, server: str, default_base: int) -> Ports:
    base = values.get("port_base", default_base)
    defaults = Ports.from_base(base)
    used = [name for name in PORT_NAMES if server_keys.takes(server, f"{name}_port")]
    given = {name: values[f"{name}_port"] for name in used if f"{name}_port" in values}
    if "port_base" in document.root and "port_base" not in values:
        return defaults  # refused, so the ranges are not known
    kept = range(defaults.health + 1, defaults.mpi_data.stop)
    taken = {getattr(defaults, name): name for name in used if f"{name}_port" not in document.root}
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


def _read_timeouts(document: SpecDocument, values: Values) -> Timeouts:
    keys = (key for key in values if key.endswith(("_timeout", "_delay", "min_ready_time")))
    timeouts = Timeouts(**{key.removesuffix("_timeout"): values[key] for key in keys})
    if "stall_timeout" in document.root and "stall_timeout" not in values:
        return timeouts  # refused, so there is nothing to compare with
    if timeouts.hang is not None and timeouts.hang < timeouts.stall:
        document.refuse(
            ("hang_timeout",),
            f"The `hang_timeout` {timeouts.hang:g} is below `stall_timeout` {timeouts.stall:g}.",
            "A stall must be noticed before a hang: raise `hang_timeout`, or lower "
            "`stall_timeout`.",
        )
    return timeouts


def _read_env(document: SpecDocument, table: Values) -> dict[str, str]:
    for name, value in table.items():
        if problem := _variable_problem(name, value):
            document.refuse(("env", name), *problem)
    return {name: str(value) for name, value in table.items() if isinstance(value, str | int)}


def _variable_problem(name: str, value: object) -> tuple[str, str] | None:
    """Return a message and a remedy for a bad variable. Its value is never shown."""
    if name in KEYS:
        return misplaced(name, "[env]")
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
    if not fits_locale(str(value)):
        return f"The value of {name} has letters that this locale lacks.", USE_UTF8
    if secrets.VARIABLE_USE.search(str(value)):
        return (
            f"The value of {name} uses a variable, and variables are not expanded in a spec.",
            "Write the whole value. If the $ is meant, put it in single quotes in `env_file`.",
        )
    return None
