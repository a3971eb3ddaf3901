"""What trtd needs of a launcher: the program that starts a generation's ranks on their hosts.

The head runs the launcher's command. For each other host, the launcher hands a remote command to
the head's launch socket, where it would call ssh, and that host's member runs it. For each rank it
starts `_runtime/rank_wrapper.py`, which asks its host's keeper for the server's command.

A launcher may also start one wrapper for several ranks, and may know its remote commands at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from trtd._findings import Finding
from trtd._planning.layout import HostPlacement, Layout
from trtd._planning.names import Scratch
from trtd._spec.schema import Spec

# The shell command that a launcher runs for each rank. Each host's own member sets the variables,
# so trtd may be installed in another place on every host.
RANK_WRAPPER = 'exec "$TRTD_PYTHON" -IS "$TRTD_RANK" "$TRTD_SOCKET"'


@dataclass(frozen=True)
class LauncherProgram:
    """A launcher as it is installed on this host."""

    path: str
    version: str  # empty if the launcher is a part of trtd

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0] or 0)


@dataclass
class LauncherJob(ABC):
    """The launcher's part in one generation on one host.

    A launch calls `prepare` and `write_files` first. A job that is only shown, as by
    `trtctl plan`, calls neither, and gets the commands for a host with the usual settings.
    """

    spec: Spec
    layout: Layout
    host: str
    scratch: Scratch
    program: LauncherProgram

    @property
    def placement(self) -> HostPlacement:
        return self.layout.placement(self.host)

    @property
    def rank_groups(self) -> tuple[range, ...]:
        """The ranks of each server process on this host. Each goes by the first of its ranks."""
        return tuple(range(rank, rank + 1) for rank in self.placement.ranks)

    @abstractmethod
    def prepare(self, secrets: Mapping[str, str]) -> None:
        """Read the site's settings and choose ports. It blocks, and raises ConditionError."""

    @abstractmethod
    def write_files(self) -> None:
        """Write what the commands need into `scratch.folder`. It blocks, and raises OSError."""

    @abstractmethod
    def hostfile(self) -> str:
        """Return the list of hosts in the form in which the launcher reads it."""

    @abstractmethod
    def head_command(self) -> tuple[str, ...]:
        """Return the command that launches the whole generation. Only the head runs it."""

    def remote_commands(self) -> dict[str, str]:
        """Return those that the head's command will not hand over itself, by host."""
        return {}

    @abstractmethod
    def host_named(self, name: str) -> str | None:
        """Return the host that the launcher means by the name in a remote command."""

    @abstractmethod
    def remote_command(self, text: str) -> tuple[str, ...]:
        """Return what this host runs for the remote command that the head's launcher gave."""

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """Return the whole environment of the head's command, or of the remote command."""

    @abstractmethod
    def rank_environment(self) -> dict[str, str]:
        """Return the launcher's variables for each rank. The server's and the spec's beat them."""

    @abstractmethod
    def restored_variables(self) -> dict[str, str | None]:
        """Return the variables that the launcher changes, as they were before. None is unset."""


class Launcher(ABC):
    """One way to start ranks. It holds no state, and any of its methods may block."""

    title: str  # what messages call it
    head_process: str  # names the process of the head's command, and its log
    remote_process: str  # likewise for a remote command
    rank_variable: str  # the variable in which it tells a wrapper its rank
    uses_mpi = True

    @abstractmethod
    def find_program(self, spec: Spec) -> LauncherProgram:
        """Return this host's launcher. Raises ConditionError if it has none that trtd can use."""

    @abstractmethod
    def guess_program(self, spec: Spec) -> LauncherProgram:
        """Return the program to show in a plan, which may be made far from the cluster."""

    @abstractmethod
    def check_ports(self, spec: Spec) -> None:
        """Raise ConditionError if the launcher would find no free port."""

    @abstractmethod
    def review_interface(
        self, spec: Spec, program: LauncherProgram, interface: str | None
    ) -> tuple[Finding, ...]:
        """Return what keeps the launcher from using this network interface."""

    @abstractmethod
    def job(
        self, spec: Spec, layout: Layout, host: str, scratch: Scratch, program: LauncherProgram
    ) -> LauncherJob: ...

    @abstractmethod
    def explain_exit(self, process: str, how: str, *, before_ranks: bool) -> Finding:
        """Describe the end of one of its two processes. `how` is like "exited with status 1".

        `before_ranks` is true for a remote command that had not yet started all its ranks.
        """
