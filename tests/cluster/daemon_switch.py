"""Keeps a host's next daemons from starting, so that a test decides for how long none is there.

Run as a script, this is `trtd` with those switches.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

from trtd._supervisor import protocol


class DaemonSwitch:
    def __init__(self, deployment):
        """Make it before the deployment starts."""
        self._deployment = deployment
        deployment.trtd = [deployment.python, __file__, str(deployment.folder)]

    @contextlib.contextmanager
    def away(self, host, *, how="hangs"):
        """Kill the host's daemon. Until the block ends, each successor "hangs" or "crashes"."""
        (switch := self._deployment.folder / f"{host}-{how}").touch()
        self._deployment.daemon(host).kill()
        try:
            yield
        finally:
            switch.unlink()


def _run_trtd():
    folder, host = Path(sys.argv.pop(1)), sys.argv[sys.argv.index("--host") + 1]
    if protocol.VARIABLE in os.environ:
        if (folder / f"{host}-crashes").exists():
            raise RuntimeError("planted")
        while (folder / f"{host}-hangs").exists():
            time.sleep(0.02)

    from trtd._cli.start import main

    main()


if __name__ == "__main__":
    _run_trtd()
