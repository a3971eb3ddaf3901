"""Who has asked for a change, and the sentence that says so in the daemon's log."""

import os
import pwd
import socket

from trtd._daemon import protocol
from trtd._daemon.protocol import Asker
from trtd._words import count, one_line, printable

_LONGEST_NAME = 64


def own(request: protocol.Request) -> Asker | None:
    """Return who runs this command, if the request is a change. It may block."""
    if change(request, "") is None:
        return None
    return Asker(
        user=user_name(os.geteuid()),
        machine=printable(socket.gethostname()),
        sudo_user=printable(os.environ.get("SUDO_USER", ""))[:_LONGEST_NAME],
    )


def at_socket(user: int, host: str, claimed: Asker | None) -> Asker:
    """Return who asks at a control socket. The kernel has named the user. It may block."""
    return Asker(user=user_name(user), machine=host, sudo_user=claimed.sudo_user if claimed else "")


def user_name(number: int) -> str:
    try:
        return printable(pwd.getpwuid(number).pw_name)
    except KeyError:
        return str(number)


def sentence(asker: Asker | None, what: str) -> str:
    if asker is None:  # trtctl 0.2.0, or a daemon of that release, does not say
        return f"An operator has asked for {what}."
    user, machine, sudo_user = (
        one_line(name[:_LONGEST_NAME]) for name in (asker.user, asker.machine, asker.sudo_user)
    )
    through_sudo = f" (sudo by {sudo_user})" if sudo_user not in ("", user) else ""
    return f"User {user}{through_sudo} on {machine} has asked for {what}."


def change(request: protocol.Request, host: str) -> str | None:
    """Return the change that a request to `host` asks for, in words, or None if it is no change."""
    match request:
        case protocol.SetDrained(drained):
            return f"{host} to be {'drained' if drained else 'resumed'}"
        case protocol.ClearQuarantine(ids):
            return f"the end of the quarantine of {count(len(ids), 'GPU')} of {host}"
        case protocol.RestartDaemon():
            return f"a restart of the daemon of {host}"
        case protocol.KillRank():
            of_replica = f" of replica {request.replica}" if request.replica else ""
            return f"rank {request.rank}{of_replica} to be killed, as a test"
    return _CHANGES.get(type(request))


_CHANGES: dict[type, str] = {
    protocol.Restart: "a restart",
    protocol.Retry: "the end of the back-off",
    protocol.StartReload: "a reload",
    protocol.StartRollback: "a rollback",
    protocol.StartStop: "a stop of the deployment",
    protocol.StopMember: "a stop of the deployment",
}
