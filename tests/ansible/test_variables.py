"""From the variables to specs and to a release."""

import datetime
import runpy
import subprocess
import sys

import msgspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.ansible import sources
from tests.ansible.role import ROLE, filters
from tests.hosts.image import CHECKOUT
from trtd._servers.registry import server_for
from trtd._servers.triton.installation import USUAL_SERVER
from trtd._spec.reader import read_spec
from trtd._spec.schema import SERVER_NAMES

VARIABLES = {"source": "x", "install_dir": "/opt/trtd", "python": "python3", "new_key": False}
CHAT = {"name": "chat", "hosts": ["a", "b"], "spec": {"model_repository": "/m"}}
VALUES = st.recursive(
    st.text() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def desired(*deployments, **of_b):
    variables = VARIABLES | {"deployments": deployments}
    hosts = {"a": variables | {"address": "a"}, "b": variables | {"address": "10.0.0.2"} | of_b}
    return filters.desired({host: {"variables": each} for host, each in hosts.items()}, ["a", "b"])


def text_of(**keys):
    return desired(CHAT | {"spec": CHAT["spec"] | keys})["deployments"]["chat"]["text"]


@given(VALUES)
def test_any_value_survives_as_toml(value):
    assert msgspec.toml.decode(text_of(probe=value))["probe"] == value


def test_trtd_reads_the_spec(tmp_path):
    path = tmp_path / "chat.toml"
    path.write_text(text_of(host={"10.0.0.2": {"gpus": [1]}}, env={"A": "\x7f\n"}, head=None))
    spec = read_spec(path)
    assert list(spec.hosts) == ["a", "10.0.0.2"]
    assert spec.key_file == tmp_path / "chat.key"
    assert spec.env == {"A": "\x7f\n"}


def test_a_controller_without_the_toml_writer_is_told_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "tomli_w", None)
    plugin = runpy.run_path(str(ROLE / "filter_plugins/trtd_specs.py"))
    [problem] = plugin["desired"]({}, [])["problems"]
    assert f"{sys.executable}, lacks tomli-w" in problem


def test_the_survey_looks_for_triton_where_trtd_does():
    assert USUAL_SERVER in filters.prerequisites([CHAT])["chat"]["programs"]["tritonserver"]


@pytest.mark.parametrize(
    ("server", "programs"),
    [
        ("trtllm-serve", {"trtllm_serve": ["trtllm-serve"], "mpirun": ["mpirun"]}),
        ("vllm", {"vllm": ["vllm"]}),
    ],
)
def test_another_server_needs_only_its_own_programs(tmp_path, server, programs):
    chat = CHAT | {"spec": {"server": server, "model": "org/llama", "tensor_parallel": 2}}
    assert filters.prerequisites([chat])["chat"]["programs"] == programs
    (tmp_path / "chat.toml").write_text(desired(chat)["deployments"]["chat"]["text"])
    spec = read_spec(tmp_path / "chat.toml")
    assert [server_for(spec).guess_program(spec)] == next(iter(programs.values()))


def test_the_role_knows_every_server():
    [problem] = desired(CHAT | {"spec": {"server": "sglang"}})["problems"]
    assert problem.endswith(f"one of {', '.join(SERVER_NAMES)}.")


def test_the_order_of_the_variables_is_no_change():
    assert text_of(env={"A": 1, "B": 2}, head="a") == text_of(head="a", env={"B": 2, "A": 1})


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"name": "../x"}, "A name is text of"),
        ({"name": "chat.toml"}, "A name is text of"),
        ({"name": 7}, "A name is text of"),
        ({"hosts": "gpu[01-03]"}, "`hosts` must be a list"),
        ({"hosts": [["a", "b"]]}, "`hosts` must be a list of names"),
        ({"spec": "model_repository=/m"}, "`spec` must be a mapping"),
        ({"hosts": ["a", "c"]}, "The inventory has no c."),
        ({"proxy": "a"}, "`proxy` must be a mapping"),
        ({"proxy": {"hosts": ["lb"]}}, "The inventory has no lb."),
        ({"proxy": {"hosts": ["a"], "args": "--hold 5"}}, "must be a list of words"),
        ({"hosts": ["a", "a"]}, "names a host twice"),
        ({"spec": None}, "no `model_repository`"),
        ({"spec": {"model": "/m"}}, "needs a `server`"),
        ({"spec": CHAT["spec"] | {"server": "vllm"}}, "no `model`."),
        ({"spec": CHAT["spec"] | {"server": ["vllm"]}}, "It must be one of"),
        ({"spec": CHAT["spec"] | {"hostfile": "h"}}, "The role writes the host list"),
        ({"spec": CHAT["spec"] | {"env": {"DAY": datetime.date(2026, 1, 1)}}}, "`env.DAY` holds"),
    ],
)
def test_a_wrong_deployment_is_explained(keys, words):
    filters.prerequisites([CHAT | keys])  # the survey comes first
    [problem] = desired(CHAT | keys)["problems"]
    assert words in problem


