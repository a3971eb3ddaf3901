"""The oldest and the newest Python that trtd is tested on, from conda-forge, with no Triton.

Run as a module with a version, this makes that one's environment. It is a pytest plugin too.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hosts import conda

VERSIONS = ("3.10", "3.13")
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


def install(version):
    base = conda.install(f"python{version}", f"python={version}") or sys.exit(_ABSENT)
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
    install(sys.argv[1])
