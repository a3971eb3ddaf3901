"""Any test may boot hosts with their own systemd, and some are left out of CI."""

from tests.extra import pytest_itemcollected  # noqa: F401
from tests.hosts.fixtures import (  # noqa: F401
    boot,
    boot_for_module,
    layers,
    pytest_runtest_makereport,
)
