"""The manual says what the code does."""

import re
import typing
from pathlib import Path

import msgspec
import pytest

from tests.test_imports import ORDER
from trtd._cli.trtctl import main as trtctl
from trtd._core import view
from trtd._core.head.state import Phase
from trtd._daemon.protocol import Status

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
REFERENCE = (CHECKOUT / "docs/reference.md").read_text(encoding="utf-8")
ARCHITECTURE = (CHECKOUT / "docs/architecture.md").read_text(encoding="utf-8")
# A path from the top of the checkout, and not the end of another, such as /etc/trtd/NAME.toml.
SOURCE_PATH = (
    r"(?<![\w/.-])(?:trtd|tests|benchmarks|examples|units|slurm|containers|ansible)/[\w/.*@-]+"
)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^) ]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    paths = re.findall(SOURCE_PATH, page.read_text(encoding="utf-8"))
    assert [path for path in paths if not any(CHECKOUT.glob(path.rstrip("/.")))] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_their_options_exist(page):
    text = page.read_text(encoding="utf-8")
    for name, rest in re.findall(r"trtctl ([a-z][a-z-]*)([^`\n#|]*)", text):
        command = trtctl.commands[name]
        parts = [command, *getattr(command, "commands", {}).values()]
        known = {option for part in parts for each in part.params for option in each.opts}
        assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= {*known, "--help"}, name + rest


def test_the_architecture_names_functions_and_classes_that_their_files_define():
    places = re.findall(rf"`(\w+)` in `({SOURCE_PATH})`", ARCHITECTURE)
    assert places
    for name, path in places:
        source = (CHECKOUT / path).read_text(encoding="utf-8")
        assert re.search(rf"\b(def|class) {name}\b", source), (name, path)


def test_the_architecture_has_every_package_in_the_order_of_imports():
    packages = [name for name in ORDER if (CHECKOUT / "trtd" / name).is_dir()]
    assert re.findall(r"^\| `trtd/(\w+)/` \|", ARCHITECTURE, re.MULTILINE) == packages


def test_the_architecture_draws_and_describes_every_phase_of_the_head():
    section = ARCHITECTURE.split("\n## The head's phases\n")[1].split("\n## ")[0]
    _, picture, table = section.split("```")
    phases = {phase.__name__ for phase in typing.get_args(Phase)}
    assert set(re.findall(r"\w+", picture)) == phases
    assert set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) == phases


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_reference_has_every_command():
    assert set(re.findall(r"^\| `trtctl ([\w-]+)", REFERENCE, re.MULTILINE)) == set(trtctl.commands)


def test_the_reference_knows_which_commands_print_json():
    def takes_json(command):
        subcommands = getattr(command, "commands", {}).values()
        options = [option for parameter in command.params for option in parameter.opts]
        return "--json" in options or any(map(takes_json, subcommands))

    plain = {name for name, command in trtctl.commands.items() if not takes_json(command)}
    assert plain == {"keygen", "completion", "demo", "demo-model"}
    assert "but `keygen`, `completion` and the demo's take `--json`" in REFERENCE


def test_the_reference_has_every_field_state_and_role_of_the_status():
    kinds = (Status, view.MemberView, view.RankView, view.ReloadView, view.Endpoints)
    kinds += (view.ReplicaView, view.RolloutView)
    names = [field.encode_name for kind in kinds for field in msgspec.structs.fields(kind)]
    names += [*typing.get_args(view.LiveState), *typing.get_args(view.Role)]
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []


def test_the_reference_has_every_metric():
    files = CHECKOUT.glob("trtd/_daemon/*metrics.py")
    source = "".join(each.read_text(encoding="utf-8") for each in files)
    exported = {f"trtd_{name}" for name in re.findall(r'\bgauge\(\s*"(\w+)"', source)}
    exported |= {f"trtd_{name}_total" for name in re.findall(r'\bcounter\(\s*"(\w+)"', source)}
    assert set(re.findall(r"^\| `(trtd_\w+)`", REFERENCE, re.MULTILINE)) == exported
