"""The `trtctl` command."""

import atexit
import gc

import click

from trtd._cli import (
    accept,
    bundle,
    check,
    completion,
    demo,
    explain,
    gateway,
    incidents,
    logs,
    operate,
    plan,
    proxy_config,
    reload,
    restart_daemons,
    setup,
    status,
)
from trtd._cli.group import HELP_OPTIONS, Group

_COMMANDS = [
    *(setup.files, setup.install, setup.init, setup.keygen, completion.completion),
    *(check.check_command, plan.plan, accept.accept, demo.demo, demo.demo_model),
    *(status.status, status.wait, logs.logs, incidents.group, explain.explain, bundle.bundle),
    *(reload.reload, reload.rollback, operate.restart, operate.retry, operate.stop),
    *(operate.drain, operate.resume, operate.quarantine, gateway.gateway),
    *(proxy_config.proxy_config, restart_daemons.restart_daemon),
]

atexit.register(gc.freeze)  # or Python spends a fifth of a short command on collecting its modules


@click.group("trtctl", cls=Group, commands=_COMMANDS, context_settings=HELP_OPTIONS)
@click.version_option(package_name="trtd")
def main() -> None:
    """Look at and operate trtd's deployments, from their hosts or wherever the key is.

    SPEC is a path, or a NAME for /etc/trtd/NAME.toml. It may be left out where only one
    deployment runs.
    """


if __name__ == "__main__":
    main(prog_name="trtctl")
