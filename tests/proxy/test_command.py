"""`trtctl proxy-config` for each kind of spec. The real HAProxy checks what it writes."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.proxy import haproxy
from tests.proxy.haproxy import proxy_config

EXAMPLES = Path(__file__).parents[2] / "examples"
TRITON, VLLM = "model_repository = '/absent'\n", "server = 'vllm'\nmodel = '/absent'\n"
TWO = "hosts = '127.0.0.[2-3]'\n"
BOTH = ("--http", ":9000", "--grpc", "127.0.0.1:9001")


@pytest.fixture
def write(tmp_path):
    def write(text, *options, name="m"):
        (spec := tmp_path / f"{name}.toml").write_text(text)
        done = proxy_config(spec, *options)
        if done.exit_code == 0 and "--json" not in options:
            (config := tmp_path / "haproxy.cfg").write_text(done.stdout)
            command = [haproxy.program(), "-c", "-dW", "-f", config]
            checked = subprocess.run(command, capture_output=True, text=True, check=False)
            assert checked.returncode == 0, checked.stderr
        return done

    return write


def servers(done, backend):
    section = re.search(rf"^backend {backend}\n(?: .*\n)+", done.stdout, re.MULTILINE)
    return re.findall(r"ipv4@(\S+)", section[0]) if section else None


def test_the_example_is_what_the_command_writes():
    options = ("--http", ":8000", "--grpc", ":8001", "--user", "haproxy")
    written = proxy_config(EXAMPLES / "mixtral.toml", *options).stdout
    assert written == (EXAMPLES / "haproxy.cfg").read_text()


def test_without_replicas_it_has_the_specs_own_ports_and_addresses(write):
    tables = "[host.'127.0.0.3']\nlisten_address = '127.0.0.9'\n"
    done = write(f"{TRITON}{TWO}http_port = 8080\n{tables}", *BOTH)
    assert servers(done, "http") == ["127.0.0.2:8080", "127.0.0.9:8080"]
    assert servers(done, "ready-8004-0") == ["127.0.0.2:8004", "127.0.0.3:8004"]
    assert (re.findall(r"httpchk GET (.*)", done.stdout), done.stderr) == (["/ready"], "")


def test_a_change_of_replicas_needs_no_other_configuration(write):
    assert len({write(f"{TRITON}{TWO}replicas = {n}", *BOTH).stdout for n in (1, 2, 64)}) == 1


@pytest.mark.parametrize(
    ("server", "path"), [("vllm", "/metrics"), ("trtllm-serve", "/prometheus/metrics")]
)
def test_an_openai_server_has_one_port(write, server, path):
    spec = f"server = '{server}'\nmodel = '/absent'\n{TWO}"
    done = write(spec, *BOTH, "--metrics", "[::1]:9002", "--hold", 60)
    assert (servers(done, "grpc"), "has no gRPC" in done.stderr) == (None, True)
    assert (
        f'["127.0.0.2:8000","127.0.0.3:8000"],"labels":{{"__metrics_path__":"{path}"' in done.stdout
    )


def test_a_slurm_partition_has_both_blocks_of_a_job_that_renews_itself(write):
    spec = f"{VLLM}port_base = 18000\nrenew = true\n"
    done = write(spec, "--http", ":9000", "--hosts", "127.0.0.[2-3,2]")
    assert servers(done, "http") == [f"127.0.0.{n}:{p}" for p in (18000, 18100) for n in (2, 3)]
    assert servers(done, "ready-18104-0") == ["127.0.0.2:18104", "127.0.0.3:18104"]


@pytest.mark.parametrize(("replicas", "slots"), [(1, 2), (64, 8)])
def test_a_thousand_hosts_cost_a_thousand_checks_a_second(write, replicas, slots):
    spec = f"{TRITON}hosts = '127.1.[0-7].[1-128]'\nreplicas = {replicas}\n"
    done = write(spec, *BOTH, "--metrics", ":9002")
    assert len(servers(done, "grpc")) == 1024 * slots
    assert set(re.findall(r"downinter (\d+)ms", done.stdout)) == {str(1024 * slots)}


def test_json_has_the_text_and_the_warnings(write):
    written = json.loads(write(f"{TRITON}{TWO}drain_delay = 0", *BOTH, "--json").stdout)
    assert "frontend grpc" in written["text"]
    assert ["`drain_delay` of 0 s" in each["message"] for each in written["findings"]] == [True]


@pytest.mark.parametrize(
    ("spec", "options", "status", "words"),
    [
        (TRITON, BOTH, 1, "--hosts 'gpu[01-64]'"),
        (TRITON, (*BOTH, "--hosts", "127.0.0.2"), 1, "no `port_base`"),
        (TWO, BOTH, 1, "no `model_repository`"),
        (TRITON + TWO, ("--http", "8000"), 2, "an address and a port"),
        (TRITON + TWO, ("--http", ":65536"), 2, "an address and a port"),
        (TRITON + TWO, ("--http", ":80\n    daemon"), 2, "an address and a port"),
        (TRITON + TWO, ("--http", ":80", "--grpc", ":80"), 2, "a port of its own"),
        (TRITON + TWO, (*BOTH, "--user", "a b"), 2, "a user's name"),
        (TRITON + TWO, (*BOTH, "--hosts", "a'b"), 2, "--hosts"),
        (TRITON + TWO, (*BOTH, "--hosts", ""), 2, "--hosts"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(write, spec, options, status, words):
    done = write(spec, *options)
    assert (done.exit_code, done.stdout) == (status, "")
    assert words in done.stderr
