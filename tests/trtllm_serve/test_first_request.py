"""The manual's first request, word for word, with the stand-in for trtllm-serve under the unit."""

import json
import re

import msgspec
import pytest

from tests.hosts import image, waiting
from tests.hosts.cluster import SHARE
from tests.hosts.deployment import Unit
from tests.stand_ins import on_hosts

pytestmark = pytest.mark.hosts

MANUAL = image.CHECKOUT / "docs/trtllm-serve.md"


def test_the_manuals_steps_lead_to_an_answer(boot):
    text = MANUAL.read_text(encoding="utf-8").replace("gpu01", "node1")
    spec, steps = re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)[:2]
    cluster = boot(2)
    specs = on_hosts.specs(cluster.share / "own", seen_at=f"{SHARE}/own", python="/opt/trtd")
    own = specs["trtllm-serve"] | {"hosts": "node[1-2]", "pipeline_parallel": 1}
    (cluster.share / "own/tiny").rename(cluster.share / "llama-70b")
    del own["port_base"]
    keys = msgspec.toml.decode(spec) | own | {"model": f"{SHARE}/llama-70b"}
    chat = Unit(cluster, "chat")
    chat.share_spec(msgspec.toml.encode(keys).decode())
    chat.share_key()
    start, wait, status, curl = steps.replace("\\\n", "").splitlines()

    waiting.for_each(cluster.hosts, lambda host: host.run("sh", "-ec", start))
    shown = cluster.hosts[1].run("sh", "-ec", f"{wait}\n{status}")
    answer = json.loads(cluster.client.run("sh", "-ec", curl))

    assert "http://node1:8000/v1" in shown
    assert "llama-70b" in shown
    assert answer["choices"][0]["message"]["content"]
    chat.systemctl("stop")
    chat.assert_stopped_cleanly()
