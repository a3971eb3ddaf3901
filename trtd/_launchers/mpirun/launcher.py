"""Open MPI's mpirun behind the launcher interface."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass

from trtd._causes import Cause
from trtd._findings import ConditionError, Finding
from trtd._host import locks, network, ports, programs
from trtd._launchers.interface import Launcher, LauncherJob, LauncherProgram
from trtd._launchers.mpirun import command, installation, site_settings
from trtd._launchers.mpirun.site_settings import NO_SETTINGS, SiteSettings
from trtd._planning.layout import Layout
from trtd._planning.names import Scratch
from trtd._spec import hostlist
from trtd._spec.schema import Spec

_USUAL_VERSION = "4.1"
# mpirun changes these, or passes on those of its own host.
_RESTORED = (
    *("PATH", "LD_LIBRARY_PATH", "TMPDIR"),
    *command.HWLOC_DEFAULTS,  # in a rank, NCCL's network plugins may ask hwloc for the PCI devices
    *(f"OMPI_MCA_{name}" for name in (site_settings.RANKS_INCLUDE, site_settings.RANKS_EXCLUDE)),
)


class Mpirun(Launcher):
    """Starts one process for each GPU. Its remote command is MPI's daemon: orted or prted."""

    title = "MPI"
    head_process = "mpirun"
    remote_process = "mpi-daemon"
    rank_variable = "OMPI_COMM_WORLD_RANK"

    def find_program(self, spec: Spec) -> LauncherProgram:
        path = programs.locate(spec, "mpirun", spec.mpirun)
        return LauncherProgram(path, installation.version(path, programs.environment(spec)))

    def guess_program(self, spec: Spec) -> LauncherProgram:
        path = spec.mpirun
        with contextlib.suppress(ConditionError):
            path = programs.locate(spec, "mpirun", spec.mpirun)
            return self.find_program(spec)
        return LauncherProgram(path, _USUAL_VERSION)

    def check_ports(self, spec: Spec) -> None:
        control_ports(spec.ports.mpi_control, 1)
        data_ports(spec.ports.mpi_data, 1)

    def review_interface(
        self, spec: Spec, program: LauncherProgram, interface: str | None
    ) -> tuple[Finding, ...]:
        if program.major < 5 or interface != network.LOOPBACK or len(spec.hosts) == 1:
            return ()
        finding = Finding(
            cause=Cause.NETWORK_INTERFACE_WRONG,
            message="The hosts talk over the loopback device, which Open MPI 5 refuses to use.",
            remedy="Use Open MPI 4.1, or `trtctl demo`, which gives its hosts a network of their "
            "own.",
        )
        return (finding,)

    def job(
        self, spec: Spec, layout: Layout, host: str, scratch: Scratch, program: LauncherProgram
    ) -> LauncherJob:
        return MpirunJob(spec, layout, host, scratch, program)

    def explain_exit(self, process: str, how: str, *, before_ranks: bool) -> Finding:
        if before_ranks:
            return Finding(
                cause=Cause.MPI_REMOTE_LAUNCH_FAILED,
                message=f"MPI's daemon {how} before it started a rank.",
                remedy="Install the same Open MPI at the same path on every host, and open its "
                "ports.",
            )
        remedy = "Read MPI's output with `trtctl logs --mpi`."
        if process == self.head_process:
            return Finding(cause=Cause.MPIRUN_EXITED, message=f"mpirun {how}.", remedy=remedy)
        return Finding(cause=Cause.MPI_DAEMON_DEAD, message=f"MPI's daemon {how}.", remedy=remedy)


