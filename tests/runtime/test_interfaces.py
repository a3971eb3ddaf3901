"""The interfaces are enough: a survey and a launch work with neither Triton nor MPI.

The server and the launcher are stand-ins, which trtd finds through its registry. The survey, the
keeper and the wrapper are real.
"""

import asyncio
import os
import re
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.host.support import in_loop, is_held_by_pidfd, until
from tests.planning.support import spec
from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._core import actions, events
from trtd._core.targets import ModelSource
from trtd._findings import Finding
from trtd._host import process, programs
from trtd._launchers.interface import RANK_WRAPPER, Launcher, LauncherJob, LauncherProgram
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.model_facts import Needs, Probe, Shape
from trtd._planning.names import Generation
from trtd._planning.planner import plan
from trtd._runtime.launch import Launch
from trtd._runtime.launch_context import LaunchContext
from trtd._servers import rank_settings, registry
from trtd._servers.interface import FatalLine, Installation, RankCommand, Server, VitalProcess
from trtd._servers.snapshot import Contents, ModelOutline, ModelSnapshot
from trtd._spec.schema import HostSettings
from trtd._survey.surveyor import Surveyor

HOST = "127.0.0.2"
# It has one child, shows what it was given, and has a last line at SIGUSR1.
# Its first line is one write: a print may come in parts, and a handler cannot print during it.
SERVER = """
import os, signal, subprocess, time
signal.signal(signal.SIGUSR1, lambda *_: print("[fatal] out of tokens"))
subprocess.Popen(["sleep", "300"])
os.write(1, "up with {CUDA_VISIBLE_DEVICES} {OF_LAUNCHER}\\n".format(**os.environ).encode())
time.sleep(300)
"""


def without_unused_methods(cls):
    """A method that the stand-in lacks returns None, as those with nothing to do would."""
    cls.__abstractmethods__ = frozenset()
    return cls


@without_unused_methods
class StandInServer(Server):
    fatal_lines = (FatalLine(re.compile(rb""), b"[fatal] ", Cause.EXECUTOR_CRASHED),)

    def take_snapshot(self, spec, source=None):
        model = ModelOutline(shape=Shape(kind="other", tp=1), probe=Probe(model="any"))
        contents = Contents("digest", {}, {})
        return ModelSnapshot(
            spec=spec, model=model, contents=contents, needs=Needs(), source=ModelSource()
        )

    def find_program(self, spec):
        return sys.executable

    def ports(self, spec):
        return {}

    def review_installation(self, spec, model, needs, env):
        return Installation()

    def review_shared_memory(self, spec, model, room, *, is_head):
        return ()

    def write_files(self, model, layout, scratch):
        (scratch.folder / "server.py").write_text(SERVER)

    def commands(self, spec, model, layout, host, *, program, scratch, site_variables):
        argv = (program, str(scratch.folder / "server.py"))
        env = rank_settings.environment(spec, layout.placement(host), site_variables)
        return (
            RankCommand(
                rank=0, host=host, argv=argv, env=env, cpus=(), behind_llm_api_launcher=False
            ),
        )

    def find_vital_processes(self, servers, started):
        children = process.children_by_parent().get(servers[0], ())
        return [VitalProcess(0, servers[0], pid, "the engine") for pid in children]

    def watcher(self, spec, model, head, host, env):
        async def watch():
            yield None
            await asyncio.Event().wait()

        return SimpleNamespace(watch=watch, counts_iterations=True, latency=None)

    async def drain(self, spec, server, watcher, tasks, held):
        server.send_signal(signal.SIGINT)
        await server.exited.wait()


@without_unused_methods
class StandInJob(LauncherJob):
    def head_command(self):
        return "/bin/sh", "-c", RANK_WRAPPER

    def environment(self):
        return {**programs.environment(self.spec), "NODE_RANK": "0"}

    def rank_environment(self):
        return {"OF_LAUNCHER": "direct"}

    def restored_variables(self):
        return {}


@without_unused_methods
class StandInLauncher(Launcher):
    title, head_process, remote_process = "The stand-in", "first", "other"
    rank_variable = "NODE_RANK"

    def find_program(self, spec):
        return LauncherProgram("/bin/sh", "1")

    def review_interface(self, spec, program, interface):
        return ()

    def job(self, *place):
        return StandInJob(*place)

    def explain_exit(self, process, how, *, before_ranks):
        return Finding(cause=Cause.LAUNCH_FAILED, message=f"{process} {how}.", remedy="")


def a_child_dies(launch, server):
    server.children()[0].kill()


def it_logs_a_fatal_line(launch, server):
    server.send_signal(signal.SIGUSR1)


def it_is_drained(launch, server):
    launch.perform(actions.DrainRequests())


def the_launcher_ends(launch, server):
    server.parent().terminate()


@pytest.mark.parametrize(
    ("happening", "said"),
    [
        (a_child_dies, "The Python process of the engine on rank 0 was killed by SIGKILL"),
        (it_logs_a_fatal_line, "[fatal] out of tokens"),
        (it_is_drained, "The server of rank 0 was killed by SIGINT"),
        (the_launcher_ends, "The stand-in ended rank 0"),
        (the_launcher_ends, "first was killed by SIGTERM"),
    ],
)
@in_loop
async def test_another_server_is_surveyed_launched_and_watched(
    tmp_path, monkeypatch, happening, said
):
    stack = registry.ServerAndLauncher(StandInServer(), StandInLauncher())
    monkeypatch.setattr(registry, "SERVERS", {"stand-in": stack})
    gpu = f"of-{os.getpid()}"  # its lock holds for the whole machine
    settings = HostSettings(declared_gpus=(gpu,))
    deployment = spec([HOST], path=tmp_path / "m.toml", settings=settings, server="stand-in")
    survey = await Surveyor(deployment, HOST).survey(())
    assert survey.inventory.findings == ()
    context = LaunchContext(
        spec=deployment,
        host=HOST,
        generation=Generation(1, HOST, 1),
        layout=plan({HOST: survey.inventory}, PlacementConstraints()).layout,
        launch_inputs=survey.launch_inputs,
        log_root=tmp_path,
    )
    seen, crashes = [], []

    def of(kind):
        return [each for each in seen if isinstance(each, kind)]

    launch = Launch(context, Tasks(crashes.append), seen.append, lambda _: None)
    try:
        await until(lambda: of(events.Prepared))
        launch.perform(actions.StartLauncher())
        (started,) = await until(lambda: of(events.RankStarted))
        log = launch.log_folder / "rank0.log"
        assert await until(log.read_text) == f"up with {gpu} direct\n"
        server = psutil.Process(started.pid)
        family = [server, *server.children()]
        await until(lambda: is_held_by_pidfd(family[1].pid))
        launch.perform(actions.SetProbing(on=True))
        await until(lambda: of(events.ProgressSeen))
        assert not of(events.Faulted)

        happening(launch, server)

        await until(lambda: any(said in each.finding.message for each in of(events.Faulted)))
    finally:
        launch.perform(actions.Release())
        await until(lambda: of(events.Released))
    assert ([each for each in family if each.is_running()], crashes) == ([], [])
