"""A failure on loopback shows the end of every log."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    deployment = getattr(item.funcargs.get("gang"), "deployment", None)
    if report.failed and call.when == "call" and hasattr(deployment, "evidence"):
        report.sections.append(("Logs", deployment.evidence()))
    return report