@dataclass
class MpirunJob(LauncherJob):
    """One run of mpirun, as one of its hosts sees it."""

    port: int | None = None  # on which mpirun listens, if this host is the head
    site: SiteSettings = NO_SETTINGS

    def prepare(self, secrets: Mapping[str, str]) -> None:
        self.site = site_settings.read(self.spec, secrets, self.program.path)
        wanted, layout = self.spec.ports, self.layout
        shared = hostlist.is_loopback(self.host)  # then all hosts draw on this machine's ports
        ranks = layout.shape.world_size if shared else self.placement.rank_count
        data_ports(wanted.mpi_data, ranks)
        processes = len(layout.placements) + 1 if shared else 1
        control_ports(wanted.mpi_control, 2 * processes)  # each may want one more, for IPv6
        choices = self.port_choices()
        if self.host == layout.head:
            self.port = self._reserve(choices)

    def port_choices(self) -> range:
        """Return the ports for mpirun, best first. MPI's daemons begin at the other end."""
        return self.spec.ports.mpi_control[::-1]

    def _reserve(self, span: range) -> int | None:
        """Return a free port, and keep other launches off it for as long as this job exists.

        Replicas launch at the same moment, and each chooses before its mpirun listens.
        """
        free = list(filter(ports.is_unused, span))
        for port in free:
            if lock := locks.acquire(f"mpirun's port {port}"):
                weakref.finalize(self, lock.close)
                return port
        return free[0] if free else None

    def write_files(self) -> None:
        self.scratch.hostfile.write_text(self.hostfile())
        self.scratch.agent.write_bytes(os.fsencode(command.agent_script(self.scratch)))

    def hostfile(self) -> str:
        return command.hostfile(self.layout)

    def head_command(self) -> tuple[str, ...]:
        return command.command(
            self.layout,
            self.port or self.spec.ports.mpi_control[-1],
            self.scratch,
            mpirun=self.program.path,
            major=self.program.major,
            site=self.site,
        )

    def host_named(self, name: str) -> str | None:
        hosts = {command.name_of(host, self.layout).lower(): host for host in self.layout.hosts}
        return hosts.get(name.lower())

    def remote_command(self, text: str) -> tuple[str, ...]:
        interface, major = self.placement.interface, self.program.major
        own = command.daemon_command(text, self.spec.ports, interface, major=major, site=self.site)
        return command.through_shell(own)

    def environment(self) -> dict[str, str]:
        inherited = programs.environment(self.spec)
        return {
            **command.HWLOC_DEFAULTS,
            **inherited,
            **command.environment(self.layout, major=self.program.major, site=self.site),
            "PATH": f"{os.path.dirname(self.program.path)}:{inherited['PATH']}",
            "TMPDIR": str(self.scratch.folder),  # for MPI's session folders
        }

    def rank_environment(self) -> dict[str, str]:
        env = {
            # MPI carries control data only (NCCL has the tensors), and TCP's ports can be chosen.
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader,tcp",
            # HPC-X's collectives would open RDMA devices themselves, whatever the two above say.
            "OMPI_MCA_coll_hcoll_enable": "0",
            "OMPI_MCA_coll_ucc_enable": "0",
            # The wrapper binds the rank. Open MPI 4.1 would read the whole topology to find out.
            "OMPI_MCA_orte_externally_bound": "1",
            "OMPI_MCA_btl_vader_backing_directory": str(self.scratch.folder),  # Open MPI 4.1
            "OMPI_MCA_btl_sm_backing_directory": str(self.scratch.folder),  # Open MPI 5
        }
        for family in ("v4", "v6"):
            env[f"OMPI_MCA_btl_tcp_port_min_{family}"] = str(self.spec.ports.mpi_data.start)
            env[f"OMPI_MCA_btl_tcp_port_range_{family}"] = str(len(self.spec.ports.mpi_data))
        if self.placement.interface and site_settings.RANKS_EXCLUDE_VARIABLE not in self.spec.env:
            env |= self.site.for_ranks(self.placement.interface)
        return env

    def restored_variables(self) -> dict[str, str | None]:
        inherited = programs.environment(self.spec)
        return {name: inherited.get(name) for name in _RESTORED}


def control_ports(span: range, needed: int) -> list[int]:
    return _free_ports(span, needed, "mpirun and its daemons")


def data_ports(span: range, needed: int) -> list[int]:
    return _free_ports(span, needed, "MPI between ranks")


def _free_ports(span: range, needed: int, purpose: str) -> list[int]:
    """Return the first free ports. Open MPI cannot take one where a closed connection lingers."""
    free = list(itertools.islice(filter(ports.is_unused, span), needed))
    if len(free) < needed:
        raise ConditionError(
            Finding(
                cause=Cause.PORT_IN_USE,
                message=f"Too few of the ports {min(span)}-{max(span)} ({purpose}) are free.",
                remedy="After many restarts they come free within a minute. If other programs "
                "hold them, give this deployment another `port_base`.",
            )
        )
    return free
