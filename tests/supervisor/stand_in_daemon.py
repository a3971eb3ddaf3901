"""A stand-in for the daemon, which starts in milliseconds. `install` makes a `trtd` that runs it.

It speaks version 1 of the protocol in words of its own, as a daemon of any release would. It does
what its environment's file `how` says, and answers /inheritance with its welcome.
"""

import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

from trtd._supervisor import protocol, supervisor

_SCRIPT = """#!{python} -S
import sys
sys.path[:0] = [{checkout!r}]
from tests.supervisor import stand_in_daemon
stand_in_daemon.main()
"""


def install(folder, how=""):
    """Make an environment, whose name is its version, and return its command."""
    folder.mkdir(exist_ok=True)
    (folder / "how").write_text(how)
    checkout = str(Path(__file__).parents[2])
    (folder / "trtd").write_text(_SCRIPT.format(python=sys.executable, checkout=checkout))
    (folder / "trtd").chmod(0o755)
    return folder / "trtd"


def main():
    if protocol.VARIABLE not in os.environ:
        _shorten_waits()
        sys.exit(supervisor.run())
    _Daemon(Path(sys.argv[0]).parent, int(sys.argv[2]), float(sys.argv[3])).run()


def _shorten_waits():
    supervisor.policy.START_SECONDS = float(os.environ.get("START_SECONDS", "90"))


class _Daemon:
    def __init__(self, home, port, host_timeout):
        self.home, self.port, self.host_timeout = home, port, host_timeout
        self.link = socket.socket(fileno=int(os.environ[protocol.VARIABLE]))
        self.link.set_inheritable(False)
        self.is_stopping, self.upgrade = False, None

    def run(self):
        self.at("import")
        self.say("hello", protocol=1, version=self.home.name, as_json=False, of_a_later_release=1)
        self.welcome, descriptors = protocol.receive(self.link)
        self.held = dict(zip(self.welcome["names"], descriptors, strict=True))
        self.upgrade = self.welcome.get("upgrade")
        self.say("a-kind-of-a-later-release")
        self.at("resume")
        if "run_folder" not in self.welcome:
            self.begin()
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_stopping", True))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        while not self.is_stopping or self.does("drain"):
            verdicts = None if self.does("never confirm") else {"/ready": [True, "ready"]}
            fields = {"status": "Serving.", "stopping": self.is_stopping, "serving": True}
            fields["reloading"] = self.does("reload")
            self.say("ping", **fields, host_timeout=self.host_timeout, verdicts=verdicts)
            self.at("serving")
            if select.select([self.link], [], [], 0.05)[0]:
                self.on_message(*protocol.receive(self.link))
        self.say("ending", status="Stopped.", reason="", final=True, for_upgrade=False)

    def does(self, what):
        return what in (self.home / "how").read_text().splitlines()

    def at(self, step):
        if self.does(f"crash at {step}"):
            sys.exit(f"ImportError: planted at {step}")
        if self.does(f"refuse at {step}"):
            self.say("ending", status="Refused.", reason="No.", final=True, for_upgrade=False)
            sys.exit(78)
        while self.does(f"hang at {step}"):
            select.select([], [], [], 0.05)

    def begin(self):
        (folder := Path("run folder").absolute()).mkdir()
        self.say("own", run_folder=str(folder), files=[], context={})
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.say("hold", listener.fileno(), name="health")
        if not os.fork():
            self.keep()
        if self.does("download"):
            command = ["tail", "-f", os.devnull]
            os.posix_spawnp("setsid", ["setsid", *command], os.environ, setsigmask=())

    def keep(self):
        """Be a keeper, with one rank, until the supervisor ends."""
        os.setsid()
        self.link.close()
        rank = os.posix_spawnp("sleep", ["sleep", "600"], os.environ, setpgroup=0)
        Path("pids.new").write_text(f"{os.getpid()} {rank}")
        Path("pids.new").rename("pids")
        os.read(self.held["lifeline"], 1)
        os.kill(rank, signal.SIGKILL)
        os.wait()
        Path("kept well").touch()
        os._exit(0)

    def on_message(self, message, descriptors):
        if message["kind"] == "leave":
            self.at("leave")
            self.say("ending", status="", reason="", final=False, for_upgrade=True)
            sys.exit(0)
        if message["kind"] == "upgrade":
            self.upgrade = message
        if message["kind"] == "request":
            if " /upgrade " in message["line"]:
                self.upgrade = None
                self.say("upgrade", ticket="t")
            own = {"daemon": os.getpid(), "runs": self.home.name, "upgrade": self.upgrade}
            told = {**self.welcome, **own, "env": list(os.environ), "stopping": self.is_stopping}
            with socket.socket(fileno=descriptors[0]) as connection:
                connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(told).encode())

    def say(self, kind, *descriptors, **fields):
        protocol.send(self.link, {"kind": kind, **fields}, *descriptors)
