"""The wheel, the sdist and a git URL, each installed with pip and used outside the checkout."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.packages.support import CHECKOUT, SHIPPED
from tests.repositories import engine_repository

pytestmark = pytest.mark.index

LOG = "E0101 00:00:00.000000 1 main.cc:1] Socket '0.0.0.0:8001' already in use\n"


def run(*command, **options):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=900, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, folder, runtime):
        self.folder, self.bin = folder, folder / "venv/bin"
        run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
        (self.site,) = folder.glob("venv/lib/*/site-packages")
        variables = {"TRTD_RUNTIME_DIR": runtime, "XDG_STATE_HOME": str(folder / "state")}
        variables |= {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
        self.options = {"cwd": folder, "env": {**os.environ, **variables}}

    def pip(self, *words):
        run(sys.executable, "-m", "pip", "--python", self.bin / "python", *words, cwd=self.folder)

    def install(self, *words):
        self.pip("install", "--no-compile", *words)  # most modules are never imported

    def trtctl(self, *words):
        return run(self.bin / "trtctl", *words, **self.options)

    def assert_has_the_files(self):
        folder = self.site / "trtd/_files"
        found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/*")}
        assert found == {name: (CHECKOUT / name).read_bytes() for name in SHIPPED}
        assert f"\nExecStart={self.bin}/trtd run %i\n" in self.trtctl("files", "trtd@.service")


@pytest.fixture(scope="module")
def runtime():
    with tempfile.TemporaryDirectory(prefix="trtd-run-") as folder:
        yield folder


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """`build` makes the sdist, and from that the wheel."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT)
    return folder


@pytest.fixture(scope="module")
def wheel(dist):
    (path,) = dist.glob("*.whl")
    return path.as_uri()


@pytest.fixture
def git(tmp_path):
    """A repository of the files as they are now, committed in the checkout or not."""
    repository = tmp_path / "trtd.git"
    run("git", "init", "--bare", repository)
    git = ["git", f"--git-dir={repository}", f"--work-tree={CHECKOUT}"]
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "add", "--all", cwd=CHECKOUT)
    run(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=All", cwd=CHECKOUT)
    return f"git+file://localhost{repository}"  # pip before 24 wants a host there


@pytest.fixture(scope="module")
def plain(wheel, tmp_path_factory, runtime):
    """With no constraints: the versions that a user gets today."""
    made = Environment(tmp_path_factory.mktemp("plain"), runtime)
    made.install(wheel)
    return made


@pytest.fixture(scope="module")
def shared(tmp_path_factory, runtime):
    """The second test to use it finds the dependencies there."""
    return Environment(tmp_path_factory.mktemp("demo"), runtime)


def nvidia_binaries(site):
    """Of the packages that NVIDIA makes, the files that are machine code."""
    names = ("nvidia", "triton", "cuda", "tensorrt", "perf")
    return {
        f"{package.name}: {file.name}"
        for package in metadata.distributions(path=[str(site)])
        if package.name.lower().startswith(names)
        or "nvidia" in f"{package.metadata.json.get('author', '')}".lower()
        for file in package.files
        if is_machine_code(Path(file.locate()))
    }


def is_machine_code(path):
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def test_the_sdist_has_the_folders_at_its_top_too(dist):
    (path,) = dist.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        names = {each.name.partition("/")[2] for each in archive if each.isfile()}
    assert {*SHIPPED, "Makefile", "ansible/.ansible-lint", "scripts/install-venv"} <= names


def test_the_plain_install_has_no_binary_of_nvidias(plain):
    assert (plain.site / "tritonclient").is_dir()
    assert nvidia_binaries(plain.site) == set()
    assert not (plain.site / "mpi4py").exists()


def test_the_plain_install_plans_checks_and_explains(plain):
    plain.assert_has_the_files()
    plain.trtctl("init", engine_repository(plain.folder, tp=4), "m.toml", "--hosts", "gpu[1-2]")
    plan = json.loads(plain.trtctl("plan", "m.toml", "--assume-gpus", "2", "--json"))
    assert [rank["host"] for rank in plan["ranks"]] == ["gpu1", "gpu1", "gpu2", "gpu2"]
    assert "0 errors" in plain.trtctl("check", "m.toml", "--offline")

    def failure(*words, **options):
        command = [plain.bin / "trtctl", *words]
        options |= {"capture_output": True, "text": True, **plain.options}
        done = subprocess.run(command, check=False, **options)
        assert done.returncode == 1
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    assert "[port-in-use]" in failure("explain", input=LOG)
    plain.trtctl("init", "repository", "here.toml", "--hosts", "127.0.0.2")
    with (plain.folder / "here.toml").open("a") as spec:
        spec.write("[env]\nPATH = '/absent'\n")
    assert "mpirun" in failure("check", "here.toml")
    assert "The demo needs the package nvidia-pytriton" in failure("demo", "--tiny")


@pytest.mark.cluster
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_with_the_extra_runs_the_demo(shared, source, request):
    shared.pip("uninstall", "--yes", "trtd")
    requirement = f"trtd[demo] @ {request.getfixturevalue(source)}"
    shared.install("--constraint", CHECKOUT / "constraints.txt", requirement)
    shared.assert_has_the_files()
    assert "nvidia-pytriton: tritonserver" in nvidia_binaries(shared.site)
    before, after = shared.trtctl("demo", "--tiny", "--tour", "--hosts", "2").split("Killing rank")
    assert "2 ranks on 2 hosts" in before
    assert "[rank-killed]" in after
