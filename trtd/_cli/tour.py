"""What `trtctl demo` prints and does: the plan, the start, a recovery and an update."""

import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.progress import Progress

from trtd._api import daemons, waiting
from trtd._api.haproxy import ProxySettings
from trtd._api.incidents import fetch_one
from trtd._api.plan import preview
from trtd._api.polling import POLL_SECONDS
from trtd._api.proxy_config import proxy_config
from trtd._api.reload import ReloadFollower
from trtd._causes import Cause
from trtd._cli import incidents, output, plan, reload, status
from trtd._cli.interruption import Interruption
from trtd._daemon.protocol import Status
from trtd._demo.client import SteadyClient, stream_answer
from trtd._demo.cluster import Cluster, find_haproxy
from trtd._findings import ConditionError, TrtdError, by_importance, refusal
from trtd._words import count, one_line

if TYPE_CHECKING:
    from trtd._demo.reference.source import WeightsSource

_QUESTION = "What is the capital of France, and what is it known for?"
_TOKENS = 48
_CLIENT_TOKENS = 4
_WATCH_SECONDS = 0.25


def run(
    cluster: Cluster, interruption: Interruption, *, tiny: bool, model: str | None, tour: bool
) -> None:
    source = weights(tiny=tiny, model=model, fall_back=model is None)
    output.print_findings(cluster.lay_out(build(source, cluster.folder, cluster.ranks)))
    spec = str(cluster.spec_path)
    _heading("The plan")
    output.print_lines(plan.lines(preview(spec, None)))
    _heading(f"Starting trtd on {len(cluster.hosts)} of this machine's loopback addresses")
    interruption.defer()
    cluster.start()
    serving = _until_serving(cluster, interruption, after=0, fail_fast=tour)
    _heading(f"$ trtctl status {shlex.quote(spec)}")
    output.print_lines(status.lines(serving))
    proxy = _start_proxy(cluster) if cluster.replicas else None
    if tour:
        _tour(cluster, interruption, serving, proxy, is_tiny=source.name == "tiny")
    else:
        _stay_up(cluster, interruption, serving, proxy)


def weights(*, tiny: bool, model: str | None, fall_back: bool) -> "WeightsSource":
    from trtd._demo.reference import weights

    if tiny and model:
        raise click.UsageError("Choose either --tiny or --model.")
    if not tiny:
        output.say(
            f"Fetching {model or weights.DEFAULT_MODEL}, unless it is here already.", err=True
        )
        try:
            return weights.pretrained(model or weights.DEFAULT_MODEL)
        except ConditionError as error:
            if not fall_back:
                raise
            output.say(f"{error} The tiny weights stand in, which write made-up words.", err=True)
    return weights.tiny()


def build(source: "WeightsSource", folder: Path, ranks: int) -> Path:
    from trtd._demo.reference import repository

    tp, pp = repository.parallelism(source, ranks)
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task(f"Splitting the weights for TP {tp} x PP {pp}", total=ranks)
        return repository.build(
            source, folder, tp=tp, pp=pp, on_rank=lambda _: progress.advance(task)
        )


def _start_proxy(cluster: Cluster) -> str | None:
    """Put HAProxy in front of the replicas, and return its address. None if it is not installed."""
    if (program := find_haproxy()) is None:
        output.say("HAProxy is not installed, so clients have to choose a replica.", err=True)
        return None
    spec, address = str(cluster.spec_path), cluster.proxy_address
    _heading(f"$ trtctl proxy-config {shlex.quote(spec)} --http {address} > haproxy.cfg")
    cluster.start_haproxy(program, proxy_config(spec, (), ProxySettings(http=address)).text)
    output.say(f"HAProxy runs with that, at {address}.")
    return address


def _tour(
    cluster: Cluster,
    interruption: Interruption,
    serving: Status,
    proxy: str | None,
    *,
    is_tiny: bool,
) -> None:
    from trtd._demo.reference.weights import chat_prompt

    prompt = "Once upon a time" if is_tiny else chat_prompt(_QUESTION)
    _heading("The tiny model's made-up words" if is_tiny else _QUESTION)
    before = _stream(serving, prompt, interruption)

    victim = serving.ranks[-1]
    whose = " of replica 1" if cluster.replicas else ""
    _heading(f"Killing rank {victim.rank}{whose} on {victim.host} with SIGKILL")
    cluster.kill_rank(victim.pid or 0)
    serving = _until_serving(cluster, interruption, after=serving.generation, fail_fast=True)
    _heading("$ trtctl incidents show")
    output.print_lines(incidents.lines(fetch_one(serving.spec, None), last_lines=False))
    _heading("The same question again")
    if _stream(serving, prompt, interruption) != before:
        raise refusal(
            Cause.DEMO_ANSWER_CHANGED, "The answer is not the same.", "Please report this."
        )

    client = (
        _roll_update(cluster, interruption, serving, proxy, prompt) if cluster.replicas else None
    )

    _heading("That was the tour")
    output.say(f"To keep a cluster up until Ctrl-C, run: {_trtctl()} demo --dir /tmp/trtd-demo")
    output.say("For real hosts, see docs/systemd.md.")
    if client:
        output.print_findings(
            (each.as_warning() for each in by_importance(client.failures)), err=True
        )
        failed = count(len(client.failures), "failed request")
        _heading(f"The client counted {failed} during the update, out of {client.requests}.")


