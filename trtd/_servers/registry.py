"""Which server and which launcher a spec gets.

To add a server, implement `interface.Server` in a package beside `triton`, and list it here with
the launcher that starts its processes. Only `trtctl init`, the gateway, the collective test and
the demo import such a package directly.
"""

from typing import Any, NamedTuple

from trtd._causes import Cause
from trtd._findings import refusal
from trtd._launchers.direct.launcher import Direct
from trtd._launchers.interface import Launcher
from trtd._launchers.mpirun.launcher import Mpirun
from trtd._servers.interface import Server
from trtd._servers.triton.server import TritonServer
from trtd._servers.trtllm_serve.server import TrtllmServeServer
from trtd._servers.vllm.server import VllmServer
from trtd._spec.schema import Spec
from trtd._words import alternatives


class ServerAndLauncher(NamedTuple):
    """A server, with the launcher that starts it."""

    server: Server[Any, Any]
    launcher: Launcher


SERVERS = {
    "triton": ServerAndLauncher(TritonServer(), Mpirun()),
    "trtllm-serve": ServerAndLauncher(TrtllmServeServer(), Mpirun()),
    "vllm": ServerAndLauncher(VllmServer(), Direct(VllmServer.address_variable)),
}


def server_for(spec: Spec) -> Server[Any, Any]:
    return _entry_for(spec).server


def launcher_for(spec: Spec) -> Launcher:
    return _entry_for(spec).launcher


def _entry_for(spec: Spec) -> ServerAndLauncher:
    if spec.server not in SERVERS:
        message = f"This release of trtd cannot run the server {spec.server}."
        remedy = f"Set `server` to {alternatives(list(SERVERS))}, or upgrade trtd."
        raise refusal(Cause.SPEC_INVALID, message, remedy, spec.openai.where("server"))
    return SERVERS[spec.server]
