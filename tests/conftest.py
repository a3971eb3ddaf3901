"""Any test may boot hosts with their own systemd, and some are left out of CI."""

import pytest

from tests.extra import pytest_itemcollected  # noqa: F401
from tests.hosts.fixtures import (  # noqa: F401
    boot,
    boot_for_module,
    layers,
    pytest_runtest_makereport,
)

pytest.register_assert_rewrite("tests.vllm.scenarios", "tests.vllm.loopback", "tests.vllm.hosts")
