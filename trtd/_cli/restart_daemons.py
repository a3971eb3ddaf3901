"""`trtctl restart-daemon`."""

import sys

import click

from trtd._api import daemons
from trtd._api.restart_daemons import restart_daemons
from trtd._cli import options, output
from trtd._spec.hostlist import fold


@click.command("restart-daemon")
@options.spec_or_job
@options.timeout
@options.as_json
def restart_daemon(spec: daemons.Deployment, timeout: float | None, as_json: bool) -> None:
    """Restart every member's daemon from the code now installed, while the ranks serve on.

    It goes host by host, and the head is last. If the installed trtd does not take over on a
    host, the old one runs on there, the other hosts are left as they are, and it exits 1.
    """
    report = restart_daemons(daemons.connect(spec), timeout, output.narrator(as_json))
    if as_json:
        output.print_json(report)
    else:
        output.print_findings(report.findings, err=True)
        if untouched := [each.host for each in report.members if each.result == "untouched"]:
            output.say(f"Not restarted: {fold(sorted(untouched))}.", err=True)
    sys.exit(0 if report.succeeded else 1)
