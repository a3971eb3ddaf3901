"""mpirun's hostfile and command, for Open MPI 4.1 and 5."""

import re
import shlex

from trtd._plan.layout import Layout
from trtd._plan.names import Scratch
from trtd._spec import hostlist
from trtd._spec.schema import Ports

# Each host's own daemon sets these, so trtd may be installed in another place on every host.
_RANK_WRAPPER = 'exec "$TRTD_PYTHON" -IS "$TRTD_RANK" "$TRTD_SOCKET"'
_PORT_PARAMETERS = ("oob_tcp_dynamic_ipv4_ports", "oob_tcp_dynamic_ipv6_ports")
_INTERFACE_PARAMETERS = ("oob_tcp_if_include", "prte_if_include")


def hostfile(layout: Layout) -> str:
    lines = (f"{name_of(seat.host, layout)} slots={seat.rank_count}\n" for seat in layout.seats)
    return "".join(lines)


def name_of(host: str, layout: Layout) -> str:
    """mpirun takes localhost for its own host, and would start another member's ranks itself."""
    is_localhost = hostlist.without_localhost(host) == hostlist.LOCALHOST
    return "127.255.255.254" if is_localhost and host != layout.head else host


def command(
    layout: Layout, port: int, scratch: Scratch, *, mpirun: str, major: int
) -> tuple[str, ...]:
    agent = f"/bin/sh {scratch.agent}"  # /dev/shm is often mounted noexec
    if major < 5:
        flag, interface = "--mca", "oob_tcp_if_include"
        parameters = {
            "plm": "rsh",
            "plm_rsh_agent": agent,
            "plm_rsh_no_tree_spawn": "1",
            "routed": "direct",
            "orte_keep_fqdn_hostnames": "1",
        }
    else:
        flag, interface = "--prtemca", "prte_if_include"
        parameters = {
            "plm": "ssh",
            "plm_ssh_agent": agent,
            "plm_ssh_no_tree_spawn": "1",
            "rml_base_radix": "4096",
            "prte_keep_fqdn_hostnames": "1",
        }
    # mpirun listens on every port that it is given, so it gets one. A daemon takes the first free.
    parameters |= dict.fromkeys(_PORT_PARAMETERS, str(port))
    hosts = ("--hostfile", str(scratch.hostfile))
    if major >= 5 and len(layout.seats) == 1:
        # It refuses loopback as an interface, and needs none for a job that it knows is local.
        hosts = ("--host", f"localhost:{layout.shape.world_size}")
    elif chosen := layout.seats[0].interface:
        parameters[interface] = chosen
    return (
        mpirun,
        *(word for parameter in parameters.items() for word in (flag, *parameter)),
        "--allow-run-as-root",
        "--leave-session-attached",
        *hosts,
        *("-np", str(layout.shape.world_size)),
        *("--map-by", "slot", "--bind-to", "none", "--wdir", "/"),
        *("/bin/sh", "-c", _RANK_WRAPPER),
    )


def daemon_command(text: str, ports: Ports, interface: str | None) -> str:
    """mpirun copies its own port and interface into its daemons' command. Put in this host's."""
    values = dict.fromkeys(_PORT_PARAMETERS, f"{ports.mpi_control[0]}-{ports.mpi_control[-1]}")
    if interface:
        values |= dict.fromkeys(_INTERFACE_PARAMETERS, shlex.quote(interface))
    return re.sub(
        rf'(?<= )({"|".join(values)}) "[^"]*"', lambda found: f"{found[1]} {values[found[1]]}", text
    )
