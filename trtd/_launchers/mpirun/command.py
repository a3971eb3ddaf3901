"""mpirun's hostfile and command, for Open MPI 4.1 and 5."""

import re
import shlex
import sys

from trtd._launchers.interface import RANK_WRAPPER
from trtd._launchers.mpirun import launch_agent
from trtd._launchers.mpirun.site_settings import (
    DAEMONS_EXCLUDE,
    DAEMONS_INCLUDE,
    NO_SETTINGS,
    SiteSettings,
)
from trtd._planning.layout import Layout
from trtd._planning.names import Scratch
from trtd._spec import hostlist
from trtd._spec.schema import Ports

_PORT_PARAMETERS = ("oob_tcp_dynamic_ipv4_ports", "oob_tcp_dynamic_ipv6_ports")
_PRRTE_4_PORT_PARAMETERS = ("prte_dynamic_ipv4_ports", "prte_dynamic_ipv6_ports")
_MPI_DAEMON = re.compile(r"(^|;)\s*(?=(\S*/)?[op]rted\s)")
# mpirun and each daemon would read every PCI device and load plugins for GPUs and displays, twice.
# That is most of their start, and they bind no rank. An hwloc ignores names that it lacks.
_HWLOC_PLUGINS = ("pci", "opencl", "gl", "cuda", "nvml", "rsmi", "levelzero", "xml_libxml")
HWLOC_DEFAULTS = {
    "HWLOC_COMPONENTS": "-linuxio,-x86,-pci,-opencl,-gl,-cuda,-nvml,-rsmi,-levelzero",
    "HWLOC_PLUGINS_BLACKLIST": ",".join(f"hwloc_{name}" for name in _HWLOC_PLUGINS),
}


def hostfile(layout: Layout) -> str:
    lines = (
        f"{name_of(placement.host, layout)} slots={placement.rank_count}\n"
        for placement in layout.placements
    )
    return "".join(lines)


def name_of(host: str, layout: Layout) -> str:
    """Return the name by which mpirun knows a host.

    mpirun takes localhost for its own host, and would start another member's ranks itself.
    """
    is_localhost = hostlist.without_localhost(host) == hostlist.LOCALHOST
    return "127.255.255.254" if is_localhost and host != layout.head else host


def environment(layout: Layout, *, major: int, site: SiteSettings = NO_SETTINGS) -> dict[str, str]:
    """Return the variables that mpirun or one of its daemons needs."""
    env = {f"PRTE_MCA_{name}": "" for name in site.emptied(major)}
    # PMIx's usual encoding of host names overflows a buffer on so long a start without a digit.
    if any(re.match(r"\D{50}", host) for host in layout.hosts):
        env["PMIX_MCA_preg"] = "^native"
    return env


def command(
    layout: Layout,
    port: int,
    scratch: Scratch,
    *,
    mpirun: str,
    major: int,
    site: SiteSettings = NO_SETTINGS,
) -> tuple[str, ...]:
    launcher = "rsh" if major < 5 else "ssh"
    parameters = {
        "plm": launcher,
        f"plm_{launcher}_agent": _agent(scratch, site.emptied(major)),
        f"plm_{launcher}_no_tree_spawn": "1",
        # With attached sessions, it refuses to start more daemons than this, 128 by default.
        f"plm_{launcher}_num_concurrent": str(len(layout.placements)),
        # It then asks the agent which shell to write for, and not the user's account.
        f"plm_{launcher}_assume_same_shell": "0",
    }
    if major < 5:
        parameters |= {
            "routed": "direct",
            "orte_keep_fqdn_hostnames": "1",
            "regx": "naive",  # the default refuses names such as gpu_01, and crashes on long ones
        }
    else:
        parameters |= {"rml_base_radix": "4096", "prte_keep_fqdn_hostnames": "1"}
    # mpirun listens on every port that it is given, so it gets one. A daemon takes the first free.
    parameters |= dict.fromkeys(_port_parameters(major), str(port))
    hosts = ("--hostfile", str(scratch.hostfile))
    if major >= 5 and len(layout.placements) == 1:
        # It refuses loopback as an interface, and needs none for a job that it knows is local.
        hosts = ("--host", f"localhost:{layout.shape.world_size}")
    elif chosen := layout.placements[0].interface:
        parameters |= site.for_daemons(chosen, major)
    return (
        mpirun,
        *_options(parameters, major),
        "--allow-run-as-root",
        "--leave-session-attached",
        *hosts,
        *("-np", str(layout.shape.world_size)),
        *("--map-by", "slot", "--bind-to", "none", "--wdir", "/"),
        *("/bin/sh", "-c", RANK_WRAPPER),
    )


def daemon_command(
    text: str, ports: Ports, interface: str | None, *, major: int, site: SiteSettings = NO_SETTINGS
) -> str:
    """Return the command of MPI's daemon with this host's ports and interface.

    mpirun has copied its own into `text`.
    """
    own = dict.fromkeys(_port_parameters(major), f"{ports.mpi_control[0]}-{ports.mpi_control[-1]}")
    replaced = list(own)
    if interface:
        own |= site.for_daemons(interface, major)
        replaced += [*DAEMONS_INCLUDE, *DAEMONS_EXCLUDE]
    copied = re.compile(rf' --?(?:prte)?mca (?:{"|".join(replaced)}) "[^"]*"')
    before, *after = copied.split(text)
    return f"{before} {shlex.join(_options(own, major))}{''.join(after)}"


def through_shell(text: str) -> tuple[str, ...]:
    """Return a command in which MPI's daemon replaces the shell that runs `text`.

    A shell that stayed would turn a kill into status 137, which MPI also gives after another fault.
    """
    return "/bin/sh", "-c", _MPI_DAEMON.sub(r"\1 exec ", text, count=1)


def agent_script(scratch: Scratch) -> str:
    """Return the script that mpirun runs in place of ssh.

    mpirun first asks it for the remote shell. For bash it writes plain commands of sh, and for sh
    it would also read the user's .profile.
    """
    agent = shlex.join([sys.executable, "-IS", launch_agent.__file__, str(scratch.socket)])
    return f"""[ "$2" = 'echo $SHELL' ] && echo /bin/bash && exit\nexec {agent} "$@"\n"""


def _agent(scratch: Scratch, emptied: list[str]) -> str:
    """Return the command that mpirun runs in place of ssh."""
    agent = f"/bin/sh {scratch.agent}"  # /dev/shm is often mounted noexec
    # PRRTE appends each of its variables to this command, and crashes on an empty one. It skips
    # those whose name is a word of the command already, so `env -u` is there only to name them.
    words = "".join(f"-u {name} " for name in emptied)
    return f"/usr/bin/env {words}{agent}" if emptied else agent


def _port_parameters(major: int) -> tuple[str, ...]:
    """Return the parameters for MPI's ports. PRRTE 3 and 4 each ignore the other's names."""
    return _PORT_PARAMETERS if major < 5 else (*_PORT_PARAMETERS, *_PRRTE_4_PORT_PARAMETERS)


def _options(parameters: dict[str, str], major: int) -> list[str]:
    flag = "--mca" if major < 5 else "--prtemca"
    return [word for parameter in parameters.items() for word in (flag, *parameter)]
