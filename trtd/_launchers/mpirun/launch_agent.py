"""The program that mpirun runs in place of ssh. It hands each remote command to the head.

One runs for each host, so it uses the C halves of `json` and `socket`. The whole modules would
double the time that it takes.
"""

import _socket
import sys
from _json import encode_basestring_ascii as quoted


def main(address: str, host: str, *words: str) -> None:
    request = f'{{"type": "agent", "host": {quoted(host)}, "command": {quoted(" ".join(words))}}}'
    keeper = _socket.socket(_socket.AF_UNIX)
    keeper.connect(address)
    keeper.sendall(f"{request}\n".encode())
    if not keeper.recv(1):
        sys.exit(f"trtd has no member named {host} in this launch.")


if __name__ == "__main__":
    main(*sys.argv[1:])
