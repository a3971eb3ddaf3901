"""Following the head, and the command's refusals."""

import asyncio
import socket
import sys
import types

import pytest
from click.testing import CliRunner

from tests.gateway import stand_in_triton
from tests.gateway.stand_in_triton import AWAIT_CLOSE, ensemble
from tests.gateway.support import tokenizer_folder
from tests.hosts import waiting
from trtd._aio import with_timeout
from trtd._api import daemons
from trtd._cli.trtctl import main as trtctl
from trtd._core.view import Endpoints
from trtd._daemon.protocol import Status
from trtd._gateway.chat import ApiError
from trtd._gateway.head import HeadFollower


@pytest.mark.parametrize("says", [[], ["One"]], ids=["queued", "streaming"])
def test_a_new_generation_ends_the_requests_to_a_silent_head(says):
    async def scene(old, new):
        places = [None, (old.endpoint, 1), None, (new.endpoint, 2)]
        head = HeadFollower(lambda: places.pop(0))
        await head.look()
        with pytest.raises(ApiError, match="not been launched"):
            _ = head.triton
        await head.look()
        outputs = head.triton.generate(await head.triton.text_model(None), {})
        assert [(await anext(outputs)).text_output for _ in says] == says
        in_flight = asyncio.ensure_future(anext(outputs))
        await asyncio.to_thread(waiting.until, lambda: old.asked, "the request")
        await head.look()
        assert (await head.triton.text_model(None)).name == "ensemble"
        assert not in_flight.done()
        await head.look()
        with pytest.raises(ApiError) as raised:
            await in_flight
        assert raised.value.status == 503
        assert (await head.triton.text_model(None)).name == "tensorrt_llm_bls"
        await head.close()

    with stand_in_triton.running() as old, stand_in_triton.running() as new:
        old.serve(ensemble(), says=[*says, AWAIT_CLOSE])
        new.serve(ensemble("tensorrt_llm_bls"))
        asyncio.run(with_timeout(scene(old, new), waiting.TIMEOUT))


@pytest.fixture
def attempt(tmp_path):
    folder = tokenizer_folder(tmp_path)

    def attempt(*words):
        runner = CliRunner(env={"TRTD_RUNTIME_DIR": str(tmp_path)})
        words = ["gateway", "--tokenizer", str(folder), "--listen", "127.0.0.1:0", *words]
        done = runner.invoke(trtctl, words, catch_exceptions=False)
        return done.exit_code, " ".join(done.output.split())

    return attempt


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["./absent.toml"], 1, "[no-daemon]"),
        (["chat", "--triton", "127.0.0.1:1"], 2, "either SPEC or --triton"),
        (["--triton", "http://127.0.0.1:1"], 2, "as in gpu01:8001"),
        (["--listen", "127.0.0.1:65536"], 2, "as in gpu01:8001"),
    ],
)
def test_wrong_arguments(attempt, words, code, said):
    status, output = attempt(*words)
    assert status == code
    assert said in output


def test_a_port_that_is_taken(attempt):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        taken = f"127.0.0.1:{holder.getsockname()[1]}"
        status, output = attempt("--triton", taken, "--listen", taken)
    assert status == 1
    assert f"{taken}: Address already in use. [cannot-listen]" in output


def test_without_the_extra(attempt, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    status, output = attempt()
    assert status == 1
    assert "pip install '.[gateway]'" in output


def test_a_server_with_the_api_needs_no_gateway(attempt, monkeypatch):
    endpoints = Endpoints(http="127.0.0.1:1", url="http://127.0.0.1:1/v1")
    status = Status(
        state="serving", summary="", deployment="a", spec="a", host="a", endpoints=endpoints
    )
    daemon = daemons.Daemon(types.SimpleNamespace(status=lambda: status), status)
    monkeypatch.setattr(daemons, "find", lambda _: daemon)
    code, output = attempt()
    assert code == 1
    assert "[gateway-not-needed] Give clients http://127.0.0.1:1/v1." in output
