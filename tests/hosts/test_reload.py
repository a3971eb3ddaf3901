"""`systemctl reload`, on hosts that each have their own copy of the model."""

import json

import pytest

from tests.hosts.cluster import SHARE
from tests.hosts.deployment import Deployment, skip_unloading

pytestmark = pytest.mark.hosts

CODE = "repository/tensorrt_llm/1/model.py"


def copy_version(host, name, extra_line=""):
    host.run("sh", "-euc", f"cp -r {SHARE}/demo /srv/{name}; ln -sfn {name} /srv/current")
    host.run("tee", "--append", f"/srv/{name}/{CODE}", stdin=f"{extra_line}\n")


def test_a_reload_is_the_whole_deployments_and_fails_with_it(boot):
    deployment = Deployment(boot(3))
    first, second, third = hosts = deployment.hosts
    skip_unloading(hosts)
    for host in hosts:
        copy_version(host, "v1")
        spec = host.run("cat", deployment.spec_path)
        host.write(deployment.spec_path, spec.replace(f"{SHARE}/demo/repo", "/srv/current/repo"))
    deployment.systemctl("start")
    before = deployment.serving(first)
    answer = deployment.ask(before["endpoints"]["http"])

    for host in hosts:
        copy_version(host, "v2", "# other" if host is third else "# new")
    refused = second.attempt("trtctl", "reload", "--json")
    (difference,) = json.loads(refused.stdout)["findings"]
    assert (difference["cause"], difference["where"]) == ("revision-mismatch", "node3")
    assert "node[1-2], in tensorrt_llm/1/model.py." in difference["message"]
    assert refused.returncode == 1
    assert deployment.status(first)["ranks"] == before["ranks"]

    copy_version(third, "v2b", "# new")
    deployment.systemctl("reload")  # on all at once
    after = deployment.serving(first)
    assert after["generation"] == before["generation"] + 1
    assert after["repository"] == "/srv/v2/repository"

    for host in hosts:
        copy_version(host, "v3", "raise ValueError")
    assert third.attempt("systemctl", "reload", deployment.unit).returncode == 1
    third.run("journalctl", "--sync")
    assert "reload-rolled-back" in deployment.journal(third)
    back = deployment.status(first)
    assert (back["state"], back["revision"]) == ("serving", after["revision"])
    assert deployment.ask(back["endpoints"]["http"]) == answer
    for host in hosts:
        state = host.properties(deployment.unit, "ActiveState", "NRestarts")
        assert state == {"ActiveState": "active", "NRestarts": "0"}
