"""The role's filters, which import nothing of Ansible."""

import runpy
import types

from tests.hosts.image import CHECKOUT

ROLE = CHECKOUT / "ansible/roles/trtd"

filters = types.SimpleNamespace(
    **{
        name.removeprefix("trtd_"): function
        for path in ROLE.glob("filter_plugins/*.py")
        for name, function in runpy.run_path(str(path))["FilterModule"]().filters().items()
    }
)
