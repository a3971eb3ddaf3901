"""What there is to install: wheels and a git repository, made from copies of this checkout."""

import re
import shutil
import subprocess
import sys
import zipfile

import msgspec

from tests.hosts import cache, image

_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
_PROJECT = msgspec.toml.decode((image.CHECKOUT / "pyproject.toml").read_bytes())
VERSION = _PROJECT["project"]["version"]


def dependencies():
    """The wheels of a plain install. So no environment of the role's holds Triton."""
    requirements = _PROJECT["project"]["dependencies"]
    return _wheels("plain-wheels", "--no-index", "--find-links", image.wheels(), *requirements)


def build_tools():
    constraints = ("--constraint", image.CHECKOUT / "constraints.txt")
    return _wheels("build-wheels", *constraints, *_PROJECT["build-system"]["requires"])


def _wheels(name, *arguments):
    def fetch(draft):
        pip = (*_PIP, "--python", image.debian() / "usr/bin/python3")
        subprocess.run([*pip, "wheel", "--wheel-dir", draft, *arguments], check=True)

    return cache.ensure(cache.entry(name, image.wheels().name, arguments), fetch)


def tree(folder, *, version=VERSION):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(image.CHECKOUT / "trtd", folder / "trtd", ignore=ignored)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(image.CHECKOUT / name, folder)
    edit(folder / "pyproject.toml", r'^version = ".*"', f'version = "{version}"')
    return folder


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1, flags=re.MULTILINE)
    assert count == 1, f"{path} has no {pattern}"
    path.write_text(text)


def wheel(folder):
    offline = ("--no-deps", "--no-index", "--find-links", build_tools())
    subprocess.run([*_PIP, "wheel", *offline, "--wheel-dir", folder / "dist", folder], check=True)
    [built] = (folder / "dist").glob("*.whl")
    return built


def unpack(built, folder):
    with zipfile.ZipFile(built) as archive:
        archive.extractall(folder)
    return folder


def commit(folder, tag):
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (("init", "-q"), ("add", "."), ("commit", "-qm", tag), ("tag", "-am", tag, tag)):
        subprocess.run([*git, *words], check=True, env={"PATH": "/usr/bin:/bin:/usr/local/bin"})
