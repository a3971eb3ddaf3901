"""Packages from conda-forge, each under a prefix of its own in the cache."""

import shutil
import subprocess

from tests.hosts import cache


def install(name, package, seen_at=None):
    """Return the prefix, or None if there is neither a cached one nor micromamba.

    Conda writes the prefix into the programs, so a copy that is to be bound elsewhere must be
    made for that place, `seen_at`.
    """
    path = cache.entry(name, package, str(seen_at or cache.folder()))
    if not path.exists() and not shutil.which("micromamba"):
        return None

    def create(draft):
        command = ["micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge"]
        places = [
            f"--root-prefix={cache.folder() / 'conda'}",
            f"--prefix={draft}",
            f"--relocate-prefix={seen_at or path}",
        ]
        subprocess.run([*command, *places, package], check=True)

    return cache.ensure(path, create)
