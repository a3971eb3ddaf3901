"""One daemon: always a member, and at times a head too. Only `step` changes it."""

from trtd._core.node.dispatch import step
from trtd._core.node.state import (
    Node,
    could_do_without,
    earliest_lead,
    is_drain_approved,
    may_return,
    pid_on,
    reload_decision,
    start,
    status,
    with_interruption,
    would_interrupt,
)

__all__ = [
    "Node",
    "could_do_without",
    "earliest_lead",
    "is_drain_approved",
    "may_return",
    "pid_on",
    "reload_decision",
    "start",
    "status",
    "step",
    "with_interruption",
    "would_interrupt",
]
