"""The options and variables with which sbatch submits a job like this one. No I/O.

Slurm keeps a job's script but not its command line, so that is rebuilt from `scontrol show job`.
"""

import re
from collections.abc import Iterator, Mapping

from trtd._causes import Cause
from trtd._findings import refusal

_OPTIONS = {
    "Partition": "partition",
    "Account": "account",
    "QOS": "qos",
    "Reservation": "reservation",
    "WCKey": "wckey",
    "TimeLimit": "time",
    "ReqNodeList": "nodelist",
    "ExcNodeList": "exclude",
    "Features": "constraint",
    "Licenses": "licenses",
    "Network": "network",
    "Comment": "comment",
    "WorkDir": "chdir",
    "MailUser": "mail-user",
    "MailType": "mail-type",
}
# Slurm sets each of these only if the job was given that option.
_FROM_VARIABLES = {
    "SLURM_JOB_NAME": "job-name",
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_GPUS": "gpus",
    "SLURM_GPUS_PER_NODE": "gpus-per-node",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
    "SLURM_CPUS_PER_GPU": "cpus-per-gpu",
    "SLURM_CPUS_PER_TASK": "cpus-per-task",
}
_MEMORY = {"MinMemoryNode": "mem", "MinMemoryCPU": "mem-per-cpu"}
_EXCLUSIVE = {"NO": "--exclusive", "USER": "--exclusive=user", "MCS": "--exclusive=mcs"}
_WHOLE_LINES = ("Command", "WorkDir", "StdIn", "StdOut", "StdErr", "Comment", "AdminComment")
_UNSET = ("", "(null)", "N/A")
_OF_THIS_JOB = re.compile(
    r"(SLURM|SLURMD|SRUN|PMI)_(?!CONF$|CONF_SERVER$).*|PMIX_(?!MCA_|INSTALL_PREFIX).*|HOSTNAME"
    r"|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|SBATCH_WAIT"
)


def options(shown: str, env: Mapping[str, str]) -> tuple[str, ...]:
    """Return sbatch's options, from `scontrol show job` and the variables of one of its tasks."""
    fields = _fields(shown)
    if fields.get("BatchFlag", "0") == "0" or fields.keys() & {"ArrayJobId", "HetJobId"}:
        message = "It was not submitted with sbatch, or is part of an array or a heterogeneous job."
        raise refusal(Cause.JOB_STEP_WRONG, message, "Submit it by itself, with sbatch.")
    values = {option: fields.get(name, "") for name, option in _OPTIONS.items()}
    values["wckey"] = "" if values["wckey"].startswith("*") else values["wckey"]  # the default
    values |= {option: env.get(name, "") for name, option in _FROM_VARIABLES.items()}
    values["gres"] = ",".join(dict.fromkeys(_gres(fields.get("TresPerNode", ""), env)))
    if per_gpu := env.get("SLURM_MEM_PER_GPU"):
        values["mem-per-gpu"] = per_gpu
    else:
        values |= {option: _size(fields.get(name, "")) for name, option in _MEMORY.items()}
    values["output"] = _pattern(fields.get("StdOut", ""), fields["JobId"])
    if fields.get("StdErr") != fields.get("StdOut"):
        values["error"] = _pattern(fields.get("StdErr", ""), fields["JobId"])
    flags = [f"--{option}={value}" for option, value in values.items() if value not in _UNSET]
    flags += filter(None, [_EXCLUSIVE.get(fields.get("OverSubscribe", ""))])
    flags += ["--no-requeue"] * (fields.get("Requeue") == "0")
    return (*flags, "--open-mode=append")  # the two jobs may write to one file


def environment(env: Mapping[str, str], job: int) -> dict[str, str]:
    """Return a task's variables without those that describe its job, its node or its GPUs."""
    kept = {name: value for name, value in env.items() if not _OF_THIS_JOB.fullmatch(name)}
    if re.search(_alone(str(job)), kept.get("TMPDIR", "")):  # the site made it for this job
        del kept["TMPDIR"]
    # A script that adds to a search path would make it longer with every job.
    paths = {name: value.split(":") for name, value in kept.items() if name.endswith("PATH")}
    return kept | {name: ":".join(dict.fromkeys(parts)) for name, parts in paths.items()}


def _fields(shown: str) -> dict[str, str]:
    first, *lines = shown.splitlines()
    fields = {"JobId": first.split()[0].removeprefix("JobId=")}
    for name in re.findall(r"\b(ArrayJobId|HetJobId)=", first.partition(" JobName=")[0]):
        fields[name] = ""
    for line in map(str.strip, lines):
        for pair in [line] if line.partition("=")[0] in _WHOLE_LINES else line.split():
            name, _, value = pair.partition("=")
            fields.setdefault(name, value)
    return fields


def _gres(per_node: str, env: Mapping[str, str]) -> Iterator[str]:
    for each in per_node.split(","):
        resource = re.sub("^gres[:/]", "", each).replace("=", ":")
        is_given = resource.split(":")[0] == "gpu" and "SLURM_GPUS_PER_NODE" in env
        if resource not in _UNSET and not is_given:
            yield resource


def _size(shown: str) -> str:
    """Return a size without a fraction, which scontrol prints and sbatch does not take."""
    found = re.fullmatch(r"(\d+\.\d+)([MGT])", shown)
    return f"{round(float(found[1]) * 1024 ** 'MGT'.index(found[2]))}M" if found else shown


def _pattern(path: str, job: str) -> str:
    """Return the pattern of an output file whose name has the job's id in it."""
    folder, slash, name = path.replace("%", "%%").rpartition("/")
    return folder + slash + re.sub(_alone(job), "%j", name)


def _alone(number: str) -> str:
    return rf"(?<!\d){number}(?!\d)"
