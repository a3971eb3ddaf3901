"""Help, its examples, and the version."""

import re
import shlex
import subprocess
import sys

import msgspec
import pytest
from click.testing import CliRunner

from tests.cli.support import run
from tests.packages.support import CHECKOUT
from trtd._cli import trtctl, trtd
from trtd._cli.examples import EXAMPLES

PROGRAMS = {"trtd": trtd.main, "trtctl": trtctl.main}
CALL = re.compile(r"(?:^|[ (/])(trtd|trtctl) (?!trtctl )([^|>)]*)")


def walk(words, command):
    yield words, command
    for name, each in getattr(command, "commands", {}).items():
        yield from walk(f"{words} {name}", each)


COMMANDS = dict(pair for program in PROGRAMS.items() for pair in walk(*program))


def calls(words):
    lines = [line.strip() for line in EXAMPLES[words].splitlines()]
    return [call for line in lines if not line.startswith("#") for call in CALL.findall(line)]


@pytest.fixture
def parse(monkeypatch):
    """`parse(program, arguments)` runs no command, and gives the exit status and those reached."""
    reached = []
    for words, command in COMMANDS.items():
        monkeypatch.setattr(command, "callback", lambda _words=words, **_: reached.append(_words))

    def parse(program, arguments):
        reached.clear()
        done = CliRunner().invoke(PROGRAMS[program], shlex.split(arguments))
        return done.exit_code, list(reached)

    return parse


def test_the_examples_are_of_all_commands_and_no_others():
    assert sorted(EXAMPLES) == sorted(COMMANDS)


@pytest.mark.parametrize("words", COMMANDS)
def test_help_ends_with_examples_that_parse_and_call_the_command(words, parse):
    program, *rest = words.split()
    shown = CliRunner().invoke(PROGRAMS[program], [*rest, "--help"]).output
    assert shown.partition("Examples:")[2].split() == EXAMPLES[words].split()
    parsed = {call: parse(*call) for call in calls(words)}
    assert [call for call, (status, _) in parsed.items() if status] == []
    assert any(words in reached for _, reached in parsed.values())


def test_a_wrong_example_would_not_parse(parse):
    assert parse("trtctl", "quarantine clear --gpus 3")[0] == 2


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_list_of_commands_cuts_no_summary_short(program):
    listed = CliRunner().invoke(PROGRAMS[program], ["-h"]).output.partition("Commands:")[2]
    assert "..." not in listed
    assert all(each.help for each in PROGRAMS[program].commands.values())


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_version_is_the_projects(program, tmp_path):
    version = msgspec.toml.decode((CHECKOUT / "pyproject.toml").read_bytes())["project"]["version"]
    assert run(tmp_path, program, "--version").stdout == f"{program}, version {version}\n"


def test_a_command_does_not_import_what_only_others_need():
    def imported_by(commands):
        code = f"import sys, trtd._cli.trtctl as it; {commands}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    of_others = {"trtd._api.reload", "trtd._planning.planner", "zmq", "asyncio"}
    assert of_others & imported_by("it.main.commands['status']") == set()
    heavy = {
        "click.shell_completion",
        "importlib.metadata",
        "numpy",
        "trtd._api.check",
        "trtd._api.explain",
        "trtd._servers.triton.repository.model",
    }
    assert heavy & imported_by("list(it.main.commands.values())") == set()
