"""The `trtctl` command."""

import atexit
import gc

import click

from trtd._cli.group import HELP_OPTIONS, Group, LazyCommands

_COMMANDS = {
    "accept": "accept:accept",
    "bundle": "bundle:bundle",
    "check": "check:check_command",
    "completion": "completion:completion",
    "demo": "demo:demo",
    "demo-model": "demo:demo_model",
    "drain": "maintenance:drain",
    "explain": "explain:explain",
    "files": "setup:files",
    "gateway": "gateway:gateway",
    "incidents": "incidents:group",
    "init": "setup:init",
    "install": "setup:install",
    "keygen": "setup:keygen",
    "logs": "logs:logs",
    "plan": "plan:plan",
    "proxy-config": "proxy_config:proxy_config",
    "quarantine": "maintenance:quarantine",
    "reload": "reload:reload",
    "restart": "restart:restart_command",
    "restart-daemon": "restart_daemons:restart_daemon",
    "resume": "maintenance:resume",
    "retry": "restart:retry",
    "rollback": "reload:rollback",
    "status": "status:status",
    "stop": "stop:stop_command",
    "wait": "status:wait",
}

atexit.register(gc.freeze)  # or Python spends a fifth of a short command on collecting its modules


@click.group("trtctl", cls=Group, commands=LazyCommands(_COMMANDS), context_settings=HELP_OPTIONS)
@click.version_option(package_name="trtd")
def main() -> None:
    """Look at and operate trtd's deployments, from their hosts or wherever the key is.

    SPEC is a path, or a NAME for /etc/trtd/NAME.toml. It may be left out where only one
    deployment runs.
    """


if __name__ == "__main__":
    main(prog_name="trtctl")
