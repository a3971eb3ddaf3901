"""Holds a shell's present launch, and the inputs for its next one."""

from collections.abc import Callable, Mapping

from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._core import actions, events
from trtd._daemon import log
from trtd._daemon.store import Store
from trtd._daemon.supervisor import Supervisor
from trtd._findings import Finding
from trtd._planning.names import Generation
from trtd._runtime import handover
from trtd._runtime.launch import Launch
from trtd._runtime.launch_context import LaunchContext, Supervision
from trtd._spec import redaction
from trtd._spec.schema import Spec
from trtd._survey import snapshots
from trtd._survey.surveyor import LaunchInputs


class LaunchManager:
    """Prepares a launch or attaches to a running one, and passes on its events and warnings."""

    def __init__(
        self,
        host: str,
        store: Store,
        supervisor: Supervisor,
        tasks: Tasks,
        *,
        emit: Callable[[events.Event], None],
        warn: Callable[..., None],
        on_released: Callable[[], None],
    ) -> None:
        self.launch: Launch | None = None
        self.inputs: LaunchInputs | None = None  # from the last survey that found no error
        self.secrets: Mapping[str, str] = {}  # of earlier inputs too, since old logs may hold them
        self._host = host
        self._store = store
        self._supervisor = supervisor
        self._tasks = tasks
        self._emit = emit
        self._warn = warn
        self._on_released = on_released
        self._taken_over_by: LaunchManager | None = None

    def use_inputs(self, inputs: LaunchInputs) -> None:
        self.inputs = inputs
        self.secrets = {**self.secrets, **redaction.of_launch(inputs.snapshot.spec, inputs.secrets)}

    def launch_spec(self, spec: Spec) -> Spec:
        """Return `spec` with the settings of the revision that the next launch would load."""
        if self.inputs is None:
            return spec
        return snapshots.for_launch(spec, self.inputs.snapshot, self._host)

    def prepare(self, spec: Spec, action: actions.Prepare) -> None:
        assert self.inputs  # a host without them reports an error, and so is in no plan
        context = LaunchContext(
            spec=self.launch_spec(spec),
            host=self._host,
            generation=action.generation,
            layout=action.layout,
            launch_inputs=self.inputs,
            log_root=self._store.log_root,
            supervisor=Supervision(
                pid=self._supervisor.pid,
                lifeline=self._supervisor.lifeline,
                run_folder=self._supervisor.run_folder,
            ),
        )
        self.launch = Launch(context, self._tasks, self._on_event, self._on_logs_lost)
        if action.layout.head == self._host:
            gpus_per_node = action.layout.gpus_per_node
            found = tuple(context.server.corrections(context.launch_inputs.model, gpus_per_node))
            self._warn("overlay", *(each for each in found if each.severity != "note"))
            for each in found:
                if each.severity == "note":  # nothing needs doing, so it stays out of the status
                    log.finding(each, spec.replica)

    async def attach(self, spec: Spec, generation: Generation) -> events.Faulted | None:
        """Take over that generation's ranks from their keeper. If they have gone, return why."""
        kept = await handover.find(spec, self._host, generation, self._supervisor.run_folder)
        if isinstance(kept, events.Faulted):
            return kept
        self.use_inputs(kept.context.launch_inputs)  # a survey comes before the next launch
        self.launch = Launch(kept.context, self._tasks, self._on_event, self._on_logs_lost, kept)
        return None

    def hand_over(self, to: "LaunchManager") -> None:
        """Have the first copy's manager carry on with this launch, and get its events."""
        to.launch, to.inputs, to.secrets = self.launch, self.inputs, self.secrets
        self.launch, self._taken_over_by = None, to

    def _on_event(self, event: events.Event) -> None:
        if self._taken_over_by:
            self._taken_over_by._on_event(event)
            return
        if isinstance(event, events.Warned):
            self._warn("launch", *event.warnings)
            return
        if isinstance(event, events.Released):
            self.launch = None
            self._on_released()
            self._warn("launch")
            self._warn("overlay")
        self._emit(event)

    def _on_logs_lost(self, error: OSError | None) -> None:
        self._warn("logs", _logs_lost(str(self._store.log_root), error) if error else None)


def _logs_lost(folder: str, error: OSError) -> Finding:
    return Finding(
        cause=Cause.STATE_UNWRITABLE,
        severity="warning",
        where=folder,
        message=f"The ranks' logs cannot be kept here: {error.strerror or 'it does not answer'}. "
        "They are in /dev/shm until the ranks end.",
        remedy="Free some room there, or make the folder writable.",
    )
