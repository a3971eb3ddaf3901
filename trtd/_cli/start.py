"""The entry of the `trtd` command. For `trtd run` it is the supervisor, and imports little else.

The supervisor starts the same command line again as its daemon, which then reads the options.
"""

import os
import sys

from trtd._supervisor.protocol import VARIABLE


def main() -> None:
    if sys.argv[1:2] == ["run"] and VARIABLE not in os.environ:
        from trtd._supervisor import supervisor

        sys.exit(supervisor.run())
    from trtd._cli import trtd

    trtd.main(prog_name="trtd")


if __name__ == "__main__":
    main()
