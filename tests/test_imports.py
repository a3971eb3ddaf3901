"""Imports point one way, implementations stay behind their interfaces, and deciding is pure."""

import ast
import collections
import graphlib
import importlib.util
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
# Each package may import only those before it.
ORDER = [
    *("_causes", "_supervisor", "_words", "_sizes", "_findings", "_aio"),
    *("_spec", "_planning", "_explain", "_core"),
    *("_host", "_launchers", "_servers", "_survey", "_runtime"),
    *("_mesh", "_collective", "_daemon", "_slurm", "_demo", "_gateway", "_api", "_cli"),
]
# All who may import from each implementation.
BEHIND_AN_INTERFACE = {
    "trtd._servers.triton": (
        "trtd._servers.registry",
        "trtd._gateway.triton",  # is a client of Triton
        "trtd._api.init",  # drafts a spec for a Triton repository
        "trtd._demo",  # serves one
    ),
    "trtd._servers.trtllm_serve": ("trtd._servers.registry",),
    "trtd._servers.vllm": ("trtd._servers.registry",),
    "trtd._launchers.direct": ("trtd._servers.registry",),
    "trtd._launchers.mpirun": (
        "trtd._servers.registry",
        "trtd._collective.participant",  # tests MPI itself
        "trtd._demo",
    ),
}
PURE_PACKAGES = (
    "trtd._planning",
    "trtd._explain",
    "trtd._core",
    *(f"trtd._slurm.{name}" for name in ("policy", "renewal_policy", "sbatch_options")),
)
PURE_PACKAGES += ("trtd._supervisor.policy",)
# All that they, and the modules that they import, may take from outside trtd.
PURE_LIBRARIES = (
    *("collections", "dataclasses", "enum", "functools", "hashlib", "ipaddress", "itertools"),
    *("json", "math", "re", "typing", "pathlib.Path", "os.fsdecode", "os.fsencode"),
    *("ahocorasick_rs", "msgspec", "packaging"),
)
EXCUSED = {"trtd._words": {"time.localtime", "time.strftime"}}  # it formats a time that it is given
IMPURE_BUILTINS = {"open", "print", "input", "exec", "eval", "__import__"}
# The methods of a path that ask the system. `replace` and `group` would match other types' too.
IMPURE_METHODS = {
    *("absolute", "chmod", "cwd", "exists", "expanduser", "glob", "home", "is_dir", "is_file"),
    *("is_symlink", "iterdir", "lstat", "mkdir", "open", "read_bytes", "read_text", "readlink"),
    *("rename", "resolve", "rglob", "rmdir", "samefile", "stat", "symlink_to", "touch", "unlink"),
    *("write_bytes", "write_text"),
}

TREES = {
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in CHECKOUT.glob("trtd/**/*.py")
    if path != CHECKOUT / "trtd/__init__.py"
}


def is_within(name, *prefixes):
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def names_imported(tree, package=""):
    """Yield `a.b` for `from a import b` and for `import a.b`, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{each.name}" for each in node.names)


def module_of(name):
    """Return the module of trtd that is `name` or defines it."""
    parent = name.rpartition(".")[0]
    (module, *_) = [
        m for m in (name, f"{name}.__init__", parent, f"{parent}.__init__") if m in TREES
    ]
    return module


NAMES = {m: set(names_imported(tree, m.rpartition(".")[0])) for m, tree in TREES.items()}
IMPORTS = {m: {module_of(name) for name in NAMES[m] if is_within(name, "trtd")} for m in TREES}
EDGES = [(module, imported) for module in IMPORTS for imported in sorted(IMPORTS[module])]


def package_of(module):
    return module.split(".")[1]


def test_each_package_imports_only_earlier_ones():
    assert sorted(ORDER) == sorted(set(map(package_of, TREES)))
    place = {module: ORDER.index(package_of(module)) for module in TREES}
    assert [(one, other) for one, other in EDGES if place[other] > place[one]] == []


def test_no_subpackages_of_one_package_import_each_other_in_a_circle():
    graph = collections.defaultdict(set)
    for one, other in EDGES:
        ours, theirs = one.split(".")[:-1], other.split(".")[:-1]
        # Where their folders first differ. A package and its own subpackage never do.
        for depth in range(1, min(len(ours), len(theirs)) + 1):
            if ours[:depth] != theirs[:depth]:
                graph[".".join(ours[:depth])].add(".".join(theirs[:depth]))
                break
    assert "trtd._servers.triton.repository" in graph["trtd._servers.triton.health"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the circle


def test_no_modules_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(IMPORTS)


@pytest.mark.parametrize("implementation", BEHIND_AN_INTERFACE)
def test_an_implementation_is_reached_only_through_its_interface(implementation):
    importers = {one for one, other in EDGES if is_within(other, implementation)}
    assert "trtd._servers.registry" in importers
    allowed = (implementation, *BEHIND_AN_INTERFACE[implementation])
    assert {each for each in importers if not is_within(each, *allowed)} == set()


def test_every_implementation_in_the_registry_is_held_to_that():
    packages = {module.rpartition(".")[0] for module in IMPORTS["trtd._servers.registry"]}
    assert {each for each in packages if each.count(".") > 1} == set(BEHIND_AN_INTERFACE)


def test_only_the_commands_import_click():
    users = {m for m in TREES if any(is_within(name, "click") for name in NAMES[m])}
    assert set(map(package_of, users)) == {"_cli"}


def impurities(tree):
    """Return what a module uses that can read a clock, a file or the network, or change one."""
    used = {name for name in names_imported(tree) if not is_within(name, "trtd")}
    outermost = {node for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    outermost -= {node.value for node in outermost}
    for module in {"os", "time"} & used:  # these are judged by each function that is used
        used.remove(module)
        used |= {name for name in map(ast.unparse, outermost) if name.startswith(f"{module}.")}
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return {
        *(name for name in used if not is_within(name, *PURE_LIBRARIES)),
        *(IMPURE_BUILTINS & {each.id for each in called if isinstance(each, ast.Name)}),
        *(IMPURE_METHODS & {each.attr for each in called if isinstance(each, ast.Attribute)}),
    }


@pytest.mark.parametrize("package", PURE_PACKAGES)
def test_a_deciding_package_is_pure_and_so_is_all_that_it_imports(package):
    reached = [module for module in TREES if is_within(module, package)]
    assert reached
    for module in reached:
        reached += IMPORTS[module].difference(reached)
    found = {module: impurities(TREES[module]) - EXCUSED.get(module, set()) for module in reached}
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import time\ntime.time()", {"time.time"}),
        ("def later():\n    from random import choice", {"random.choice"}),
        ("import os\nos.environ.get('A')", {"os.environ.get"}),
        ("import os\nos.path.getsize(os.fsdecode(b'a'))", {"os.path.getsize"}),
        ("from os import getpid", {"os.getpid"}),
        ("from pathlib import Path\n(Path('a') / 'b').read_text()", {"read_text"}),
        ("open('a')", {"open"}),
        ("import os, re\nfrom pathlib import Path\nos.fsencode(Path('a') / 'b')", set()),
    ],
)
def test_what_counts_as_impure(source, found):
    assert impurities(ast.parse(source)) == found


def test_the_supervisor_imports_only_the_standard_library_and_all_of_it_at_its_start():
    own = [module for module in TREES if is_within(module, "trtd._supervisor", "trtd._causes")]
    used = {name.partition(".")[0] for module in own for name in NAMES[module]}
    assert used - sys.stdlib_module_names == {"trtd"}
    nodes = (node for module in own for node in ast.walk(TREES[module]))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    assert [name for each in functions for name in names_imported(each)] == []
