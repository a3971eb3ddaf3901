"""Any test may boot hosts with their own systemd, and some are left out of CI."""

import signal

import pytest

from tests.extra import pytest_itemcollected  # noqa: F401
from tests.hosts.fixtures import (  # noqa: F401
    boot,
    boot_for_module,
    layers,
    pytest_runtest_makereport,
)

pytest.register_assert_rewrite("tests.vllm.scenarios", "tests.vllm.loopback", "tests.vllm.hosts")


def pytest_configure():
    """Let the tests' processes get SIGHUP and SIGINT, also under nohup or in the background.

    A child inherits an ignored signal, but not a handler.
    """
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
