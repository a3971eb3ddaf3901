"""Makes the gang of a deployment without replicas its first copy, when a reload adds that key.

The ranks run on. On each of their hosts, the member's part in the gang goes to a node of its own.
"""

from dataclasses import replace

from trtd._core.config import Config
from trtd._core.head import leader
from trtd._core.head.membership import Membership
from trtd._core.head.state import Gathering, Head, Loading, Serving
from trtd._core.member.state import Member
from trtd._core.member.surveys import InventoryCache
from trtd._core.replicas.copies import Copy, CopyState, HostedCopy, Stage
from trtd._planning.names import short_hash


def is_possible(head: Head | None) -> bool:
    """Whether this member can add replicas now: it is the head, and no ranks start or stop."""
    return head is not None and isinstance(head.phase, Gathering | Loading | Serving)


def of_gang(head: Head | None) -> Copy | None:
    """Return the copy that the head's gang becomes, if it has one."""
    if head is None or (gang := head.gang) is None:
        return None
    generation = gang.generation
    return Copy(
        id=short_hash(generation.head, str(generation.incarnation), str(generation.number)),
        replica=1,
        launch_config=gang.launch_config,
        layout=gang.layout,
        slot=0,
        after=generation.number - 1,
    )


def is_member_of(copy: Copy, member: Member) -> bool:
    """Whether the member's ranks are those of the gang that becomes this copy."""
    generation = member.grant.generation if member.grant and member.launched else None
    return generation is not None and (generation.number, generation.head) == (
        copy.after + 1,
        copy.layout.head,
    )


def without_ranks(member: Member, copy: Copy) -> Member:
    """Return the member once its ranks are the copy's. /ready stays as it is."""
    is_serving = member.view is not None and member.view.state == "serving"
    state = CopyState(
        stage=Stage.READY if is_serving else Stage.LOADING,
        view=member.view if copy.layout.head == member.host else None,
    )
    return replace(
        member,
        copies=(HostedCopy(copy=copy, is_queued=False, state=state),),
        grant=None,
        fault=None,
        late_fault=None,
        reserved=(),
        last_gpus=(),
        inventory_cache=InventoryCache(),
        persistent=replace(member.persistent, running=None),
    )


def as_leader(head: Head, config: Config, now: float) -> Head:
    """Return the head as a leader. It forgets the old reports, which know of no copy."""
    phase = leader.begin(frozenset(head.membership.answering(config, now)), (), now)
    phase = replace(phase, before_trial=frozenset([1]))
    return Head(phase=phase, since=now, membership=Membership(target=head.membership.target))
