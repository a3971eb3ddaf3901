"""What /targets answers: the servers whose head is here, for Prometheus's HTTP service discovery.

Only its own host lists a server. So none is listed twice, not even by the last answer of a dead
member, which Prometheus keeps.
"""

import json
from collections.abc import Iterable

from trtd._core.view import View
from trtd._daemon.shell import Shell

_WITH_OPEN_PORTS = ("serving", "stalled", "stopping")


def of(shell: Shell) -> bytes:
    shells = shell.copies.values() if shell.spec.replicas else [shell]
    views = [(each.spec.replica or 1, each.view()) for each in shells]
    return json.dumps(groups(shell.spec.name, shell.host, views)).encode()


def groups(deployment: str, host: str, views: Iterable[tuple[int, View]]) -> list[object]:
    """Return a target for each copy, given by its replica and status, that may be scraped here.

    trtllm-serve has no endpoint for metrics, so it is never among them.
    """
    return [
        {
            "targets": [view.endpoints.metrics],
            "labels": {"deployment": deployment, "replica": str(replica)},
        }
        for replica, view in views
        if view.head == host and view.state in _WITH_OPEN_PORTS and view.endpoints.metrics
    ]
