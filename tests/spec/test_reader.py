import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.spec.support import SAVED_FORMS, refusals, seeded, words, write
from trtd._findings import TrtdError
from trtd._spec.keys import KEYS
from trtd._spec.reader import read_spec
from trtd._spec.schema import HostSettings, Ports, Spec, Timeouts

BASE = 'model_repository = "/m"\nhosts = "gpu[01-03]"\n'
FULL = """\
model_repository = "../models/m"
hosts = ["b.test", "a[09-10]"]
head = "B"
tritonserver = "./bin/tritonserver"
mpirun = "mpirun.openmpi"
server_args = [
  "--log-verbose=1",
]
env_file = "m.env"
key_file = "/keys/k"
state_dir = "state"
ranks_per_host = 2
port_base = 9000
http_port = 80
gather_timeout = 0
load_timeout = 60.5
host_timeout = 4
stop_timeout = 2
gpus = [1, "0", "gpu-AB12"]
interface = "ib0"
rdma_devices = ["mlx5_0:1"]
[env]
NCCL_DEBUG = "WARN"
OMP_NUM_THREADS = 4
[host."A[09-10]"]
interface = "10.1.2.3/16"
declared_gpus = 2
[host."a10.test"]
gpus = []
listen_address = "10.1.0.10"
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mixtral.toml"


def test_two_keys_are_enough(path):
    assert read_spec(write(path, BASE)) == Spec(
        name="mixtral",
        path=path,
        model_repository=Path("/m"),
        hosts=dict.fromkeys(["gpu01", "gpu02", "gpu03"], HostSettings()),
        key_file=path.parent / "cluster.key",
    )


def test_overrides(tmp_path):
    folder = tmp_path / "mes d\u00e9ploiements"
    spec = read_spec(write(folder / "m.toml", FULL))
    gpus, rdma = (1, 0, "GPU-ab12"), {"rdma_devices": ("mlx5_0:1",)}
    own = {"interface": "10.1.0.0/16", "declared_gpus": ("0", "1"), **rdma}
    assert list(spec.hosts) == ["b.test", "a09", "a10"]
    assert spec == Spec(
        name="m",
        path=folder / "m.toml",
        model_repository=tmp_path / "models/m",
        hosts={
            "b.test": HostSettings(gpus=gpus, interface="ib0", **rdma),
            "a09": HostSettings(gpus=gpus, **own),
            "a10": HostSettings(gpus=(), listen_address="10.1.0.10", **own),
        },
        key_file=Path("/keys/k"),
        head="b.test",
        tritonserver=str(folder / "bin/tritonserver"),
        mpirun="mpirun.openmpi",
        server_args=("--log-verbose=1",),
        env={"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "4"},
        env_file=folder / "m.env",
        state_dir=folder / "state",
        ranks_per_host=2,
        ports=Ports(
            http=80,
            grpc=9001,
            metrics=9002,
            mesh=9003,
            health=9004,
            mpi_control=range(9010, 9040),
            mpi_data=range(9040, 9080),
        ),
        timeouts=Timeouts(gather=0, load=60.5, host=4, stop=2),
    )


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_as_people_save_it(path, form):
    clean = read_spec(write(path, FULL))
    assert read_spec(write(path, SAVED_FORMS[form](FULL))) == clean


@pytest.mark.parametrize("name", ["mod\u00e8le 8x7B", "-rf", "a;b $(id) 'c'", "a#b"])
def test_paths_start_at_the_spec_and_stay_text(tmp_path, monkeypatch, name):
    write(tmp_path / "etc" / name, "b slots=2\na\n")
    write(tmp_path / "etc/s.toml", f'model_repository = "{name}"\nhostfile = "{name}"')
    monkeypatch.chdir(tmp_path)
    spec = read_spec(Path("etc/s.toml"))
    assert spec.model_repository == tmp_path / "etc" / name
    assert list(spec.hosts.items()) == [("b", HostSettings(slots=2)), ("a", HostSettings())]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('model_repository = "/m"', "no `hosts` or `hostfile`"),
        ('model_repository = "/m"\n[host.hosts]', "no `hosts` or `hostfile`"),
        ('model_repository = "/m"\nhosts = []', "names no host"),
        ('model_repository = "/m"\nhosts = ""', "names no host"),
        ('model_repository = "/m"\nhosts = "gpu[1-999999999]"', "limit of 4096"),
        ('model_repository = "/m"\nhosts = ["a[1-4096]", "b"]', "limit of 4096"),
        ('model_repository = "/m"\nhostfile = "absent"', "hostfile does not exist"),
        ('model_repository = "/m"\n[env]\nhosts = "a"', "Move it above"),
        ('hosts = "a"', "no `model_repository`"),
        ('hosts = "a"\nmodel-repo = "/m"', "Did you mean `model_repository`?"),
    ],
)
def test_one_finding_for_a_required_key(path, text, cause):
    findings = refusals(read_spec, write(path, text))
    assert len(findings) == 1
    assert cause in words(findings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("load_timout = 1", "Did you mean `load_timeout`?"),
        ("HEAD = 1", "Did you mean `head`?"),
        ("gpus_per_node = 1", "Did you mean `ranks_per_host`?"),
        ("zzz = 1", "use one of: server, model_repository"),
        ('NCCL_DEBUG = "INFO"', "the table [env]"),
        ("[trtd]", "the only tables"),
        ('hostfile = "h"', "both `hosts` and `hostfile`"),
        ('head = "gpu1"', 'not one host of "gpu[01-03]"'),
        ('head = "gpu01"\ngpus = []', "no slots or no GPUs"),
        ("gpus = 4", "a count or an index"),
        ('gpus = [0, "0"]', "twice"),
        ("gpus = [-1]", "neither a GPU's index"),
        ("declared_gpus = 999999999", "at most 1024"),
        ("ranks_per_host = true", "whole number from 1 to 40"),
        ('load_timeout = "10m"', "no quotes or unit"),
        ("load_timeout = nan", "number of seconds"),
        ("load_timeout = inf", "at most a year"),
        ("host_timeout = 1", "at least 3"),
        ("replicas = 0", "from 1 to 1024"),
        ('head = "gpu01"\nreplicas = 2', "both `head` and `replicas`"),
        ("port_base = 65437", "to 65436"),
        ("http_port = 8001", "also the `grpc_port`"),
        ("http_port = 8050", "lies in 8005-8079"),
        ("hang_timeout = 5", "below `stall_timeout` 10"),
        ('interface = "10.0.0.1"', "such as /24"),
        ('interface = "-x"', "neither one interface's name"),
        ('rdma_devices = ["mlx5_0,mlx5_1"]', "not one RDMA device"),
        ('listen_address = "gpu01"', "not an IPv4 address"),
        ('mpirun = "mpirun --bind-to none"', "program's name alone"),
        ('mpirun = "-x"', "program's name alone"),
        ('state_dir = "$HOME/x"', "not expanded"),
        ('state_dir = "a\\nb"', "control character"),
        ('state_dir = ""', "is empty"),
        ('server_args = "--log-verbose=1"', "a list of arguments"),
        ('server_args = ["--http-port=1"]', "use `http_port`"),
        ('server_args = ["--model-repo", "/x"]', "use `model_repository`"),
        ('server_args = ["--log-verbose 1"]', "an item of its own"),
        ('server_args = ["--grpc-use-ssl=1"]', "plain text"),
        ('server_args = ["--backend-config=python,shm-region-prefix-name=x"]', "for each rank"),
        ('env.CUDA_VISIBLE_DEVICES = "0"', "choose GPUs with `gpus`"),
        ("env.A = true", "text or a whole number"),
        ('env.PATH = "/opt/bin:$PATH"', "not expanded"),
        ("[host.gpu09]", "not in the host list"),
        ("host.gpu01.test.gpus = [0]", "name with dots in quotes"),
        ("host.gpu01.port_base = 9000", "Move it above"),
        ("host.gpu01.gpu = [0]", "Did you mean `gpus`?"),
        ("head: gpu01", "with an equals sign"),
        ("head = gpu01", "text in quotes"),
        ("head = \u201cgpu01\u201d", "curly quotes"),
        ('head\u00a0= "gpu01"', "no-break space"),
        ('hosts = "a"', "only once"),
        ('state_dir = "C:\\models"', "single quotes"),
        ("[host.gpu[01-02]]", "hosts in quotes"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(path, text, cause):
    findings = refusals(read_spec, write(path, f"{BASE}{text}\n"))
    assert [(each.cause, each.where) for each in findings] == [("spec-invalid", f"{path}:3")]
    assert cause in words(findings)


def test_all_problems_come_at_once_in_the_order_of_the_file(path):
    hostfile = write(path.with_name("h"), "a\nb c\n")
    lines = [
        'model_repository = "/m" # gpus = [',
        "http_port = 8001",
        'hostfile = "h"',
        'server_args = [ "]", """',
        'gpus = 1""",',
        "]",
        "gpus = 1",
        "[env]",
        "A = 1.5",
    ]
    findings = refusals(read_spec, write(path, "\r\n".join(lines)))
    places = [f"{path}:2", f"{path}:7", f"{path}:9", f"{hostfile}:2"]
    assert [finding.where for finding in findings] == places


