"""The stand-ins for vLLM and trtllm-serve, each with a model, in a folder that test hosts share."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.hosts.image import CHECKOUT
from tests.huggingface.support import write_model
from tests.trtllm_serve import support
from trtd._demo.reference import weights

_HERE = Path(__file__).parent


def specs(folder, *, seen_at, python):
    """Fill the folder, and return by server the keys of a spec for two ranks on two hosts.

    The hosts see the folder at `seen_at`. `python` is an environment there with the `demo` extra.
    """
    shutil.copytree(_HERE, folder)
    shutil.copytree(CHECKOUT / "trtd", folder / "llm_api/trtd")  # for the reference model
    support.install(folder / "site", support.LATE)
    write_model(folder / "llama")
    support.save(weights.tiny(), folder / "tiny")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    env = {"PATH": f"{python}/bin:/usr/local/bin:/usr/bin:/bin"}
    own = {
        "vllm": {
            "model": f"{seen_at}/llama",
            "vllm": f"{seen_at}/vllm/stand-in-vllm",
            "port_base": 9100,
            "env": env,
        },
        "trtllm-serve": {
            "model": f"{seen_at}/tiny",
            "trtllm_serve": f"{seen_at}/trtllm_serve/stand-in-trtllm-serve",
            "llmapi_launcher": f"{seen_at}/llm_api/stand-in-llmapi-launch",
            "port_base": 9200,
            "env": env | {"PYTHONPATH": f"{seen_at}/site"},
        },
    }
    shared = {"tensor_parallel": 2, "drain_delay": 0}  # no balancer is there to wait for
    return {
        server: {"server": server, "declared_gpus": [f"of-{server}"], **shared, **keys}
        for server, keys in own.items()
    }


def chat(cluster, status):
    """The answer that the client outside gets from the status's URL, at its first attempt."""
    endpoints = status["endpoints"]
    body = {"model": endpoints["model_name"], "messages": [{"role": "user", "content": "Once"}]}
    url = f"{endpoints['url']}/chat/completions"
    answer = cluster.client.run("curl", "-sS", "--fail-with-body", "--json", json.dumps(body), url)
    (choice,) = json.loads(answer)["choices"]
    assert choice["message"]["content"]
    return choice["message"]["content"]
