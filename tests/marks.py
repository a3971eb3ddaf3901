"""Marks for single cases of a test."""

import pytest


def extra(*values):
    """A case that only `make test-all` runs. Another case of the same test must stay in CI."""
    return pytest.param(*values, marks=pytest.mark.extra)
