"""`trtctl reload` and `trtctl rollback`."""

import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

import click

from trtd._api import daemons
from trtd._api.polling import silent
from trtd._api.reload import ReloadFollower, ReloadReport
from trtd._cli import options, output
from trtd._core.persistent_state import ReloadResult
from trtd._findings import TrtdError, errors

_SENTENCES: dict[ReloadResult, str] = {
    "unchanged": "Nothing has changed.",
    "applied": "The change is in effect, and needed no relaunch.",
    "switched": "The new revision serves.",
    "refused": "The reload was refused, and nothing was changed.",
    "rolled-back": "The new revision failed, and the old one serves again.",
    "failed": "The reload has not led to a model that serves.",
}
_OF_A_ROLLBACK: dict[ReloadResult, str] = {
    "switched": "The earlier revision serves again, and stays until a reload.",
    "refused": "The rollback was refused, and nothing was changed.",
    "rolled-back": "The earlier revision failed, so the later one serves again.",
    "failed": "The rollback has not led to a model that serves.",
}
_OF_A_DRY_RUN: dict[ReloadResult, str] = {
    "unchanged": "A reload would change nothing.",
    "applied": "A reload would put the change into effect, with no relaunch.",
    "switched": "A reload would stop the ranks and launch the model anew.",
    "refused": "A reload would be refused.",
}
# What is said in place of those with replicas, of which some may serve on after a failure.
_WITH_REPLICAS = {
    _SENTENCES["applied"]: "The change is in effect, and no replica was launched anew.",
    _SENTENCES["rolled-back"]: "The new revision failed, and the rollout has gone back.",
    _SENTENCES["failed"]: "The reload has not succeeded. `trtctl status` shows what serves.",
    _OF_A_ROLLBACK["failed"]: "The rollback has not succeeded. `trtctl status` shows what serves.",
    _OF_A_DRY_RUN["switched"]: "A reload would replace the replicas, one at a time.",
}


@click.command()
@options.spec_or_job
@options.timeout
@click.option(
    "--dry-run", is_flag=True, help="Check, say what a reload would do, and change nothing."
)
@options.as_json
def reload(spec: daemons.Deployment, timeout: float | None, dry_run: bool, as_json: bool) -> None:
    """Take up a changed model, spec or key, on all hosts.

    Every host checks the change while the old revision serves. A new revision is launched once,
    and if it gives no token the old one comes back. A change of hosts, timeouts or key needs no
    relaunch. Replicas are replaced one at a time, and it returns when that rollout has ended.
    Run it on one host. It exits 1 unless the change is in effect.
    """
    if dry_run:
        _run(spec, timeout, as_json, ReloadFollower.run_dry, _OF_A_DRY_RUN)
    else:
        _run(spec, timeout, as_json, ReloadFollower.run, _SENTENCES)


@click.command()
@options.spec_or_job
@options.timeout
@options.as_json
def rollback(spec: daemons.Deployment, timeout: float | None, as_json: bool) -> None:
    """Go back to the revision that served before this one, on all hosts.

    Every host checks it first, while the present one serves. It then stays, whatever the spec
    says and even if all daemons restart, until a reload. It exits 1 unless that revision serves.
    """
    _run(spec, timeout, as_json, lambda each: each.run(rollback=True), _OF_A_ROLLBACK)


def _run(
    spec: daemons.Deployment,
    timeout: float | None,
    as_json: bool,
    run: Callable[[ReloadFollower], ReloadReport],
    sentences: Mapping[ReloadResult, str],
) -> NoReturn:
    has_replicas = False
    try:
        daemon = daemons.connect(spec)
        has_replicas = bool(daemon.status.wanted_replicas)
        say, warn = (silent, silent) if as_json else (output.say, output.warn)
        report = run(ReloadFollower(daemon, timeout, say=say, warn=warn))
    except TrtdError as error:
        if not as_json:
            raise  # it has lost sight of the reload, and cannot say how that ended
        report = ReloadReport("failed", error.findings)
    if as_json:
        output.print_json(report)
    else:
        tell(report, sentences, has_replicas=has_replicas)
    sys.exit(0 if report.succeeded else 1)


def tell(
    report: ReloadReport, sentences: Mapping[ReloadResult, str] = _SENTENCES, *, has_replicas: bool
) -> None:
    """Print a report's errors, and the sentence for its result."""
    output.print_findings(errors(report.findings), err=True)
    sentence = sentences[report.result]
    output.say(
        _WITH_REPLICAS.get(sentence, sentence) if has_replicas else sentence,
        err=not report.succeeded,
    )
