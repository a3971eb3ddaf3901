"""The real `openai` client and the gateway's process, before a stand-in for Triton."""

import http.client
import json
import socket

import openai
import pytest
from grpc import StatusCode

from tests.gateway import stand_in_triton
from tests.gateway.stand_in_triton import AWAIT_CLOSE, BREAK, HOLD, ensemble, llm_api
from tests.gateway.support import (
    END_ID,
    HI,
    PROMPT,
    TEMPLATE,
    gateway,
    stream,
    streamed,
    tokenizer_folder,
    whole,
)
from tests.hosts import waiting

either_way = pytest.mark.parametrize("ask", [whole, streamed])
ASKED = len(PROMPT) + 1  # with the start token


@pytest.fixture(scope="module")
def server():
    with stand_in_triton.running() as running:
        yield running


@pytest.fixture
def triton(server):
    server.serve(ensemble())
    return server


@pytest.fixture(scope="module")
def client(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway") / "chat"
    tokenizer_folder(folder, adds_start=True, chat_template="{{ bos_token }}" + TEMPLATE)
    with gateway("--triton", server.endpoint, "--tokenizer", folder, "--max-tokens", 50) as made:
        yield made


def test_the_model_is_listed_while_triton_has_it(client, triton):
    assert [model.id for model in client.models.list()] == ["chat"]
    assert client.models.retrieve("chat").id == "chat"
    triton.serve(stand_in_triton.config("tensorrt_llm", ("input_ids",), ()))
    with pytest.raises(openai.InternalServerError, match="--triton-model"):
        client.models.list()


@either_way
def test_a_chat_goes_to_the_ensemble_in_its_template(client, triton, ask):
    assert ask(client) == ("One two", "stop", ASKED, 7)
    inputs = {"text_input": PROMPT, "max_tokens": 50, "stream": ask is streamed, "end_id": END_ID}
    assert triton.asked == [("ensemble", {**inputs, "exclude_input_in_output": True})]


def test_the_start_token_stays_if_preprocessing_adds_none(client, triton):
    triton.serve(
        ensemble(), stand_in_triton.config("preprocessing", (), (), add_special_tokens="False")
    )
    parts = [{"type": "text", "text": text} for text in "AB"]
    whole(client, messages=[{"role": "developer", "content": parts}])
    assert triton.asked[0][1]["text_input"] == "<s>system: A\nB\nassistant:"


@either_way
def test_an_answer_that_reaches_the_limit_says_so(client, triton, ask):
    assert ask(client, max_completion_tokens=7) == ("One two", "length", ASKED, 7)
    assert triton.asked[0][1]["max_tokens"] == 7


@either_way
def test_stop_words_are_passed_on_and_cut_from_the_text(client, triton, ask):
    triton.serve(ensemble(), says=["One E", "ND", " two"])
    assert ask(client, stop=["END", "x"]) == ("One ", "stop", ASKED, 4)
    assert triton.asked[0][1]["stop_words"] == ["END", "x"]


@either_way
def test_an_end_token_that_postprocessing_keeps_is_cut(client, triton, ask):
    triton.serve(ensemble(), says=["One", "</s>"])
    assert ask(client)[:2] == ("One", "stop")


@pytest.mark.parametrize(
    ("model", "prefix", "seed"),
    [(ensemble(), "", "random_seed"), (llm_api(), "sampling_param_", "seed")],
)
def test_sampling_settings_go_to_each_kind_of_model_under_its_names(
    client, triton, model, prefix, seed
):
    triton.serve(model)
    same = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1}
    whole(client, **same, seed=-1, max_tokens=9, extra_body={"top_k": 4})
    expected = {**same, seed: 2**64 - 1, "max_tokens": 9, "top_k": 4}
    assert {name: triton.asked[0][1][prefix + name] for name in expected} == expected


def test_a_temperature_makes_an_engine_sample_and_zero_makes_it_greedy(client, triton):
    for temperature in (0.7, 0.7, 0):
        whole(client, temperature=temperature)
    first, second, greedy = (body for _, body in triton.asked)
    assert first["top_p"] == 1
    assert first["random_seed"] != second["random_seed"]
    assert (greedy["top_k"], greedy.keys() & {"temperature", "top_p"}) == (1, set())


def test_a_setting_that_the_model_lacks_is_refused_unless_it_changes_nothing(client, triton):
    triton.serve(stand_in_triton.oldest_ensemble())
    with pytest.raises(openai.BadRequestError, match="no input for `temperature`"):
        whole(client, temperature=0.7)
    whole(client, temperature=0, top_p=1, presence_penalty=0, seed=1, n=1, user="me")
    inputs = {"text_input": PROMPT, "max_tokens": 50, "stream": False}
    assert triton.asked == [("ensemble", {**inputs, "bad_words": [""], "stop_words": [""]})]


def test_a_setting_that_is_too_large_for_its_input_is_refused(client, triton):
    model = ensemble()
    model.input[-1].data_type = model.input[1].data_type  # the seed's becomes that of max_tokens
    triton.serve(model)
    with pytest.raises(openai.BadRequestError, match="does not fit the type"):
        whole(client, temperature=1, seed=-1)


def test_a_repeated_prompt_is_left_out(client, triton):
    triton.serve(stand_in_triton.oldest_ensemble(), says=[PROMPT, "One"])
    assert whole(client)[0] == "One"


