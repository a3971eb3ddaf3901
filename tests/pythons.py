"""The oldest and the newest Python that trtd is tested on, from conda-forge, with no Triton.

Run as a module, this makes the environment of the version given, or else of the newest. It is a
pytest plugin too.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hosts import conda

NEWEST = (Path(__file__).parents[1] / ".python-version").read_text().strip()
VERSIONS = ("3.10", NEWEST)
# The Python of trtd on loopback, and of Ansible. Triton keeps this one, as a server keeps its own.
VARIABLE = "TRTD_TEST_PYTHON"
FOR_CLUSTERS = os.environ.get(VARIABLE, sys.executable)
THIS = f"{sys.version_info.major}.{sys.version_info.minor}"
_ABSENT = "Other Pythons are installed with micromamba, which is not on PATH."


def others():
    if shutil.which("micromamba"):
        return [version for version in VERSIONS if version != THIS]
    if os.environ.get("CI"):
        sys.exit(f"{_ABSENT} CI may not skip their tests.")
    print(f"{_ABSENT} Only Python {THIS} is tested.")  # noqa: T201
    return []


def program(version):
    """Inside the main environment, so that it goes with that one."""
    return Path(sys.prefix, f"python{version}", "bin/python")


def from_conda(version):
    """Return the prefix of this Python, with no library, or None without micromamba."""
    return conda.install(f"python{version}", f"python={version}")


def install(version):
    base = from_conda(version) or sys.exit(_ABSENT)
    folder = program(version).parents[1]
    if not program(version).exists():
        subprocess.run([base / "bin/python", "-m", "venv", "--clear", folder], check=True)
    subprocess.run(["scripts/install-venv", folder, "test"], check=True)
    subprocess.run([program(version), "-m", "compileall", "-q", "trtd"], check=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "triton" in item.fixturenames:
            item.add_marker("triton")


if __name__ == "__main__":
    if sys.argv[1:]:
        install(sys.argv[1])
    elif NEWEST in others():
        install(NEWEST)
