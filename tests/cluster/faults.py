"""Finds a generation's processes, plants faults in its model, and checks the recovery."""

import contextlib
import http.client
import json

import psutil
import tokenizers

from tests.cluster.loopback import PROMPT
from tests.hosts import waiting
from tests.reference import plain_llama

LLM = "tensorrt_llm"
_PROBE_LENGTH = 4  # no probe has more tokens


def server(status, rank):
    return psutil.Process(status["ranks"][rank]["pid"])


def stub(status, rank, model=LLM):
    (found,) = [p for p in server(status, rank).children() if f"/{model}/" in p.cmdline()[1]]
    return found


def wrapper(status, rank):
    return server(status, rank).parent()


def mpi_daemon(status, rank):
    return wrapper(status, rank).parent()


def mpirun(status, rank):
    (found,) = [p for p in keeper(status, rank).children() if "--hostfile" in p.cmdline()]
    return found


def keeper(status, rank):
    return next(p for p in server(status, rank).parents() if "keeper.py" in " ".join(p.cmdline()))


def plant(deployment, code, model=LLM):
    """Append code to a model, whose class it may wrap. It knows its rank as RANK."""
    path = deployment.repository / model / "1/model.py"
    rank = "import os, time\nRANK = int(os.environ['OMPI_COMM_WORLD_RANK'])"
    path.write_text(f"{path.read_text()}\n{rank}\n{code}\n")


def before_loading(deployment, code, model=LLM):
    """Run one line of code in each rank, before the model loads."""
    wrapper = f"""
def initialize(self, args, inner=TritonPythonModel.initialize):
    {code}
    inner(self, args)
TritonPythonModel.initialize = initialize
"""
    plant(deployment, wrapper, model)


class Switch:
    """A fault that comes and goes with no change to the model's files, which make its revision."""

    def __init__(self, deployment, name):
        self.path = deployment.folder / name
        self.is_on = f"os.path.exists({str(self.path)!r})"  # for planted code

    def on(self):
        self.path.touch()

    def off(self):
        self.path.unlink()


def plant_brake(deployment, *, switch, record):
    """While the file `switch` exists, each iteration takes a tenth of a second, as a large
    model's does, and adds to `record` how many requests it served, the probe aside.

    It is for test hosts, which see these files at other paths. On loopback, use `SlowModel`.
    """
    code = f"""
from . import ranks
def lead(self, feeds, inner=ranks.Rank.lead):
    if os.path.exists({str(switch)!r}):
        with open({str(record)!r}, "a") as record:
            print(sum(feed.length > {_PROBE_LENGTH} for feed in feeds), file=record)
        time.sleep(0.1)
    return inner(self, feeds)
ranks.Rank.lead = lead
"""
    plant(deployment, code)


def set_queue_size(deployment, size):
    _edit_config(deployment, "max_queue_size: 128", f"max_queue_size: {size}")


def drop_iteration_counter(deployment):
    _edit_config(deployment, '"true"', '"false"')


def expected_answer(weights):
    """To `Deployment.ask`, by a plain Llama in this process."""
    tokenizer = tokenizers.Tokenizer.from_str(weights.tokenizer)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return tokenizer.decode(plain_llama.greedy(weights, tokenizer.encode(PROMPT).ids, 16))


def connect(status):
    client = http.client.HTTPConnection(status["endpoints"]["http"], timeout=waiting.TIMEOUT)
    return contextlib.closing(client)


def send(client, tokens, *, stream=False):
    """Ask for exactly so many tokens, and do not wait for them."""
    body = json.dumps({"text_input": "Hi", "max_tokens": tokens, "end_id": -1, "stream": stream})
    client.request("POST", "/v2/models/ensemble/generate" + "_stream" * stream, body)


def generate(status, tokens, *, stream=False):
    with connect(status) as client:
        send(client, tokens, stream=stream)
        return client.getresponse().read().decode()


def replace_daemons(deployment, hosts, how=psutil.Process.kill):
    """Return the status once each of these hosts has a new daemon."""
    old = [deployment.daemon(host) for host in hosts]
    for daemon in old:
        how(daemon)
    waiting.until(lambda: not any(each.is_running() for each in old), "the daemons' ends")
    new = {deployment.daemon(host).pid for host in hosts}
    return deployment.until(
        lambda status: new <= {each["pid"] for each in status["members"]}, "the successors"
    )


def verdict(incident):
    return incident["cause"], incident["host"], incident["rank"]


def recovery(deployment, failed, answer):
    """The next generation's status, and the one incident that led to it."""
    number = failed["generation"]
    status = deployment.serving(after=number)
    assert status["generation"] == number + 1
    assert deployment.ask(status) == answer
    assert deployment.leftovers(number) == []
    (incident,) = [each for each in deployment.incidents() if each["generation"] >= number]
    assert (incident["generation"], incident["recovered_by"]) == (number, number + 1)
    return status, incident


def assert_untouched(deployment, before, answer):
    status = deployment.serving()
    assert (status["generation"], status["ranks"]) == (before["generation"], before["ranks"])
    assert deployment.ask(status) == answer
    assert deployment.incidents() == []


def is_ready(deployment, status):
    return deployment.get(status["head"], "/ready")[0] == 200


def _edit_config(deployment, old, new):
    path = deployment.repository / LLM / "config.pbtxt"
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))
