"""A drain against a stand-in for the daemon, whose leader hears late that a copy has ended."""

import itertools
from types import SimpleNamespace

from trtd._api import host_state, maintenance, polling, rollouts


def status(*hosts):
    return SimpleNamespace(wanted_replicas=1, replicas=[SimpleNamespace(hosts=hosts)])


def test_it_returns_only_once_the_status_has_no_replica_on_the_host(monkeypatch):
    monkeypatch.setattr(host_state, "set_drained", lambda *_: [])
    monkeypatch.setattr(rollouts, "interruption", lambda *_: [])
    before, after = status("gpu01", "gpu02"), status("gpu02", "gpu03")
    before.members = []
    statuses = itertools.chain([before] * 2, itertools.repeat(after))
    client = SimpleNamespace(ask=lambda *_: False, await_daemon=lambda: next(statuses))
    member = maintenance.Member(SimpleNamespace(status=before, client=client), "gpu01")

    maintenance.drain([member], None, force=True, wait=True, warn=polling.silent)

    assert client.await_daemon() is after