@pytest.mark.parametrize(
    "line", ['hostfile = "\u00f4"', 'env.A = "\u00f4"', 'server_args = ["\u00f4"]']
)
def test_accents_for_the_system_under_an_ascii_locale(path, line):
    write(path, f'model_repository = "/m"\n{line}')
    code = "import pathlib, sys, trtd._spec.reader as r; r.read_spec(pathlib.Path(sys.argv[1]))"
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    run = subprocess.run(
        [sys.executable, "-c", code, path], env=env, capture_output=True, text=True, check=False
    )
    assert re.search(rf"{re.escape(str(path))}:2: .* letters that this locale lacks", run.stderr)


def test_what_a_spec_says_of_its_model(path):
    text = 'model_repository = "/m"\nhosts = "a"\nwaive = ["a-b"]\nworld_size = 2\n'
    spec = read_spec(write(path, f'{text}[probe]\nids = [1, 2]\nprompt = "Hi"\n'))
    keys = spec.model_keys
    assert (spec.waive, keys.world_size) == ({"a-b"}, 2)
    assert keys.probe == {"ids": (1, 2), "prompt": ("Hi",)}
    assert [keys.where("world_size"), keys.where("probe")] == [f"{path}:4", f"{path}:5"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('waive = "shm-too-small"', "a list of cause ids"),
        ('waive = ["SHM too small"]', "not a cause id"),
        ("world_size = 999999999", "from 1 to 4096"),
        ('mpi_model = "../other"', "not the name of a folder"),
        ("probe = { ids = [[1], [2]] }", "flat list"),
        ("probe = { ids = [] }", "flat list"),
        ("[probe]\nworld_size = 2", "below the header of [probe]"),
    ],
)
def test_a_wrong_word_about_the_model(path, text, cause):
    (finding,) = refusals(read_spec, write(path, f'model_repository = "/m"\nhosts = "a"\n{text}'))
    assert cause in finding.message


