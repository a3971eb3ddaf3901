"""Fixtures for tests on hosts with their own systemd. A failure shows each host's journal."""

import contextlib

import pytest

from tests.hosts import image, needs
from tests.hosts.cluster import Cluster
from tests.hosts.sandbox import Sandbox

_CLUSTERS = pytest.StashKey[list]()


@pytest.fixture(scope="session")
def layers():
    """A host's disk, with this checkout's wheel and unit installed."""
    if reason := needs.why_no_hosts():
        needs.skip_outside_ci(reason)
    with Sandbox() as sandbox:
        yield image.with_trtd(sandbox.folder)


@pytest.fixture
def boot(layers, request):
    """`boot(size)` gives a running `Cluster`, which is removed after the test.

    With `bare`, its hosts have Debian alone, and no trtd.
    """
    yield from _booting(layers, request.node)


@pytest.fixture(scope="module")
def boot_for_module(layers, request):
    """As `boot`, for a cluster that the tests of a file share."""
    yield from _booting(layers, request.node)


def _booting(layers, owner):
    clusters = owner.stash.setdefault(_CLUSTERS, [])
    with contextlib.ExitStack() as stack:
        stack.callback(clusters.clear)

        def boot(size, *, bare=False, layers=layers, **options):
            cluster = stack.enter_context(Cluster(layers[:1] if bare else layers, size, **options))
            clusters.append(cluster)
            cluster.power_on()
            return cluster

        yield boot


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when != "teardown":
        for owner in item.listchain():
            for cluster in owner.stash.get(_CLUSTERS, []):
                report.sections.extend(_evidence(cluster))
    return report


def _evidence(cluster):
    for host in cluster.hosts:
        for title, read in {"Journal": type(host).evidence, **cluster.more_evidence}.items():
            try:
                evidence = read(host)
            except Exception as error:  # noqa: BLE001 (it must not hide the test's failure)
                evidence = f"It cannot be read: {error}"
            if evidence:
                yield f"{title} of {host.name}", evidence
