"""The daemon's log lines."""

import pytest

from trtd._daemon import log


@pytest.mark.parametrize("message", ["It says: no memory", "It says: no memory."])
def test_a_quoted_line_does_not_run_into_the_remedy(message):
    event = {"event": message, "remedy": "Free some.", "cause": "gpu-oom"}
    assert log._text("error", event, for_journal=True) == (
        "<3>It says: no memory. Free some. [gpu-oom]"
    )
