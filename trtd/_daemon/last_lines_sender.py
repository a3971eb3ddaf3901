"""Sends a host's newest lines to two other hosts, since none can be had once it has died."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from trtd._aio import in_thread
from trtd._daemon import last_lines, protocol
from trtd._daemon.log_file import LogFile
from trtd._daemon.shell import Shell
from trtd._planning.names import Generation
from trtd._runtime import logs
from trtd._spec import redaction
from trtd._words import printable

_INTERVAL = 1.0
_PEER_SECONDS = 1.0
_RECEIVERS = 2
_RANK_LINES = 10
_TAIL_BYTES = 16 << 10
_LINE_LENGTH = 300

_Sent = dict[tuple[str, Generation], tuple[str, ...]]  # by the host that has them


async def run(shell: Shell, own_log: LogFile) -> None:
    """Send the lines of each generation that runs here, whenever they have changed."""
    sent: _Sent = {}
    while True:
        await asyncio.sleep(_INTERVAL)
        launches = shell.launches()
        receivers = _receivers(shell) if launches else []
        due: _Sent = {}
        for launch in launches if receivers else ():
            context = launch.context
            secrets = context.secrets
            read = partial(_lines, launch.log_folder, context.placement.ranks, secrets)
            lines = await in_thread(partial(read, tuple(own_log.recent)))
            due |= {(host, context.generation): lines for host in receivers}
        sent = {key: lines for key, lines in sent.items() if due.get(key) == lines}
        news = (key for key in due if key not in sent)
        await asyncio.gather(*(_send(shell, *key, due[key], sent) for key in news))


async def _send(
    shell: Shell, host: str, generation: Generation, lines: tuple[str, ...], sent: _Sent
) -> None:
    own = protocol.LastLines(host=shell.host, generation=generation, at=time.time(), lines=lines)
    with contextlib.suppress(OSError):
        await shell.ask(host, protocol.KeepLastLines(own), _PEER_SECONDS)
        sent[host, generation] = lines  # also after a refusal, which would only be repeated


def _receivers(shell: Shell) -> list[str]:
    view = shell.node.member.view
    absent = {each.host for each in view.members if not each.answers} if view else set()
    others = last_lines.after(shell.host, list(shell.spec.hosts))
    return [host for host in others if host not in absent][:_RECEIVERS]


def _lines(
    folder: Path, ranks: range, secrets: Mapping[str, str], of_daemon: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the daemon's last lines, and those of the rank that wrote last. It blocks."""
    lines = [f"trtd: {line}" for line in of_daemon]
    with contextlib.suppress(OSError):
        paths = {rank: logs.path_of(folder, logs.rank_log(rank)) for rank in ranks}
        rank = max(ranks, key=lambda each: os.path.getmtime(paths[each]))
        of_rank = logs.whole_tail(paths[rank], _TAIL_BYTES).splitlines()
        lines += (f"rank {rank}: {line}" for line in of_rank)
        del lines[len(of_daemon) : max(len(lines) - _RANK_LINES, 0)]
    return tuple(printable(redaction.scrub(line, secrets))[:_LINE_LENGTH] for line in lines)
