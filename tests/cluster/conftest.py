"""Fixtures for tests of real daemons on loopback. A failure shows the end of every log."""

import contextlib
import tempfile

import pytest

from tests.cluster.loopback import Deployment
from trtd._demo import triton as triton_wheel
from trtd._demo.reference import repository, weights

DEPLOYMENTS = pytest.StashKey[list]()


@pytest.fixture(scope="session")
def triton(tmp_path_factory):
    return triton_wheel.install(tmp_path_factory.mktemp("triton"))


@pytest.fixture(scope="session")
def tiny():
    return weights.tiny()


@pytest.fixture
def deploy(triton, tiny, tmp_path, request):
    """`deploy(ranks=3, spares=0, **spec_keys)` gives a `Deployment` with a model of its own."""
    deployments = request.node.stash.setdefault(DEPLOYMENTS, [])
    with contextlib.ExitStack() as stack:
        # Not in tmp_path, which may be too long for a socket.
        runtime = stack.enter_context(tempfile.TemporaryDirectory(prefix="trtd-run-"))

        def deploy(*, ranks=3, spares=0, size=None, name="demo", **keys):
            tp, pp = repository.parallelism(tiny, ranks)
            models = repository.build(tiny, tmp_path / f"{name}-model", tp=tp, pp=pp)
            size = size or ranks + spares
            made = Deployment(
                tmp_path, triton, models, size=size, runtime=runtime, name=name, **keys
            )
            stack.callback(made.close)
            deployments.append(made)
            return made

        yield deploy


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        shared = [item.funcargs["gang"].deployment] if "gang" in item.funcargs else []
        for deployment in item.stash.get(DEPLOYMENTS, shared):
            report.sections.append((f"Logs of {deployment.spec.stem}", deployment.evidence()))
    return report
