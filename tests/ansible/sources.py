"""What there is to install: wheels and a git repository, made from copies of this checkout."""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile

import msgspec

from tests.hosts import cache, image, needs

_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
_PYPROJECT = image.CHECKOUT / "pyproject.toml"
_PROJECT = msgspec.toml.decode(_PYPROJECT.read_bytes())
VERSION = _PROJECT["project"]["version"]
RELEASE = "2b59734851671c49c219d263724ba4e0b6193755"  # the commit of 0.2.0
_DROPPED = "sdnotify==0.3.2"


def dependencies():
    """Return a folder with the wheels that a plain install of trtd needs, so without Triton."""
    requirements = _PROJECT["project"]["dependencies"]
    offline = ("--no-index", "--find-links", image.wheels())
    return _cached("plain-wheels", "wheel", "--wheel-dir", *offline, *requirements)


def build_tools():
    """Return a folder in which what builds trtd's wheel is installed."""
    constraints = ("--constraint", image.CHECKOUT / "constraints.txt")
    requirements = _PROJECT["build-system"]["requires"]
    return _cached("build-tools", "install", "--target", *constraints, *requirements)


def _cached(name, verb, folder_option, *arguments):
    def make(draft):
        pip = (*_PIP, "--python", image.debian() / "usr/bin/python3")
        subprocess.run([*pip, verb, folder_option, draft, *arguments], check=True, umask=0o022)

    return cache.ensure(cache.entry(name, image.wheels().name, arguments), make)


def edited_wheel(wheel, folder, edits, *, version=VERSION):
    """Return a copy of the wheel. `edits` maps a file's name to a pattern and its replacement."""
    folder.mkdir(parents=True)
    was, becomes = f"trtd-{VERSION}", f"trtd-{version}"
    edits = edits | {f"{was}.dist-info/METADATA": ("^Version: .*", f"Version: {version}")}
    copy = folder / wheel.name.replace(was, becomes)
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(copy, "w") as new:
        assert set(edits) <= set(old.namelist())
        for name in old.namelist():
            content = old.read(name)
            if name in edits:
                content = replaced(content.decode(), *edits[name])
            elif name.endswith(".dist-info/RECORD"):
                content = content.decode().replace(was, becomes)
            new.writestr(name.replace(was, becomes), content)
    return copy


def released():
    """Return a folder with the wheel of 0.2.0, built from its commit, and what only it needs."""

    def build(draft):
        archive = subprocess.run([*git, "archive", RELEASE], capture_output=True, check=True).stdout
        with tempfile.TemporaryDirectory() as source:
            subprocess.run(["tar", "-xC", source], input=archive, check=True)
            command = (sys.executable, "-m", "build", "--wheel", "--no-isolation")
            subprocess.run([*command, "--outdir", draft, source], check=True, umask=0o022)
        # It comes as source. An older pip would build it here, and fail for want of `wheel`.
        pip = (*_PIP, "wheel", "--use-pep517", "--wheel-dir", draft)
        subprocess.run([*pip, _DROPPED], check=True, umask=0o022)

    git = ("git", "-C", image.CHECKOUT)
    if subprocess.run([*git, "cat-file", "-e", RELEASE], check=False).returncode:
        needs.skip_outside_ci("This checkout lacks the commit of 0.2.0.")
    return cache.ensure(cache.entry("release", RELEASE, _DROPPED), build)


def repository(folder, *, version, tag):
    """Make a git repository of this checkout's package, with another version in its unit too."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(image.CHECKOUT / "trtd", folder / "trtd", ignore=ignored)
    shutil.copy(image.CHECKOUT / "README.md", folder)
    project = replaced(_PYPROJECT.read_text(), r'^version = ".*"', f'version = "{version}"')
    (folder / "pyproject.toml").write_text(project)
    unit = folder / "trtd/_files/units/trtd@.service"
    unit.write_text(replaced(unit.read_text(), "^Description=", f"Description={version} "))
    commit(folder, tag)


def replaced(text, pattern, replacement):
    new, count = re.subn(pattern, replacement, text, count=1, flags=re.MULTILINE)
    assert count == 1, f"Nothing matches {pattern}"
    return new


def commit(folder, tag):
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (("init", "-q"), ("add", "."), ("commit", "-qm", tag), ("tag", "-am", tag, tag)):
        subprocess.run([*git, *words], check=True, env={"PATH": "/usr/bin:/bin:/usr/local/bin"})
