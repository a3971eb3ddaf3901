"""Submits a job's successor, with the job's own script and options. Every function here blocks."""

import contextlib
from collections.abc import Mapping
from typing import Literal

import msgspec

from trtd._findings import TrtdError
from trtd._slurm import chain, queue, sbatch_options
from trtd._slurm.folder import JobFolder
from trtd._spec.reader import read_spec
from trtd._spec.schema import Spec

SCRIPT_SUFFIX = ".sbatch"
_OPTIONS = "sbatch.json"


class _Options(msgspec.Struct, frozen=True, kw_only=True):
    """The options with which the job was submitted."""

    version: Literal[1]
    options: tuple[str, ...]


def prepare(folder: JobFolder, spec: Spec, env: Mapping[str, str]) -> None:
    """Keep the job's script and options, unless that is done.

    It comes first, so that a job which cannot renew itself says so at once, and a time limit that
    is changed for this job later does not pass to all that follow.
    """
    if _OPTIONS not in folder.names():
        options = sbatch_options.options(queue.describe(folder.job), env)
        folder.publish(spec.name + SCRIPT_SUFFIX, queue.batch_script(folder.job))
        folder.publish(_OPTIONS, _Options(version=1, options=options))


def submit(folder: JobFolder, spec: Spec, number: int, env: Mapping[str, str]) -> None:
    """Call sbatch, and publish the outcome as the submission with that number."""
    with contextlib.suppress(TrtdError):  # so that an option which Slurm refuses can be corrected
        spec = read_spec(spec.path)
    name, kept = chain.submission_name(number), folder.read(_OPTIONS, _Options)
    try:
        if kept is None:
            raise OSError(f"{folder.path / _OPTIONS} cannot be read.")
        job = queue.submit(
            *kept.options,
            *(spec.renewal.sbatch_args if spec.renewal else ()),
            "--export=ALL",
            str(folder.path / (spec.name + SCRIPT_SUFFIX)),
            str(spec.source),
            env={
                **sbatch_options.environment(env, folder.job),
                chain.VARIABLE: str(folder.path / name),
            },
        )
    except (OSError, TrtdError) as error:
        folder.publish(name, chain.Submission(version=1, job=None, complaint=str(error)))
        return
    try:
        folder.publish(name, chain.Submission(version=1, job=job))
    finally:
        if folder.read(name, chain.Submission) != chain.Submission(version=1, job=job):
            queue.cancel(job)  # another head came first, or the disk is full
