"""Open MPI 5 from conda-forge, since Debian 12 has only 4.1."""

from tests.hosts import conda, needs

PACKAGE = "openmpi=5.0.11"
ABSENT = "Open MPI 5 is installed with micromamba, which is not on PATH."


def install(seen_at=None):
    return conda.install("openmpi5", PACKAGE, seen_at)


def prefix(seen_at=None):
    """The folder that holds bin/mpirun. Without one the test skips, or in CI fails."""
    return install(seen_at) or needs.skip_outside_ci(ABSENT)
