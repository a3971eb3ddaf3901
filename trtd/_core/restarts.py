"""What a node knows of the restarts of other hosts' daemons."""

from trtd._core.node import Node


def pid_on(node: Node, host: str) -> int | None:
    """Return the pid of that host's daemon, if the host is present."""
    members = node.member.view.members if node.member.view else ()
    return next((each.pid for each in members if each.host == host), None)


def may_return(node: Node, host: str) -> bool:
    """Whether a host that does not answer was there so lately that it may only be restarting."""
    member, now = node.member, node.stepped_at - node.paused
    if node.head:
        if heard := node.head.membership.heard.get(host):
            return not heard.report.leaving and now - heard.at < node.config.timeouts.host
        return now < node.keeps_view_until
    if member.followed is None:
        silent = member.silent_head
        return silent is not None and not silent.overdue and silent.generation.head == host
    has_ranks = member.view is not None and any(each.host == host for each in member.view.ranks)
    return has_ranks or pid_on(node, host) is not None
