"""Ending a process's children, as a Slurm task does after its member."""

import subprocess
import sys

_TASK = """
import os, subprocess
from trtd._runtime import keeper
command = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
left = subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True)
keeper.end_children(spared_session=os.getsid(0))
command.stdin.close()
print(command.wait(), os.path.exists(f"/proc/{left.pid}"))
"""


def test_a_command_of_the_spared_session_runs_to_its_end():
    done = subprocess.run([sys.executable, "-c", _TASK], capture_output=True, text=True, check=True)
    assert done.stdout == "0 False\n"
