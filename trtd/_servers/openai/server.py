"""The part of the server interface that is the same for every server of the OpenAI API."""

import asyncio
import contextlib
from abc import abstractmethod
from collections.abc import Callable, Mapping

from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._core.view import Endpoints
from trtd._findings import Finding
from trtd._host import ports
from trtd._host.process import Process
from trtd._planning.model_facts import Probe, ProbeField
from trtd._servers.huggingface.model import HuggingFaceModel
from trtd._servers.huggingface.options import Options
from trtd._servers.huggingface.server import HuggingFaceServer
from trtd._servers.interface import HeldConnections, Prober
from trtd._servers.openai import drain
from trtd._servers.openai.evidence import Evidence
from trtd._servers.openai.watcher import OpenAiWatcher
from trtd._servers.snapshot import ModelOutline
from trtd._spec.addresses import listen_address
from trtd._spec.schema import Spec

# In seconds. The kernel keeps a closed connection for a minute in each of two states.
_LONGEST_PORT_WAIT = 125.0
_PORT_INTERVAL = 0.25


class OpenAiServer(HuggingFaceServer[OpenAiWatcher]):
    """A server that takes requests over HTTP on one port.

    Its command must make it finish the requests in flight at SIGTERM, with no limit of its own.
    """

    evidence: Evidence
    key_variable = ""  # from which it takes its API key, if it can have one
    reuses_address = True  # whether it binds its port with SO_REUSEADDR

    @abstractmethod
    def probe_fields(self, spec: Spec, options: Options) -> Mapping[str, ProbeField]:
        """Return what a request for one token needs besides its model, prompt and `max_tokens`."""

    def probe_for(self, spec: Spec, options: Options) -> Probe:
        return Probe(
            model=spec.openai.model_name,
            server=spec.server,
            fields=tuple(self.probe_fields(spec, options).items()),
            key_variable=self.key_variable,
        )

    def ports(self, spec: Spec) -> Mapping[int, str]:
        return {spec.ports.http: "HTTP"}

    async def wait_for_ports(self, spec: Spec, host: str, tell: Callable[[Finding], None]) -> None:
        """Wait out the last generation's connections. If the port stays taken, the server says."""
        address, port = listen_address(spec, host), spec.ports.http
        if self.reuses_address or ports.is_unused(port, address):
            return
        tell(
            Finding(
                cause=Cause.PORT_IN_USE,
                severity="note",
                message=f"The launch waits for port {port}. The last server's closed connections "
                f"hold it for about a minute, and this {spec.server} cannot bind it meanwhile.",
                remedy="Wait. A newer release needs no such pause.",
            )
        )
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(_until_unused(address, port), _LONGEST_PORT_WAIT)

    def watcher(
        self,
        spec: Spec,
        model: HuggingFaceModel | ModelOutline,
        head: str,
        host: str,
        env: Mapping[str, str],
    ) -> OpenAiWatcher:
        return OpenAiWatcher(
            spec, head, host, probe=model.probe, evidence=self.evidence, key=self._key(env)
        )

    def prober(self, endpoints: Endpoints, env: Mapping[str, str]) -> Prober:
        from trtd._servers.openai.client import HttpProber  # most commands never need aiohttp

        address, _, port = (endpoints.http or "").rpartition(":")
        return HttpProber(address, int(port), self._key(env))

    async def drain(
        self,
        spec: Spec,
        server: Process,
        watcher: OpenAiWatcher,
        tasks: Tasks,
        held: HeldConnections,
    ) -> None:
        await drain.drain(server, watcher)

    def _key(self, env: Mapping[str, str]) -> str:
        return env.get(self.key_variable, "")


async def _until_unused(address: str, port: int) -> None:
    while not ports.is_unused(port, address):  # noqa: ASYNC110 - the kernel gives no notice
        await asyncio.sleep(_PORT_INTERVAL)
