"""The keys with which a Slurm job submits its successor."""

from trtd._spec.document import SpecDocument
from trtd._spec.schema import PORT_NAMES, PORT_SPAN, Ports, Renewal
from trtd._spec.tables import Values

_HIGHEST_PORT = 65535


def read_renewal(document: SpecDocument, values: Values, ports: Ports) -> Renewal | None:
    """Return what `renew` and its keys ask for, and refuse ports that leave no second block."""
    if not values.get("renew"):
        return None
    if "port_base" not in document.root:
        document.refuse(
            ("renew",),
            "`renew` needs a `port_base`, so that a load balancer can find every job.",
            f"Set it to the first of {2 * PORT_SPAN} ports that nobody else uses on these nodes, "
            "as in port_base = 18000.",
        )
    elif "port_base" in values:
        first, second = (
            _all(each, values["port_base"]) for each in (ports, ports.shifted(PORT_SPAN))
        )
        if unusable := sorted(port for port in second if port in first or port > _HIGHEST_PORT):
            document.refuse(
                ("renew",),
                f"With `renew`, every other job has each port {PORT_SPAN} higher. That would "
                f"include {unusable[0]}, which is "
                + ("too high." if unusable[0] > _HIGHEST_PORT else "also one of the spec's own."),
                "Choose another `port_base`, or other single ports.",
            )
    return Renewal(
        queue_time=values.get("renew_queue_time", Renewal.queue_time),
        sbatch_args=values.get("renew_args", ()),
    )


def _all(ports: Ports, base: int) -> set[int]:
    start = base + ports.shift
    return {*range(start, start + PORT_SPAN), *(getattr(ports, name) for name in PORT_NAMES)}
