import pytest

from tests import free_ports
from tests.runtime.rig import Rig


@pytest.fixture
def rig(tmp_path):
    with free_ports.reserved() as port_base:
        yield Rig(tmp_path, port_base)
