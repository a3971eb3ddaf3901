"""`trtctl bundle`, and the last lines of a host that has died."""

import json
import shutil
import stat
import tarfile
import threading

import pytest

from tests.hosts import waiting
from tests.inprocess.replicas import all_serving
from tests.inprocess.test_from_elsewhere import Elsewhere
from trtd._daemon import control, last_lines
from trtd._host import heap

SECRETS = {"file": "from-the-file", "env": "from-the-table", "args": "from-the-header"}


def unpacked(path):
    with tarfile.open(path) as bundle:
        return {e.name.partition("/")[2]: bundle.extractfile(e).read().decode() for e in bundle}


def with_secrets(deploy, **keys):
    deployment = deploy(
        env_file="secrets.env",
        env={"STORE_KEY": SECRETS["env"]},
        server_args=[f"--grpc-restricted-protocol=inference:pin={SECRETS['args']}"],
        tables="# OLD = 'from-the-comment'\n",
        **keys,
    )
    (deployment.folder / "secrets.env").write_text(f"HF_TOKEN={SECRETS['file']}\n")
    deployment.ranks.output = f"I was given {' '.join(SECRETS.values())}\nA prompt\n"
    return deployment


def assert_no_secret(deployment, files):
    key = (deployment.folder / "cluster.key").read_text().split()[-1]
    assert [name for name, text in files.items() if "from-the-" in text or key in text] == []


def test_a_bundle_from_elsewhere_has_each_hosts_part_and_a_dead_ones_last_lines(
    deploy, monkeypatch
):
    deployment = with_secrets(deploy, ranks=2, size=5, replicas=2)
    status = all_serving(deployment.start(), 2)
    head, dead = status["replicas"][1]["hosts"]
    deployment.kill_daemons(head)
    deployment.start_successors(head)
    holders = [deployment.state_folder(host) for host in deployment.hosts]

    def kept():
        every = (each for folder in holders for each in last_lines.read(folder))
        return [each for each in every if each.host == dead and "A prompt" in each.lines[-1]]

    waiting.until(lambda: len(kept()) == 2, "two hosts to have its lines")
    deployment.daemons[dead].kill()
    all_serving(deployment, 2, lambda status: dead not in status["replicas"][1]["hosts"])

    (incident,) = deployment.incidents()
    assert incident["lines"][0].startswith("trtd: ")
    assert incident["lines"][-2:] == [
        "rank 1: I was given [redacted] [redacted] [redacted]",
        "rank 1: A prompt",
    ]
    far, output = Elsewhere(deployment), deployment.folder / "b.tar.gz"
    report = far.json("bundle", "--output", output, "--timeout", 600)
    files = unpacked(output)
    assert (sorted(files), stat.S_IMODE(output.stat().st_mode)) == (report["files"], 0o600)
    assert [each["host"] for each in report["missing"]] == [dead]
    assert "MAY HOLD PROMPTS" in files["README.txt"]
    assert f"{dead}: its daemon's answers: It refuses " in files["README.txt"]
    alive = [host for host in deployment.hosts if host != dead]
    assert json.loads(files["status.json"])["state"] == "serving"
    assert sorted(json.loads(files["versions.json"])["hosts"]) == alive
    assert json.loads(files["checks.json"])["hosts"] == alive
    assert json.loads(files["incidents.json"])[0]["fault"]["lines"] == incident["lines"]
    assert 'env.STORE_KEY = "[redacted]"' in files[f"hosts/{head}/spec.toml"]
    assert files[f"hosts/{head}/replicas/2/logs/g1/rank0.log"].endswith("A prompt\n")
    before, _, after = files[f"hosts/{head}/daemon.log"].partition("The daemon was killed.")
    assert ("Replica 2: " in before, "Replica 2: " in after) == (True, True)
    assert_no_secret(deployment, files)

    monkeypatch.setattr(control, "_is_trusted", lambda _: False)
    assert deployment.incidents()[0]["lines"] == []
    deployment.trtctl("bundle", deployment.spec, "--output", output, "--timeout", 600)
    files = unpacked(output)
    assert f"{head}: its spec and logs: Only root" in files["README.txt"]
    assert [name for name in files if name.startswith(f"hosts/{head}/") and "log" in name] == []


def test_with_no_daemon_a_bundle_has_what_is_on_this_machine(deploy):
    deployment = with_secrets(deploy, ranks=2).start()
    head, worker = deployment.hosts
    deployment.kill_rank(deployment.serving(), 1)
    deployment.serving(after=1)
    deployment.stop()
    shutil.rmtree(deployment.state_folder(worker))
    output = deployment.folder / "b.tar.gz"

    deployment.trtctl("bundle", deployment.spec, "--output", output)
    files = unpacked(output)
    assert json.loads(files["status.json"])["state"] == "stopped"
    assert json.loads(files["checks.json"])["hosts"] == deployment.hosts
    assert len(json.loads(files["incidents.json"])) == 1
    assert files[f"hosts/{head}/daemon.log"].endswith("Stopped.\n")
    assert "A prompt" in files[f"hosts/{head}/logs/g1/rank0.log"]
    assert [each["host"] for each in json.loads(files["missing.json"])] == deployment.hosts
    assert_no_secret(deployment, files)

    (deployment.folder / "secrets.env").unlink()  # so nothing says what to hide
    deployment.trtctl("bundle", deployment.spec, "--output", output)
    files = unpacked(output)
    assert f"{head}: logs/g1/rank0.log: " in files["README.txt"]
    assert_no_secret(deployment, files)


def test_secrets_that_have_been_changed_stay_hidden_and_links_are_not_followed(deploy):
    deployment = with_secrets(deploy, ranks=1).start()
    deployment.serving()
    deployment.ranks.output = "Loading\n"
    (deployment.folder / "secrets.env").write_text("HF_TOKEN=another-token\n")
    deployment.write_spec(env_file="secrets.env", env={"STORE_KEY": "another-key"})
    deployment.trtctl("reload")
    (deployment.folder / "private").write_text("from-the-link\n")
    state = deployment.state_folder(deployment.hosts[0])
    for name in ("other.log", "logs/g2/rank0.old"):
        (state / name).symlink_to(deployment.folder / "private")

    deployment.trtctl("bundle", "--output", output := deployment.folder / "b.tar.gz")
    files = unpacked(output)
    assert "I was given [redacted]" in files[f"hosts/{deployment.hosts[0]}/logs/g1/rank0.log"]
    assert_no_secret(deployment, files)
    assert "from-the-" not in deployment.trtctl("logs", "--generation", 1)


@pytest.mark.parametrize("command", ["bundle --output b.tar.gz", "incidents list"])
def test_a_daemon_gives_back_the_memory_that_a_large_answer_has_used(deploy, monkeypatch, command):
    trimmed = threading.Event()
    monkeypatch.setattr(heap, "give_back", trimmed.set)
    deployment = deploy(ranks=2)
    deployment.start(deployment.hosts[0])  # alone, so that no first token has it trim its heap
    deployment.until(lambda status: status["members"], "its daemon")
    assert not trimmed.is_set()
    monkeypatch.chdir(deployment.folder)
    deployment.trtctl(*command.split(), deployment.spec)
    waiting.until(trimmed.is_set, "the heap to be trimmed")