@pytest.mark.parametrize(
    ("of_b", "words"),
    [
        ({"source": "y"}, "trtd_source differs between the hosts"),
        ({"deployments": []}, "alike on all its hosts"),
        ({"deployments": [CHAT | {"hosts": ["b"]}]}, "alike on all its hosts"),
    ],
)
def test_hosts_must_agree(of_b, words):
    [problem] = desired(CHAT, **of_b)["problems"]
    assert words in problem


def test_a_folder_is_known_by_the_content_of_all_its_wheels(tmp_path):
    def env(python="python3"):
        return filters.with_env(filters.release(str(tmp_path), {}), "/opt/trtd", python)["env"]

    (tmp_path / "trtd-1.0-py3-none-any.whl").write_text("one")
    envs = [env(), env("python3.12")]
    for name in ("trtd-1.0-py3-none-any.whl", "click-8-py3-none-any.whl"):
        (tmp_path / name).write_text("two")
        envs.append(env())
    assert len(set(envs)) == 4
    assert env() == envs[-1]


@pytest.mark.parametrize("wheels", [[], ["trtd-1-any.whl", "trtd-2-any.whl"]])
def test_a_folder_must_hold_one_trtd(tmp_path, wheels):
    for name in wheels:
        (tmp_path / name).touch()
    assert f"It has {len(wheels)}." in filters.release(str(tmp_path), {})["problem"]


@pytest.mark.hosts  # for git, which only these tests' machines need have
def test_a_git_ref_is_known_by_its_commit(tmp_path):
    def release(ref, folder=tmp_path):
        source = f"git+file://{folder}{ref}"
        command = ["git", "ls-remote", "--", *filters.ls_remote_args(source)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        refs = {"rc": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
        return filters.release(source, refs)

    commits = []
    for tag in ("v1", "v2"):
        (tmp_path / tag).touch()
        sources.commit(tmp_path, tag)
        [branch] = (tmp_path / ".git/refs/heads").iterdir()
        commits.append(branch.read_text().strip())
    refs = ("@v1", f"@{commits[0]}", f"@{branch.name}", "")
    assert [release(ref)["digest"] for ref in refs] == [commits[0]] * 2 + [commits[1]] * 2
    assert "has no branch or tag v3" in release("@v3")["problem"]
    assert "The hosts need git, and access" in release("", tmp_path / "absent")["problem"]


def test_a_user_in_a_git_url_is_no_ref():
    url = "ssh://git@example.com/trtd.git"
    assert filters.ls_remote_args(f"git+{url}")[:2] == [url, "HEAD"]
    assert filters.ls_remote_args(f"git+{url}@a/b")[:2] == [url, "a/b"]


def test_a_fragment_goes_to_pip_and_not_to_git():
    url, commit = "https://example.com/trtd.git", "c" * 40
    source = f"git+{url}@v1#egg=trtd"
    assert filters.ls_remote_args(source)[:2] == [url, "v1"]
    release = filters.release(source, {"rc": 0, "stdout": f"{commit}\trefs/tags/v1"})
    assert release["url"] == f"{url}@{commit}#egg=trtd"


def test_the_defaults_the_argument_specs_and_the_manual_agree():
    defaults = yaml.safe_load((ROLE / "defaults/main.yml").read_text())
    entries = yaml.safe_load((ROLE / "meta/argument_specs.yml").read_text())["argument_specs"]
    options = {name: each for entry in entries.values() for name, each in entry["options"].items()}
    assert set(options) == {*defaults, "trtd_source"}
    assert all(defaults[k] == v["default"] for k, v in options.items() if "default" in v)
    manual = (CHECKOUT / "docs/ansible.md").read_text(encoding="utf-8")
    assert [name for name in options if f"\n| `{name}` |" not in manual] == []


def test_a_host_whose_setpriv_is_too_old_is_refused_in_plain_words(tmp_path):
    (tmp_path / "setpriv").write_text("#!/bin/sh\necho ' --reuid <uid>'\n")
    (tmp_path / "setpriv").chmod(0o755)
    command = [sys.executable, ROLE / "files/survey.py", "{}"]
    done = subprocess.run(command, env={"PATH": tmp_path}, capture_output=True, check=False)
    assert (done.returncode, b"RHEL 8" in done.stderr) == (1, True)
