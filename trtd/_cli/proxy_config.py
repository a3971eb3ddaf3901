"""`trtctl proxy-config`."""

import re

import click

from trtd._cli import options, output
from trtd._spec import hostlist

_ADDRESS = re.compile(r"(?:\*?|\w[\w.-]{0,252}|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", re.ASCII)
_USER = re.compile(r"[A-Za-z_][\w.-]{0,31}", re.ASCII)
_LONGEST_HOLD = 3000  # within HAProxy's timeouts of an hour


def _address(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text is not None and not ((match := _ADDRESS.fullmatch(text)) and 0 < int(match[1]) < 65536):
        raise click.BadParameter("Give an address and a port, as in 10.0.0.1:8000 or :8000.")
    return text


def _hosts(_: click.Context, __: click.Parameter, text: str | None) -> list[str]:
    if text is None:
        return []
    try:
        hosts = list(dict.fromkeys(hostlist.expand(text)))
        hostlist.check_members(hosts)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return hosts


def _user(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text is not None and not _USER.fullmatch(text):
        raise click.BadParameter("Give a user's name, such as haproxy.")
    return text


@click.command("proxy-config")
@click.argument("spec")
@click.option(
    "--http",
    required=True,
    callback=_address,
    metavar="ADDRESS:PORT",
    help="Where HTTP clients connect. :PORT means every address.",
)
@click.option("--grpc", callback=_address, metavar="ADDRESS:PORT", help="Likewise for gRPC.")
@click.option(
    "--metrics",
    callback=_address,
    metavar="ADDRESS:PORT",
    help="Where Prometheus gets each replica's own metrics.",
)
@click.option(
    "--hosts",
    callback=_hosts,
    metavar="LIST",
    help="In place of the spec's, such as all nodes of a Slurm partition.",
)
@click.option(
    "--hold",
    type=click.IntRange(0, _LONGEST_HOLD),
    default=0,
    metavar="SECONDS",
    help="Let requests wait this long while no replica serves. Default: about 5.",
)
@click.option(
    "--retry-mib",
    type=click.IntRange(1, 64),
    default=1,
    metavar="N",
    help="The largest request that can be sent again, in MiB. Each request in flight takes that "
    "much memory. Default: 1.",
)
@click.option(
    "--user",
    callback=_user,
    metavar="NAME",
    help="Have an HAProxy that root starts change to this user and group.",
)
@options.as_json
def proxy_config(
    spec: str,
    http: str,
    grpc: str | None,
    metrics: str | None,
    hosts: list[str],
    hold: int,
    retry_mib: int,
    user: str | None,
    as_json: bool,
) -> None:
    """Print HAProxy's whole configuration, which gives clients one address for all replicas.

    It reads only the spec, and holds wherever the replicas move.
    """
    from trtd._api.haproxy import ProxySettings
    from trtd._api.proxy_config import proxy_config as write

    addresses = [each for each in (http, grpc, metrics) if each]
    if len(set(addresses)) < len(addresses):
        raise click.UsageError("Give --http, --grpc and --metrics each a port of its own.")
    settings = ProxySettings(
        http=http, grpc=grpc, metrics=metrics, hold=hold, retry_mib=retry_mib, user=user
    )
    written = write(spec, hosts, settings)
    if as_json:
        output.print_json({"text": written.text, "findings": written.findings})
    else:
        output.print_findings(written.findings, err=True)
        click.echo(written.text, nl=False)
