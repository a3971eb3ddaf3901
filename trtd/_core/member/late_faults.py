"""A rank that died while its daemon was away. The others could only record the host as lost."""

from dataclasses import replace

import msgspec

from trtd._core import incidents
from trtd._core.config import Config
from trtd._core.incidents import Fault, Incident, Weight
from trtd._core.member.state import Member

# No fault of these weights follows from the others giving up on this host.
_CAUSES = (Weight.CRASH, Weight.KILLED, Weight.HARDWARE)


def told(member: Member, config: Config, now: float) -> Member:
    """Keep a fault that a successor has found, and put it in any incident that blames its host."""
    fault, is_new = member.fault, now - member.started_at < config.timeouts.host
    if member.is_successor and is_new and fault and fault.weight in _CAUSES:
        member = replace(member, late_fault=fault)
    late, incident = member.late_fault, member.persistent.incident
    if late is None or incident is None or incident.generation != late.generation:
        return member
    if incidents.is_loss(late) or not incidents.is_loss(incident.fault):
        return member
    if incident.fault.host != config.host:
        return member
    return member.persisting(replace(member.persistent, incident=_corrected(incident, late)))


def _corrected(incident: Incident, late: Fault) -> Incident:
    # It keeps at least the weight of the loss, or members would take it for the older record.
    weight, at = max(late.weight, incident.fault.weight), incident.fault.at
    return msgspec.structs.replace(
        incident,
        fault=msgspec.structs.replace(late, weight=weight, at=at),
        first_error=late.finding if incident.streak == 1 else incident.first_error,
        hosts_lost=max(incident.hosts_lost - 1, 0),
        amendments=incident.amendments + 1,
    )
