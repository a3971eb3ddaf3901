"""The real `openai` client, through the gateway, before the real Triton."""

import contextlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import openai
import pytest

from tests import repositories
from tests.cluster import faults
from tests.gateway.support import END_ID, PROMPT, gateway, stream, streamed, tokenizer_folder, whole
from tests.hosts import waiting
from tests.hosts.needs import skip_outside_ci
from tests.reference.expected_tokens import MAX_TOKENS
from tests.stand_ins import deploy_llm_api
from trtd._demo.reference import repository, weights
from trtd._findings import ConditionError

pytestmark = pytest.mark.cluster

CASES = json.loads((Path(__file__).parents[1] / "reference/smollm2.json").read_text())
# Inputs of NVIDIA's ensemble and BLS, by their types.
NVIDIA_INPUTS = {
    "STRING": ("text_input", "stop_words"),
    "INT32": ("max_tokens", "end_id", "top_k"),
    "FP32": ("temperature", "top_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    "UINT64": ("random_seed",),
    "BOOL": ("stream", "exclude_input_in_output"),
}
ECHO = """
import json, numpy, triton_python_backend_utils as backend

class TritonPythonModel:
    def execute(self, requests):
        given = {each.name(): each.as_numpy()[0].tolist() for each in requests[0].inputs()}
        text = json.dumps(given, default=lambda each: each.decode().upper())
        output = backend.Tensor("text_output", numpy.array([[text.encode()]], object))
        return [backend.InferenceResponse([output])]
"""


def add_echo(folder):
    """A model with NVIDIA's inputs, which answers with their values, the texts in capitals."""
    inputs = "".join(
        f'input {{ name: "{name}" data_type: TYPE_{kind} '
        f"dims: {-1 if name == 'stop_words' else 1} optional: true }}\n"
        for kind, names in NVIDIA_INPUTS.items()
        for name in names
    )
    output = 'output { name: "text_output" data_type: TYPE_STRING dims: -1 }'
    config = f"max_batch_size: 1\n{inputs}{output}\n{repositories.ONE_CPU_INSTANCE}"
    repositories.add_python_model(folder, "echo", config, ECHO)


@pytest.fixture
def smollm2(tmp_path):
    """Its weights, and a folder with its tokenizer."""
    name, folder = weights.DEFAULT_MODEL, tmp_path / "tokenizer"
    try:
        source = weights.pretrained(name, progress=False)
        huggingface_hub.hf_hub_download(name, "tokenizer_config.json", local_dir=folder)
    except (ConditionError, OSError) as error:
        skip_outside_ci(str(error))
    (folder / "tokenizer.json").write_text(source.tokenizer, encoding="utf-8")
    yield source, folder
    shutil.rmtree(tmp_path / "smollm2/engine", ignore_errors=True)  # half a gigabyte


@pytest.mark.hub
def test_smollm2_chats_as_it_does_in_transformers(deploy, smollm2, tmp_path):
    source, folder = smollm2
    deployment = deploy(ranks=1, name="chat")
    deployment.repository = repository.build(source, tmp_path / "smollm2", tp=1, pp=1)
    deployment.write_spec()
    deployment.start().serving()
    with gateway(deployment.spec, "--tokenizer", folder, env=deployment.env) as client:
        assert [model.id for model in client.models.list()] == ["chat"]
        ends, goes_on = ([{"role": "user", "content": case["question"]}] for case in CASES[:2])
        asked = len(CASES[0]["prompt"])
        for ask in (whole, streamed):
            made = len(CASES[0]["answer"]) - 1  # less the end token
            assert ask(client, messages=ends, temperature=0) == (
                CASES[0]["text"],
                "stop",
                asked,
                made,
            )
            assert ask(client, messages=ends, stop="nce is") == (
                "The capital of Fra",
                "stop",
                asked,
                4,
            )
            with pytest.raises(openai.BadRequestError, match="more than max_seq_len 8192"):
                ask(client, max_tokens=9000)
        expected = (CASES[1]["text"], "length", len(CASES[1]["prompt"]), MAX_TOKENS)
        assert streamed(client, messages=goes_on, max_tokens=MAX_TOKENS) == expected


def test_settings_arrive_a_stream_is_cancelled_and_the_gateway_follows_the_head(deploy, tmp_path):
    deployment = deploy(ranks=1, spares=1, name="chat")
    add_echo(deployment.repository)
    brake, record = faults.Switch(deployment, "brake"), tmp_path / "record"
    faults.plant_brake(deployment, switch=brake.path, record=record)
    first = deployment.start().serving()
    options = ("--tokenizer", tokenizer_folder(tmp_path / "chat"))
    answer = deployment.ask(first, PROMPT)

    with gateway(
        "--triton", first["endpoints"]["grpc"], "--triton-model", "echo", *options
    ) as client:
        same = {"temperature": 1, "top_p": 0.5, "presence_penalty": -1, "max_tokens": 999}
        extra = {"top_k": 3, "repetition_penalty": 1.25}
        text, *_ = whole(client, **same, seed=-1, stop=["zz", "qq"], extra_body=extra)
    others = {"text_input": PROMPT.upper(), "random_seed": 2**64 - 1, "end_id": END_ID}
    others |= {"stream": False, "exclude_input_in_output": True}
    expected = {name: [value] for name, value in (same | extra | others).items()}
    assert json.loads(text) == {**expected, "stop_words": ["ZZ", "QQ"]}

    with gateway(deployment.spec, *options, env=deployment.env) as client:
        assert streamed(client, max_tokens=16) == (answer, "length", len(PROMPT), 16)
        brake.on()  # so that an answer of 8000 tokens would outlast the test
        stream(client, max_tokens=8000).close()
        waiting.until(lambda: "1\n0\n" in record.read_text(), "an iteration with only the probe")
        brake.off()

        chunks = stream(client, max_tokens=8000)
        deployment.daemons[first["head"]].kill()
        with pytest.raises(openai.APIError, match="broken off"):
            list(chunks)
        assert deployment.serving(after=first["generation"])["head"] != first["head"]

        def ask():
            with contextlib.suppress(openai.InternalServerError):
                return whole(client, max_tokens=16)

        assert waiting.until(ask, "the gateway to find the new head")[0] == answer


def test_a_chat_with_the_stand_in_for_the_llm_api_model(deploy, tiny, tmp_path):
    deployment = deploy_llm_api(deploy, size=1, ranks=1)
    deployment.start().serving()
    folder = tokenizer_folder(tmp_path / "chat", chat_template="{{ messages[0].content }}")
    messages, answer = [{"role": "user", "content": faults.PROMPT}], faults.expected_answer(tiny)
    word = answer[8:12]
    with gateway(deployment.spec, "--tokenizer", folder, env=deployment.env) as client:
        for ask in (whole, streamed):
            assert ask(client, "demo", messages, max_tokens=16)[:2] == (answer, "length")
            before = answer.partition(word)[0]
            assert ask(client, "demo", messages, max_tokens=16, stop=word)[:2] == (before, "stop")
