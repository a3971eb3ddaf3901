"""The program that mpirun runs in place of ssh. It hands each remote command to the head."""

import json
import socket
import sys

_SHELL_QUESTION = ("echo $SHELL",)


def main(address: str, host: str, *words: str) -> None:
    if words == _SHELL_QUESTION:
        # For bash it writes plain commands of sh. For sh it would also read the user's .profile.
        sys.stdout.write("/bin/bash\n")
        return
    with socket.socket(socket.AF_UNIX) as keeper:
        keeper.connect(address)
        request = {"type": "agent", "host": host, "command": " ".join(words)}
        keeper.sendall(json.dumps(request).encode() + b"\n")
        if not keeper.recv(1):
            sys.exit(f"trtd has no member named {host} in this launch.")


if __name__ == "__main__":
    main(*sys.argv[1:])