def test_two_tables_cannot_set_one_key_for_a_host(path):
    text = f'{BASE}[host."gpu[01-02]"]\ngpus = [0]\n[host.GPU02]\ngpus = [1]\n'
    (finding,) = refusals(read_spec, write(path, text))
    assert str(finding) == f'{path}:6: An earlier table also sets `gpus` for "gpu02".'


def test_tables_that_name_too_many_hosts(path):
    tables = "".join(f'[host."n[{first}-4096]"]\n' for first in range(1, 2000))
    write(path, f'model_repository = "/m"\nhosts = "n[1-4096]"\n{tables}')
    (finding,) = refusals(read_spec, path)
    assert "limit of 32768 hosts" in finding.message


def test_the_wrong_file_gives_a_bounded_report(path):
    write(path, "".join(f"key{number} = 1\n" for number in range(500)))
    assert len(refusals(read_spec, path)) == 50


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "does not exist"),
        (Path.mkdir, "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to(path), "cannot be read"),
        (lambda path: path.write_text(BASE, encoding="utf-16"), "not UTF-8"),
        (lambda path: path.write_text(BASE + "#" * 2**20), "limit of 1 MiB"),
    ],
)
def test_a_file_that_cannot_be_read(path, make, cause):
    make(path)
    (finding,) = refusals(read_spec, path)
    assert (finding.cause, finding.where) == ("spec-unreadable", str(path))
    assert cause in finding.message


@seeded
@given(st.sampled_from([key for key in KEYS if len(key) > 6]), st.integers(0, 30))
def test_a_dropped_letter_suggests_the_key(path, key, place):
    place %= len(key)
    findings = refusals(read_spec, write(path, f"{key[:place]}{key[place + 1 :]} = 1"))
    assert findings[0].remedy == f"Did you mean `{key}`?"


scalars = st.one_of(
    st.text("a0-/~.$[]: \n\0\x1b\u00e9", max_size=6).map(json.dumps),
    st.integers().map(str),
    st.sampled_from(["true", "1.5", "nan", "2024-01-01", "9" * 400]),
)
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]"),
        st.builds("{{ {} = {} }}".format, st.sampled_from(["a", "gpus", "hosts"]), inner),
    ),
    max_leaves=4,
)


@seeded
@given(st.dictionaries(st.sampled_from(list(KEYS)), values, max_size=4))
def test_any_values_give_a_spec_or_plain_findings(path, changes):
    keys = {"model_repository": '"/m"', "hosts": '"a"'} | changes
    write(path, "".join(f"{key} = {value}\n" for key, value in keys.items()))
    try:
        spec, findings = read_spec(path), ()
    except TrtdError as error:
        spec, findings = None, error.findings
    assert findings or (spec.hosts and spec.model_repository.is_absolute())
    assert words(findings).isprintable()


def test_a_refused_stall_timeout_is_not_replaced_by_its_default_in_a_second_error(tmp_path):
    path = write(tmp_path / "m.toml", f'{BASE}stall_timeout = "3s"\nhang_timeout = 5\n')
    assert [finding.where for finding in refusals(read_spec, path)] == [f"{path}:3"]
