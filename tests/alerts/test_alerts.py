"""The alert rules and the dashboard, under the real promtool and against the daemon's metrics."""

import asyncio
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.core import Sample
from prometheus_client.parser import text_string_to_metric_families

from tests.alerts import shipped
from tests.hosts import needs, waiting
from tests.inprocess.stand_in_supervisor import StandInSupervisor
from tests.test_manual import anchors
from trtd._aio import Tasks, with_timeout
from trtd._causes import Cause
from trtd._core.persistent_state import PersistentState, Quarantined, Running
from trtd._daemon.metrics import Metrics
from trtd._daemon.shell import Shell
from trtd._daemon.store import Store
from trtd._planning.names import Generation
from trtd._spec.reader import read_spec

CASES = Path(__file__).with_name("cases.yml")
(GROUP,) = yaml.safe_load(shipped.ALERTS.read_text())["groups"]
each_rule = pytest.mark.parametrize("rule", GROUP["rules"], ids=lambda rule: rule["alert"])


@pytest.mark.parametrize(
    "command",
    [("check", "config", "--lint-fatal", shipped.SCRAPE_CONFIG), ("test", "rules", CASES)],
    ids=["check the scrape configuration and its rules", "test"],
)
def test_promtool_passes(command):
    promtool(*command)


def test_promtool_parses_the_query_of_each_panel(tmp_path):
    rules = [{"record": "panel", "expr": each.filled("demo", 60)} for each in shipped.QUERIES]
    (tmp_path / "rules.yml").write_text(yaml.dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", "--lint=none", tmp_path / "rules.yml")


def promtool(*command):
    if not shutil.which("promtool"):
        needs.skip_outside_ci("This needs promtool, which `make test` installs for root.")
    done = subprocess.run(["promtool", *command], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@each_rule
def test_some_case_makes_it_fire(rule):
    assert re.search(rf'alertname(="|: ){rule["alert"]}\b', CASES.read_text())


@each_rule
def test_it_links_to_its_runbook(rule):
    page, anchor = rule["annotations"]["runbook"].split("#")
    assert anchor == rule["alert"].lower()
    assert anchor in anchors(shipped.EXAMPLES.parent / page)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    """Of a deployment without replicas, and of one with them."""
    folders = [tmp_path_factory.mktemp("alerts") for _ in range(2)]
    return [*families_of(folders[0], ""), *families_of(folders[1], "replicas = 2")]


@pytest.fixture(scope="module")
def samples(families):
    """The daemon's, and those of the servers that the test with a real Prometheus finds."""
    of_servers = [Sample(name, labels, 1) for name, labels in shipped.SERVER_SERIES]
    return [*of_servers, *(sample for family in families for sample in family.samples)]


def families_of(folder, keys):
    """Of a drained member that was killed, has a GPU in quarantine, and cannot write its state."""
    spec = folder / "demo.toml"
    spec.write_text(f'model_repository = "model"\nhosts = "127.0.0.2"\ndeclared_gpus = 1\n{keys}')

    async def scrape():
        store, crashes = Store(spec / "not-a-folder"), []
        gpu = Quarantined(id="GPU-faulty", index=1, since=0, reason="It fell off the bus.")
        running = Running(Generation(1, "127.0.0.2", 1), revision="")
        store.persistent = PersistentState(
            highest_generation=1, running=running, quarantine=(gpu,), drained=True
        )
        tasks = Tasks(crashes.append)
        shell = Shell(
            read_spec(spec),
            "127.0.0.2",
            store,
            tasks,
            StandInSupervisor(1).welcome(run_folder=str(spec.parent)),
        )
        metrics, changed = Metrics(shell), asyncio.Event()
        shell.observers += [metrics.observe, changed.set]
        shell.start()
        while all(finding.cause != "state-unwritable" for finding in shell.view().findings):
            await changed.wait()
            changed.clear()
        await tasks.cancel()
        assert crashes == []
        return metrics.text().decode()

    text = asyncio.run(with_timeout(scrape(), waiting.TIMEOUT))
    return list(text_string_to_metric_families(text))


@each_rule
def test_the_daemon_exports_each_metric_label_and_value_that_it_names(rule, samples):
    selectors = re.findall(r"\b((?:trtd_|nv_|vllm:|http_)\w+)(?:{(.*?)})?", rule["expr"])
    assert selectors
    labels = {("instance", "")}  # Prometheus adds it
    for name, matchers in selectors:
        exported = {pair for each in samples if each.name == name for pair in each.labels.items()}
        assert exported, name
        if name == "trtd_findings":  # each is exported only while it lasts
            exported |= {("cause", cause) for cause in Cause}
        if ("status", "4xx") in exported:  # the real vLLM cannot be made to answer 500
            exported.add(("status", "5xx"))
        for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
            assert {(label, value) for value in values.split("|")} <= exported
        labels |= exported
    grouped = " ".join(re.findall(r"\b(?:by|on|without) \((.*?)\)", rule["expr"]))
    shown = re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
    assert {*re.findall(r"\w+", grouped), *shown} <= {label for label, _ in labels}


@pytest.mark.parametrize("query", shipped.QUERIES, ids=str)
def test_each_metric_of_a_panel_exists_and_is_of_the_chosen_deployment(query, families, samples):
    exported = {"ALERTS", *(each.name for each in [*families, *samples])}
    selectors = re.findall(r"([\w:]+){(.*?)}", query.expr)
    assert selectors
    for name, matchers in selectors:
        assert name in exported
        assert 'deployment="$deployment"' in matchers
    assert not re.findall(r"\b(?:trtd_|nv_|vllm:|http_)\w+\b(?!{)", query.expr)


def test_no_two_panels_have_the_same_id_or_overlap():
    cells = [
        (x, y)
        for place in (panel["gridPos"] for panel in shipped.PANELS)
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    ]
    assert len(set(cells)) == len(cells)
    assert len({panel["id"] for panel in shipped.PANELS}) == len(shipped.PANELS)