def _roll_update(
    cluster: Cluster, interruption: Interruption, serving: Status, proxy: str | None, prompt: str
) -> SteadyClient:
    """Reload with a new version while a client asks, and return that client."""

    def endpoint() -> str:
        return proxy or daemons.statuses(serving.spec)[0].endpoints.http or "nowhere"

    def say(sentence: str) -> None:
        interruption.sleep(0)
        output.say(sentence)

    route = "through HAProxy" if proxy else "a replica that the status names"
    _heading(f"An update, while a client asks {route} with no pause and no retry")
    output.say(f"The spec now points to {cluster.write_update()}.")
    expected = "".join(stream_answer(endpoint(), prompt, _CLIENT_TOKENS))
    _heading("$ trtctl reload")
    with SteadyClient(endpoint, prompt, _CLIENT_TOKENS, expected) as client:
        daemon = daemons.connect(serving.spec)
        report = ReloadFollower(daemon, None, say=say, warn=output.print_findings).run()
    if not report.succeeded:
        raise TrtdError(*report.findings)
    reload.tell(report, has_replicas=True)
    return client


def _stay_up(
    cluster: Cluster, interruption: Interruption, serving: Status, proxy: str | None
) -> None:
    spec = shlex.quote(serving.spec)
    body = """'{"text_input": "Once upon a time", "max_tokens": 20}'"""
    _heading("The cluster stays up until Ctrl-C. In another terminal, try:")
    output.say(f"  curl {proxy or serving.endpoints.http}/v2/models/ensemble/generate -d {body}")
    output.say(f"  kill -KILL {serving.ranks[-1].pid}    # rank {serving.ranks[-1].rank}")
    output.say(f"  {_trtctl()} status {spec}")
    output.say(f"  {_trtctl()} incidents {spec}")
    output.say()
    said = serving.summary
    while True:
        interruption.sleep(_WATCH_SECONDS)
        for host, code in cluster.newly_ended():
            again = f"trtd run {spec} --host {host}"
            output.say(f"trtd on {host} has ended with status {code}. To start it again: {again}")
        if (summary := daemons.statuses(serving.spec)[0].summary) != said:
            output.say(f"{time.strftime('%T')} {(said := summary)}")


def _until_serving(
    cluster: Cluster, interruption: Interruption, *, after: int, fail_fast: bool
) -> Status:
    said = ""
    while True:
        ended = cluster.newly_ended()
        seen = daemons.statuses(str(cluster.spec_path))[0]
        if waiting.serves(seen, after=after, of_replica=1):
            output.say(seen.summary)
            return seen
        is_backing_off = any(each.state == "backoff" for each in seen.every_replica)
        if any(code > 0 for _, code in ended) or (fail_fast and (ended or is_backing_off)):
            if is_backing_off or seen.state in ("refused", "failed"):
                raise TrtdError(*seen.findings)
            raise refusal(
                Cause.DEMO_FAILED, "A member has ended.", f"Read {cluster.log_of(ended[0][0])}."
            )
        if seen.coordinator and not waiting.serves(seen) and seen.summary != said:
            output.say(said := seen.summary)
        interruption.sleep(POLL_SECONDS / 2)


def _stream(serving: Status, prompt: str, interruption: Interruption) -> str:
    answer = ""
    for piece in stream_answer(serving.endpoints.http or "", prompt, _TOKENS):
        click.echo("\n".join(map(one_line, piece.split("\n"))), nl=False)
        answer += piece
        interruption.sleep(0)
    click.echo()
    return answer


def _heading(text: str) -> None:
    click.echo()
    click.secho(one_line(text), bold=True)


def _trtctl() -> str:
    return shlex.quote(sys.argv[0]) if Path(sys.argv[0]).name == "trtctl" else "trtctl"
