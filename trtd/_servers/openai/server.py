"""The part of the server interface that is the same for every server of the OpenAI API."""

from abc import abstractmethod
from collections.abc import Mapping

from trtd._aio import Tasks
from trtd._core.view import Endpoints
from trtd._host.process import Process
from trtd._planning.model_facts import Probe, ProbeField
from trtd._servers.huggingface.model import HuggingFaceModel
from trtd._servers.huggingface.options import Options
from trtd._servers.huggingface.server import HuggingFaceServer
from trtd._servers.interface import HeldConnections, Prober
from trtd._servers.openai import drain
from trtd._servers.openai.metrics import MetricNames
from trtd._servers.openai.watcher import OpenAiWatcher
from trtd._servers.snapshot import ModelOutline
from trtd._spec.schema import Spec


class OpenAiServer(HuggingFaceServer[OpenAiWatcher]):
    """A server that takes requests over HTTP on one port.

    Its command must make it finish the requests in flight at SIGTERM, with no limit of its own.
    """

    metric_names: MetricNames
    key_variable = ""  # from which it takes its API key, if it can have one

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

    def watcher(
        self,
        spec: Spec,
        model: HuggingFaceModel | ModelOutline,
        head: str,
        host: str,
        env: Mapping[str, str],
    ) -> OpenAiWatcher:
        return OpenAiWatcher(
            spec, head, host, probe=model.probe, metric_names=self.metric_names, key=self._key(env)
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
