"""The scripts behind `make demo` and `make test`, on a PATH that holds only what a test puts there.

Package managers, sudo and id are stand-ins that note their calls, so nothing is installed.
"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
TOOLS = ("cat", "cksum", "dirname", "env", "grep", "mktemp", "rm")
INSTALL = "apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=300"
FOR_HOSTS = (
    "curl",
    "debootstrap",
    "eu-stack",
    "git",
    "haproxy",
    "ip",
    "nft",
    "ssh",
    "systemd-nspawn",
)

# What this Python is made to report before it runs the real check.
FITTING = "sys.version_info = (3, 12, 1); ctypes.util.find_library = lambda name: name"
TOO_NEW = "sys.version_info = (3, 13, 1); platform.python_version = lambda: '3.13.1'"
TOO_OLD = "sys.version_info = (3, 9, 2); platform.python_version = lambda: '3.9.2'"
NO_VENV = "sys.modules['ensurepip'] = None"
STATIC = "ctypes.util.find_library = os.path.exists = lambda _: None"
OLD_GLIBC = "platform.libc_ver = lambda: ('glibc', '2.31')"


class Machine:
    def __init__(self, folder):
        self.bin, self._calls = folder / "bin", folder / "calls"
        self.bin.mkdir()
        self._calls.touch()
        for tool in TOOLS:
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.log_in(uid=0)

    def log_in(self, uid):
        self.program("id", f"echo {uid}")

    def program(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)
        return self.bin / name

    def stand_in(self, name, then=""):
        return self.program(name, f'echo "{name} $*" >>{shlex.quote(str(self._calls))}\n{then}')

    def python(self, name, pretence="pass"):
        code = (
            "import ctypes.util, os, platform, runpy, sys, sysconfig; sysconfig.get_config_vars(); "
            f"{FITTING}; {pretence}; runpy.run_path(sys.argv[1], run_name='__main__')"
        )
        return self.program(name, f'exec {shlex.join([sys.executable, "-c", code])} "$@"')

    def calls(self):
        return self._calls.read_text().splitlines()

    def run(self, script, *arguments, cwd=CHECKOUT, **env):
        return subprocess.run(
            [cwd / "scripts" / script, *arguments],
            cwd=cwd,
            env={"PATH": str(self.bin), **env},
            capture_output=True,
            text=True,
            check=False,
        )


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def line_to_run(done):
    assert done.returncode == 1
    (line,) = [line.strip() for line in done.stderr.splitlines() if line.startswith("    ")]
    return line


def test_root_installs_what_is_missing_without_sudo(machine):
    for name in ("apt-get", "sudo", "make"):
        machine.stand_in(name)
    assert machine.run("install-system", "make", "mpirun").returncode == 0
    assert machine.calls() == ["apt-get update", f"{INSTALL} openmpi-bin"]


def test_another_user_installs_through_sudo(machine):
    machine.log_in(uid=1000)
    machine.stand_in("apt-get")
    machine.stand_in("sudo")
    assert machine.run("install-system", "mpirun").returncode == 0
    assert machine.calls() == [
        "sudo apt-get update",
        f"sudo env DEBIAN_FRONTEND=noninteractive {INSTALL} openmpi-bin",
    ]


def test_without_sudo_it_gives_the_line_for_root(machine):
    machine.log_in(uid=1000)
    machine.stand_in("apt-get")
    done = machine.run("install-system", "mpirun")
    assert line_to_run(done) == "apt-get update && apt-get install openmpi-bin"
    assert machine.calls() == []


def test_when_nothing_is_missing_nothing_is_run_or_said(machine):
    machine.log_in(uid=1000)
    for name in ("apt-get", "sudo", "mpirun", "promtool", *FOR_HOSTS):
        machine.stand_in(name)
    done = machine.run("install-system", "mpirun", "test-hosts")
    assert (done.returncode, done.stdout + done.stderr, machine.calls()) == (0, "", [])


@pytest.mark.parametrize(("failing", "status"), [("update", 0), ("install", 100)])
def test_only_a_failed_installation_is_a_failure(machine, failing, status):
    machine.stand_in("apt-get", then=f'[ "$1" != {failing} ] || exit 100')
    assert machine.run("install-system", "mpirun").returncode == status
    assert machine.calls()[-1] == f"{INSTALL} openmpi-bin"


@pytest.mark.parametrize(
    ("manager", "line"),
    [
        ("dnf", "sudo dnf install openmpi && export PATH=/usr/lib64/openmpi/bin:$PATH"),
        (
            "zypper",
            "sudo zypper install openmpi4 && export PATH=/usr/lib64/mpi/gcc/openmpi4/bin:$PATH",
        ),
        ("pacman", "sudo pacman -S openmpi"),
        ("emerge", "sudo apt-get install openmpi-bin"),
    ],
)
def test_another_distribution_gets_one_line_to_run(machine, manager, line):
    machine.log_in(uid=1000)
    machine.stand_in(manager)
    machine.stand_in("sudo")
    assert line_to_run(machine.run("install-system", "mpirun")) == line
    assert machine.calls() == []


@pytest.mark.parametrize(
    ("known", "package"), [("", "prometheus"), ("Package: promtool", "promtool")]
)
def test_promtool_comes_without_its_server(machine, known, package):
    for name in ("apt-get", "dpkg-deb", "install", *FOR_HOSTS):
        machine.stand_in(name)
    machine.program("apt-cache", f"echo {known}")
    assert machine.run("install-system", "test-hosts").returncode == 0
    commands = [call.split() for call in machine.calls()]
    assert [(words[0], words[1]) for words in commands] == [
        ("apt-get", "update"),
        ("apt-get", "download"),
        ("dpkg-deb", "--extract"),
        ("install", "-D"),
    ]
    assert (commands[1][-1], commands[3][-1]) == (package, "/usr/local/bin/promtool")


def test_an_unknown_need_is_a_wrong_call(machine):
    done = machine.run("install-system", "mpi")
    assert done.returncode == 2
    assert "'mpi'" in done.stderr


def test_the_default_python_is_taken_if_it_fits(machine):
    default = machine.python("python3")
    machine.python("python3.12")
    assert machine.run("find-python").stdout == f"{default}\n"


@pytest.mark.parametrize("pretence", [TOO_NEW, TOO_OLD, NO_VENV, STATIC, "sys.exit(127)"])
def test_a_python_that_does_not_fit_is_passed_over(machine, pretence):
    machine.python("python3", pretence)
    fitting = machine.python("python3.10")
    assert machine.run("find-python").stdout == f"{fitting}\n"


@pytest.mark.parametrize(
    ("pretence", "reason"),
    [
        (TOO_NEW, "is Python 3.13.1"),
        (TOO_OLD, "is Python 3.9.2"),
        (NO_VENV, "cannot make a virtual environment"),
        (STATIC, "has no shared libpython"),
        ("sys.exit(127)", "does not run"),
    ],
)
def test_a_named_python_that_does_not_fit_says_why_and_which_to_install(machine, pretence, reason):
    machine.python("python3")
    machine.python("mine", pretence)
    done = machine.run("find-python", PYTHON="mine")
    assert (done.returncode, done.stdout) == (1, "")
    assert f"mine {reason}." in done.stderr
    assert "Install Python 3.12" in done.stderr


def test_a_named_python_that_is_absent_says_so(machine):
    done = machine.run("find-python", PYTHON="python3.12")
    assert done.returncode == 1
    assert "python3.12 was not found." in done.stderr


def test_an_old_system_is_not_told_to_install_a_python(machine):
    machine.python("python3", OLD_GLIBC)
    done = machine.run("find-python")
    assert done.returncode == 1
    assert "glibc 2.35 or later" in done.stderr
    assert "python3 runs on glibc 2.31." in done.stderr
    assert "Install Python" not in done.stderr


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "my checkout"
    shutil.copytree(CHECKOUT / "scripts", folder / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


@pytest.fixture
def installs(machine, checkout):
    """`installs(extras)` says whether that made pip install. The environment is a stand-in."""
    (checkout / "venv/bin").mkdir(parents=True)
    python = machine.stand_in("python", then='[ "$3" != install ] || exit "$PIP_STATUS"')
    python.rename(checkout / "venv/bin/python")

    def installs(extras, pip_status=0):
        before = len(machine.calls())
        done = machine.run("install-venv", "venv", extras, cwd=checkout, PIP_STATUS=str(pip_status))
        assert done.returncode == pip_status, done.stderr
        return any(f"--editable .[{extras}]" in call for call in machine.calls()[before:])

    return installs


def test_the_environment_is_installed_again_only_when_it_lacks_something(installs, checkout):
    asked = ["demo", "demo", "demo,dev", "demo,dev", "demo"]
    assert [installs(extras) for extras in asked] == [True, False, True, False, False]
    (checkout / "constraints.txt").write_text("numpy==1.26.3\n")
    assert installs("demo")


def test_a_failed_installation_is_tried_again(installs):
    assert installs("demo", pip_status=1)
    assert installs("demo")
