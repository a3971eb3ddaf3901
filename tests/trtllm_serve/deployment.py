"""Real daemons and the real mpirun on loopback, with stand-ins for trtllm-serve and its nodes."""

import json
import os
import types

from tests import stand_ins
from tests.cluster.loopback import BIN, PROMPT, Deployment
from tests.gateway.support import client_of
from tests.stand_ins.openai_http import HttpSwitches
from tests.trtllm_serve import support

_NO_TRITON = types.SimpleNamespace(server=None, args=None, env={})


class TrtllmServeDeployment(Deployment):
    """Two hosts that serve a saved model. `switches` breaks its ranks, and `http` its server."""

    def __init__(self, folder, model, version, *, runtime, **keys):
        self.switches = stand_ins.Switches(model.parent / "switches")
        self.http = HttpSwitches(model.parent / "http-switches")
        self._env = support.install(folder / "site", version)
        self._env["PATH"] = f"{BIN}:{os.environ['PATH']}"
        super().__init__(folder, _NO_TRITON, model, size=2, runtime=runtime, **keys)

    def write_spec(self, *, env=None, **keys):
        own = {
            **dict.fromkeys(("model_repository", "tritonserver")),
            "server": "trtllm-serve",
            "model": str(self.repository),
            "tensor_parallel": 2,
            "trtllm_serve": str(support.STAND_IN),
            **stand_ins.LLM_API_KEYS,
        }
        super().write_spec(env=self._env | (env or {}), **own | keys)

    def client(self, status):
        return client_of(status["endpoints"]["url"])

    def ask(self, status, prompt=PROMPT, max_tokens=16):
        with self.client(status) as client:
            answer = client.chat.completions.create(
                model=status["endpoints"]["model_name"],
                messages=[{"role": "user", "content": prompt}],
                max_tokens=max_tokens,
            )
        return answer.choices[0].message.content

    def accept(self, *options):
        return json.loads(
            self.attempt("accept", self.spec, "--json", "--report=/dev/null", *options).stdout
        )
