"""A successor's first work: it attaches to the ranks, and repeats unfinished actions."""

import contextlib
import dataclasses
from functools import partial

from trtd._aio import Tasks
from trtd._core import actions, events
from trtd._core.checkpoint import resuming
from trtd._daemon import staging
from trtd._daemon.shell import Shell
from trtd._findings import TrtdError


async def resume(shell: Shell, tasks: Tasks) -> None:
    """Carry on from the last daemon's checkpoint, if there is one. Call it before `Shell.start`."""
    if (inheritance := shell.checkpointer.inheritance) is None:
        shell.has_resumed.set()
        return
    lost = await _attach(shell)
    shell.save()
    tasks.supervise(shell.listen)
    tasks.start(_read_models(shell))
    for action in resuming.unfinished(shell.node):
        if isinstance(action, actions.Prepare):
            tasks.start(_prepare_again(shell, action))
        elif isinstance(action, actions.StartCopy):
            shell.perform(action)  # a copy that cannot resume must end this daemon
        else:
            with tasks.reporting():
                shell.perform(action)
    if lost:
        shell.emit(lost)
    shell.warn("overlay", *(inheritance.shell.corrections if shell.launch else ()))
    shell.update_endpoints()


async def _attach(shell: Shell) -> events.Faulted | None:
    """Take over any ranks. If they have gone although nobody released them, return why."""
    grant = shell.node.member.grant
    if grant is None or grant.stage == "preparing":
        return None
    lost = await shell.launch_manager.attach(shell.spec, grant.generation)
    if shell.launch:
        shell.launch.use_timeouts(shell.spec.timeouts)
    return None if grant.stage == "releasing" else lost


async def _prepare_again(shell: Shell, action: actions.Prepare) -> None:
    """Prepare a launch that the last daemon had only begun. A survey gives its inputs."""
    await shell.surveys.run(shell.node.member.launch_config)
    grant, inputs = shell.node.member.grant, shell.launch_manager.inputs
    if grant is None or (grant.generation, grant.stage) != (action.generation, "preparing"):
        return
    if inputs and inputs.snapshot.revision == action.layout.revision:
        shell.perform(action)
    else:
        shell.emit(events.NotPrepared(action.generation, ()))


async def _read_models(shell: Shell) -> None:
    """Read the snapshots that the last daemon had, as far as their files are still there."""
    member, snapshots, manager = shell.node.member, shell.snapshots, shell.launch_manager
    needed = (member.launch_config, member.target.fallback if member.target else None)
    try:
        for each in filter(None, needed) if member.target or member.grant else ():
            with contextlib.suppress(TrtdError):
                found = await staging.snapshot_of(partial(snapshots.find, shell.spec, each))
                snapshots.put(each.key, snapshots.get(each.key) or found)
                # The inputs that came from the keeper have only an outline of the model.
                if manager.inputs and manager.inputs.snapshot.revision == found.revision:
                    manager.inputs = dataclasses.replace(manager.inputs, snapshot=found)
    finally:
        shell.has_resumed.set()
