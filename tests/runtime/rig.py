"""A launch with its real keeper and wrapper, and scripts in the places of mpirun and the server."""

import asyncio
import contextlib
import dataclasses
import functools
import os
from datetime import datetime

from msgspec.structs import replace

from tests import repositories
from tests.host.support import until
from tests.planning import support as plans
from trtd._aio import Tasks
from trtd._core import actions, events
from trtd._launchers.interface import LauncherProgram
from trtd._planning.inventory import Gpu
from trtd._planning.names import Generation
from trtd._runtime import handover
from trtd._runtime.launch import Launch
from trtd._runtime.launch_context import LaunchContext, Supervision
from trtd._spec.reader import read_spec
from trtd._survey import snapshots
from trtd._survey.surveyor import LaunchInputs, Programs

HOST = "127.0.0.2"
SECRET = "hunter2-hunter2"
# mpirun's last three words are the wrapper's command.
MPIRUN = '#!/bin/sh\nshift $(($# - 3))\nOMPI_COMM_WORLD_RANK=0 exec "$@"\n'
IDLE = "exec sleep 300"


class Rig:
    def __init__(self, folder, port_base):
        self.folder, self.events, self.crashes = folder, [], []
        self.tasks, self.launch = Tasks(self.crashes.append), None
        repository = repositories.engine_repository(folder, tp=1)
        (folder / "test.toml").write_text(
            f'model_repository = "{repository}"\nhosts = ["{HOST}"]\nport_base = {port_base}\n'
            f'declared_gpus = ["launch{port_base}"]\nenv.STORE_KEY = "key-in-the-spec"\n'
        )
        spec = read_spec(folder / "test.toml")
        snapshot = snapshots.read(spec)
        layout = plans.planned(snapshot.model.shape, [1]).layout
        placement = replace(
            layout.placements[0],
            host=HOST,
            interface=None,
            gpus=(Gpu(id=f"launch{port_base}", index=0),),
        )
        programs = Programs(
            str(folder / "server"), LauncherProgram(self.script("mpirun", MPIRUN), "4.1")
        )
        self.context = LaunchContext(
            spec=spec,
            host=HOST,
            generation=Generation(number=1, head=HOST, incarnation=1),
            layout=replace(layout, placements=(placement,)),
            launch_inputs=LaunchInputs(snapshot, programs, {"TOKEN": SECRET}),
            log_root=folder / "logs",
        )
        self.log = folder / "logs/g1/rank0.log"

    def script(self, name, text):
        (path := self.folder / name).write_text(text)
        path.chmod(0o755)
        return str(path)

    def prepare(self):
        self.launch = Launch(self.context, self.tasks, self.events.append, lambda _: None)

    async def start(self, server=IDLE):
        """Returns the pid of the server, which is this line of shell."""
        self.script("server", f"#!/bin/sh\n{server}\n")
        self.prepare()
        await self.event(events.Prepared)
        self.launch.perform(actions.StartLauncher())
        return (await self.event(events.RankStarted)).pid

    @contextlib.contextmanager
    def supervised(self):
        """Let this process stand for the supervisor, which ends with the block."""
        lifeline, written = os.pipe()
        supervisor = Supervision(pid=os.getpid(), lifeline=lifeline, run_folder=self.folder)
        self.context = dataclasses.replace(self.context, supervisor=supervisor)
        try:
            yield
        finally:
            os.close(written)
            os.close(lifeline)

    async def find(self):
        return await handover.find(self.context.spec, HOST, self.context.generation, self.folder)

    async def lose_daemon(self):
        await end_daemon(self.launch, self.tasks)
        self.launch = None
        self.events.clear()

    async def attach(self):
        """Be the successor, which knows only the generation."""
        kept = await self.find()
        self.launch = Launch(kept.context, self.tasks, self.events.append, lambda _: None, kept)

    def seen(self, kind):
        return [each for each in self.events if isinstance(each, kind)]

    async def event(self, kind):
        return (await until(lambda: self.seen(kind)))[0]

    async def release(self):
        if self.launch and not self.seen(events.Released):
            self.launch.perform(actions.Release())
            await self.event(events.Released)

    def log_fatal(self, error):
        with self.log.open("a") as log:
            time = f"{datetime.now():%m/%d/%Y-%H:%M:%S}"
            log.write(f"[{time}] [TRT-LLM] [E] Error in event loop: {error}\n")


async def end_daemon(launch, tasks):
    """Do to a launch what the end of its daemon does."""
    await tasks.cancel()
    await launch._tasks.cancel()
    for each in (launch._ranks, launch._held, launch._keeper):
        each.close()


def released(test):
    """Run the test in a loop, and then release its launch, which must leave no file."""

    async def run(rig, **arguments):
        try:
            await test(rig=rig, **arguments)
        finally:
            await rig.release()
        assert not rig.context.scratch.folder.exists()

    return functools.wraps(test)(lambda **arguments: asyncio.run(run(**arguments)))
