"""The direct launcher: each member starts its own host's wrapper, with no program in between."""

from collections.abc import Mapping
from dataclasses import dataclass

from trtd._causes import Cause
from trtd._findings import Finding
from trtd._host import network, programs
from trtd._launchers.interface import RANK_WRAPPER, Launcher, LauncherJob, LauncherProgram
from trtd._planning.layout import Layout
from trtd._planning.names import Scratch
from trtd._spec.schema import Spec

_SHELL = LauncherProgram("/bin/sh", "")
_RANK_VARIABLE = "TRTD_FIRST_RANK"


class Direct(Launcher):
    """Starts one process for each host. The processes find one another with torch.distributed."""

    title = "trtd's launcher"
    head_process = remote_process = "wrapper"
    rank_variable = _RANK_VARIABLE
    uses_mpi = False

    def __init__(self, address_variable: str) -> None:
        """`address_variable` is the one from which the server takes its own host's address."""
        self._address_variable = address_variable

    def find_program(self, spec: Spec) -> LauncherProgram:
        return _SHELL

    def guess_program(self, spec: Spec) -> LauncherProgram:
        return _SHELL

    def check_ports(self, spec: Spec) -> None:
        """Do nothing, since only the server listens."""

    def review_interface(
        self, spec: Spec, program: LauncherProgram, interface: str | None
    ) -> tuple[Finding, ...]:
        return ()

    def job(
        self, spec: Spec, layout: Layout, host: str, scratch: Scratch, program: LauncherProgram
    ) -> LauncherJob:
        return DirectJob(spec, layout, host, scratch, program, self._address_variable)

    def explain_exit(self, process: str, how: str, *, before_ranks: bool) -> Finding:
        return Finding(
            cause=Cause.LAUNCH_FAILED if before_ranks else Cause.RANK_ABORTED,
            message=f"The trtd process that starts this host's server {how}.",
            remedy="Read wrapper.log, beside the rank's log in that host's state folder.",
        )


@dataclass
class DirectJob(LauncherJob):
    """One host's process in a generation."""

    address_variable: str
    address: str | None = None  # of this host, on its interface

    @property
    def rank_groups(self) -> tuple[range, ...]:
        return (self.placement.ranks,)

    def prepare(self, secrets: Mapping[str, str]) -> None:
        if interface := self.placement.interface:
            self.address = network.address(self.spec, self.host, interface)

    def write_files(self) -> None:
        self.scratch.temporary.mkdir(mode=0o700)

    def hostfile(self) -> str:
        return ""

    def head_command(self) -> tuple[str, ...]:
        return self.program.path, "-c", RANK_WRAPPER

    def remote_commands(self) -> dict[str, str]:
        return dict.fromkeys(self.layout.hosts[1:], "start")

    def host_named(self, name: str) -> str | None:
        return None

    def remote_command(self, text: str) -> tuple[str, ...]:
        """Return the same command as the head's. The text only says that it is time."""
        return self.head_command()

    def environment(self) -> dict[str, str]:
        return {**programs.environment(self.spec), _RANK_VARIABLE: str(self.placement.first_rank)}

    def rank_environment(self) -> dict[str, str]:
        """Return TMPDIR and the network's variables. The site's stay, unless `interface` is set."""
        found = {
            self.address_variable: self.address,
            "GLOO_SOCKET_IFNAME": self.placement.interface,
        }
        kept = () if self.spec.hosts[self.host].interface else programs.environment(self.spec)
        chosen = {name: value for name, value in found.items() if value and name not in kept}
        return {**chosen, "TMPDIR": str(self.scratch.temporary)}

    def restored_variables(self) -> dict[str, str | None]:
        return {}