@pytest.mark.parametrize(
    "model", [llm_api(), ensemble("tensorrt_llm_bls", accumulate_tokens="True")]
)
def test_a_stream_that_repeats_its_text_becomes_one_that_does_not(client, triton, model):
    long = "a" * 200_000
    triton.serve(model, says=["a", "aa", long])
    assert streamed(client)[0] == long


def test_the_llm_api_models_own_finish_reason_counts(client, triton):
    triton.serve(llm_api(), says=[{"text_output": "One", "finish_reason": "length"}])
    assert whole(client, max_tokens=5) == ("One", "length", ASKED, 5)
    assert triton.asked[0][1]["sampling_param_exclude_input_from_output"] is True


def test_a_whole_chat_with_the_llm_api_model_returns_at_a_stop_word(client, triton):
    triton.serve(llm_api(), says=["One", "One two", AWAIT_CLOSE])
    assert whole(client, stop="two")[:2] == ("One ", "stop")
    assert triton.was_closed.wait(waiting.TIMEOUT)


def test_a_model_that_cannot_stream_gives_one_chunk(client, triton):
    triton.serve(ensemble(decoupled=False))
    assert [each.choices[0].delta.content for each in stream(client)] == ["One two", None]


def test_text_is_sent_as_it_comes_and_a_client_that_leaves_cancels_the_request(client, triton):
    triton.serve(ensemble(), says=["One", AWAIT_CLOSE])
    with stream(client) as chunks:
        assert next(chunks).choices[0].delta.content == "One"
    assert triton.was_closed.wait(waiting.TIMEOUT)


def test_a_client_that_leaves_before_any_text_cancels_the_request(client, triton):
    triton.serve(ensemble(), says=[AWAIT_CLOSE])
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    connection.request(
        "POST", "/v1/chat/completions", json.dumps({"model": "chat", "messages": HI})
    )
    waiting.until(lambda: triton.asked, "the request")
    connection.close()
    assert triton.was_closed.wait(waiting.TIMEOUT)


@either_way
@pytest.mark.parametrize(
    ("code", "status"),
    [
        (StatusCode.INVALID_ARGUMENT, 400),
        (StatusCode.INTERNAL, 500),
        (StatusCode.UNAVAILABLE, 503),
        (None, 400),
    ],
)
def test_tritons_refusal_keeps_its_status_and_its_words(client, triton, ask, code, status):
    triton.serve(ensemble(), says=[(code, "It cannot be done.")])
    with pytest.raises(openai.APIStatusError, match="It cannot be done") as raised:
        ask(client)
    assert raised.value.status_code == status


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ((StatusCode.INTERNAL, "No memory."), "No memory"),
        (BREAK, "broken off"),
        ({}, "not that of a text model"),
    ],
)
def test_a_stream_that_fails_ends_with_an_error(client, triton, step, words):
    triton.serve(ensemble(), says=["One", HOLD, step])
    chunks = stream(client)
    assert next(chunks).choices[0].delta.content == "One"
    triton.go_on.set()
    with pytest.raises(openai.APIError, match=words):
        next(chunks)


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ({"model": "other"}, 404, "Ask for 'chat'"),
        ({"messages": []}, 400, "$.messages"),
        ({"messages": [{"role": "tool", "content": "4"}]}, 400, "$.messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"max_tokens": 0}, 400, "$.max_tokens"),
        ({"temperature": "hot"}, 400, "$.temperature"),
        ({"n": 2}, 400, "`n`"),
        ({"tools": [{"type": "function"}]}, 400, "`tools`"),
        ({"response_format": {"type": "json_object"}}, 400, "`response_format`"),
    ],
)
def test_a_bad_request_never_reaches_triton(client, triton, settings, status, words):
    with pytest.raises(openai.APIStatusError) as raised:
        whole(client, **settings)
    assert (raised.value.status_code, triton.asked) == (status, [])
    assert words in raised.value.body["message"]


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("chat/completions", b"", 400),
        ("chat/completions", b'{"model": "\xff"}', 400),
        ("chat/completions", b'{"a": ' + b"[" * 100_000, 400),
        ("chat/completions", b" " * (17 << 20), 413),
        ("embeddings", b"{}", 404),
    ],
    ids=["empty", "not-utf-8", "deep", "large", "route"],
)
def test_what_is_no_chat_gets_an_error_in_the_apis_shape(client, route, body, status):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    connection.request("POST", f"/v1/{route}", body)
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["type"]) == (
        status,
        "invalid_request_error",
    )
    connection.close()


def test_a_signal_lets_a_stream_finish(triton, tmp_path):
    triton.serve(ensemble(), ensemble("mine"), says=["One", HOLD, " two"])
    words = ("--triton", triton.endpoint, "--tokenizer", tokenizer_folder(tmp_path))
    with gateway(*words, "--model-name", "chat", "--triton-model", "mine") as client:
        chunks = stream(client)
        client.process.terminate()
        waiting.until(lambda: is_closed(client.base_url.port), "the gateway to stop listening")
        triton.go_on.set()
        assert [each.choices[0].delta.content for each in chunks] == ["One", " two", None]
        client.process.wait(waiting.TIMEOUT)
    assert triton.asked[0][0] == "mine"


def is_closed(port):
    with socket.socket() as trial:
        return trial.connect_ex(("127.0.0.1", port)) != 0
