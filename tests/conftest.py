"""Any test may boot hosts with their own systemd."""

from tests.hosts.fixtures import (  # noqa: F401
    boot,
    boot_for_module,
    layers,
    pytest_runtest_makereport,
)
