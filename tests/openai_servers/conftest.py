"""The stand-ins' HTTP side as a lone process, under the real watcher with shorter intervals."""

import asyncio
import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest

from tests import stand_ins
from tests.host.support import until
from tests.hosts.waiting import TIMEOUT
from tests.planning import support
from tests.stand_ins.openai_http import HttpSwitches
from trtd._aio import with_timeout
from trtd._servers import probe_rules, watching
from trtd._servers.huggingface.options import Options
from trtd._servers.openai import progress
from trtd._servers.openai.metrics import MetricNames
from trtd._servers.openai.server import OpenAiServer
from trtd._spec.schema import OpenAiKeys, Ports

HOST = "127.0.0.2"
KEY_VARIABLE = "STAND_IN_API_KEY"
_PROGRAM = Path(stand_ins.__file__).with_name("lone_openai_server.py")
_INTERVAL = 0.04


class LoneServer(OpenAiServer):
    metric_names = MetricNames(
        route="/counters",
        tokens=("tokens_total",),
        answers=("answers_total",),
        requests=("requests",),
    )
    key_variable = KEY_VARIABLE

    def probe_fields(self, spec, options):
        return {"user": "probe"}


LoneServer.__abstractmethods__ = frozenset()  # nothing here reads a model or launches one


def spec_with(port):
    keys = OpenAiKeys(model="/models/chat", model_name="chat")
    ports = replace(Ports.from_base(), http=port)
    return support.spec([HOST], server="vllm", openai=keys, ports=ports)


class Scene:
    """One stand-in process, with the signs that its watcher has given."""

    def __init__(self, process, switches):
        self.process, self.switches = process, switches
        self.spec = spec_with(int(process.stdout.readline()))
        self.url = f"http://{HOST}:{self.spec.ports.http}"
        self.server = LoneServer()
        self.probe = self.server.probe_for(self.spec, Options())
        self.signs, self.watcher, self._tasks = [], None, []

    def run(self, test, *, env=None, host=HOST):
        model = SimpleNamespace(probe=self.probe)
        self.watcher = self.server.watcher(self.spec, model, HOST, host, env or {})

        async def running():
            async with aiohttp.ClientSession() as self.session:
                try:
                    await with_timeout(test(), 2 * TIMEOUT)
                finally:
                    for task in self._tasks:
                        task.cancel()
                    ends = await asyncio.gather(*self._tasks, return_exceptions=True)
            assert [end for end in ends if isinstance(end, Exception)] == []

        asyncio.run(running())

    def start(self, work):
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    def watch(self):
        async def watching():
            async for sign in self.watcher.watch():
                self.signs.append(sign)

        return self.start(watching())

    async def more_signs(self, number):
        """Return the next signs."""
        start = len(self.signs)
        await until(lambda: len(self.signs) >= start + number, f"{number} more signs")
        return self.signs[start : start + number]

    def probes(self):
        return [each for each in self.switches.requests() if each["body"].get("user") == "probe"]

    async def more_probes(self, number):
        wanted = len(self.probes()) + number
        await until(lambda: len(self.probes()) >= wanted, f"{number} more probes")

    async def complete(self, tokens, *, stream=False):
        body = {"model": "chat", "prompt": "Count", "max_tokens": tokens, "stream": stream}
        async with self.session.post(f"{self.url}/v1/completions", json=body) as response:
            return await response.text()

    async def get(self, route):
        async with self.session.get(self.url + route) as response:
            await response.read()
            return response.status

    async def with_requests(self, number):
        """Wait until so many clients' requests have arrived."""
        await until(lambda: len(self.switches.requests()) - len(self.probes()) >= number, "clients")


@pytest.fixture
def scene(tmp_path, monkeypatch):
    """`scene(*habits, key="")` starts the stand-in."""
    for module in (watching, progress):
        monkeypatch.setattr(module, "PROBE_INTERVAL", _INTERVAL)
    monkeypatch.setattr(probe_rules, "OVERDUE", 2 * _INTERVAL)
    monkeypatch.setattr(watching, "_SAMPLE_WAIT", TIMEOUT)
    with contextlib.ExitStack() as stack:

        def start(*habits, key=""):
            switches = HttpSwitches(tmp_path / "switches")
            command = [sys.executable, "-S", _PROGRAM, HOST, switches.folder, *habits]
            env = {**os.environ, KEY_VARIABLE: key}
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, env=env)
            )
            stack.callback(process.kill)
            return Scene(process, switches)

        yield start
