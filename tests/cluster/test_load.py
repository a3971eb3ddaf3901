"""A model that is only busy stays ready, and is never restarted."""

import concurrent.futures
import contextlib
import signal
import time

import pytest

from tests.cluster import clients, faults
from tests.cluster.daemon_clock import DaemonClock
from tests.cluster.slow_model import SlowModel
from tests.hosts import waiting
from tests.stand_ins import deploy_llm_api

pytestmark = pytest.mark.cluster

NEVER = 3600
SLOTS = 8
HANG_TIMEOUT = 4
SPEED = 2  # of the daemons' clock. More would let a busy machine pass for a stall
# Slow iterations that outlast the timeout by half. The probe gets a place in none of them.
STARVATION = [SLOTS] * (15 * HANG_TIMEOUT)
QUICKLY = {"stall_timeout": HANG_TIMEOUT, "hang_timeout": HANG_TIMEOUT}
CALM_TOKENS = 25  # slow ones, which outlast two intervals between probes
REFUSAL = "Too many requests, try again later"


def stays_ready_until(deployment, status, clock, condition, what):
    def look():
        assert faults.is_ready(deployment, status)
        return condition()

    with clock.hurried(SPEED):
        waiting.until(look, what)


@pytest.mark.parametrize(
    ("has_counter", "queue", "tokens"),
    [
        (True, 4, 100),  # no request ends meanwhile
        (False, 8 * SLOTS, 12),  # they end, but the probe is far back in line
    ],
    ids=["by-iterations", "by-completed-requests"],
)
def test_a_full_queue_is_no_hang(deploy, has_counter, queue, tokens):
    deployment = deploy(ranks=2, **QUICKLY)
    faults.set_queue_size(deployment, queue)
    if not has_counter:
        faults.drop_iteration_counter(deployment)
    slow, clock = SlowModel(deployment), DaemonClock(deployment)
    status = deployment.start().serving()
    answer, refusals = deployment.ask(status), []
    expected = faults.generate(status, tokens)

    def ask_until_admitted():
        while "maximum queue size" in (reply := faults.generate(status, tokens)):
            refusals.append(reply)
            time.sleep(0.2)
        return reply

    count = SLOTS + queue + SLOTS
    with concurrent.futures.ThreadPoolExecutor(count) as pool, contextlib.ExitStack() as stack:
        slow.set(iteration=0.1 / SPEED)
        stack.callback(slow.reset)
        requests = [pool.submit(ask_until_admitted) for _ in range(count)]
        stays_ready_until(
            deployment,
            status,
            clock,
            lambda: slow.iterations()[-len(STARVATION) :] == STARVATION,
            "the load",
        )
        stack.close()
        stays_ready_until(
            deployment, status, clock, lambda: all(each.done() for each in requests), "the answers"
        )

    assert {each.result() for each in requests} == {expected}
    assert refusals
    assert "text_output" in expected
    assert "No token comes" not in deployment.log(status["head"])
    faults.assert_untouched(deployment, status, answer)


@pytest.mark.parametrize("decoupled", [False, True], ids=["plain", "decoupled"])
def test_a_backlog_of_the_llm_api_with_no_new_arrivals_is_no_hang(deploy, decoupled):
    deployment = deploy_llm_api(deploy, decoupled=decoupled, **QUICKLY)
    clock = DaemonClock(deployment)
    status = deployment.start().serving()
    request = clients.llm_api(2, stream=decoupled)
    expected, count = clients.ask(status, request), 4 * HANG_TIMEOUT
    deployment.switches.slow(0.25 / SPEED)  # so the backlog lasts for twice the timeout
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        requests = [pool.submit(clients.ask, status, request) for _ in range(count)]
        stays_ready_until(
            deployment, status, clock, lambda: all(r.done() for r in requests), "the end"
        )
    assert {each.result() for each in requests} == {expected}
    assert (deployment.serving()["generation"], deployment.incidents()) == (1, [])


def test_a_member_keeps_its_ranks_through_a_backlog_while_the_head_is_silent(deploy):
    deployment = deploy_llm_api(deploy, host_timeout=HANG_TIMEOUT, **QUICKLY)
    clock = DaemonClock(deployment)
    status = deployment.start().serving()
    request, head = clients.llm_api(2), status["head"]
    expected, count = clients.ask(status, request), 8 * HANG_TIMEOUT
    deployment.switches.slow(0.25 / SPEED)
    (keeper := faults.keeper(status, 0)).suspend()  # or its lease would end the head's ranks
    deployment.signal_member(head, signal.SIGSTOP)
    try:
        with concurrent.futures.ThreadPoolExecutor(count) as pool, clock.hurried(SPEED):
            answers = set(pool.map(lambda _: clients.ask(status, request), range(count)))
    finally:
        deployment.signal_member(head, signal.SIGCONT)
        keeper.resume()
    assert answers == {expected}


def test_a_counter_that_never_moves_does_not_hide_the_answers(deploy):
    deployment = deploy(ranks=1, **QUICKLY)
    slow = SlowModel(deployment, counter_stands_still=True)
    clock = DaemonClock(deployment)
    status = deployment.start().serving()
    answer, count = deployment.ask(status), 2 * SLOTS * HANG_TIMEOUT
    slow.set(iteration=0.25 / SPEED)
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        requests = [pool.submit(clients.ask, status, clients.text(4)) for _ in range(count)]
        stays_ready_until(
            deployment, status, clock, lambda: all(r.done() for r in requests), "the end"
        )
    slow.reset()
    faults.assert_untouched(deployment, status, answer)


def test_refused_probes_are_a_fault_only_once_no_request_runs(deploy):
    deployment = deploy(ranks=1, stall_timeout=NEVER)
    faults.drop_iteration_counter(deployment)
    slow = SlowModel(deployment, refusal=REFUSAL)
    clock = DaemonClock(deployment)
    status = deployment.start().serving()
    slow.set(iteration=0.1)
    with faults.connect(status) as client:
        faults.send(client, 8000)  # nothing completes while the probes are refused
        waiting.until(lambda: 1 in slow.iterations(), "the request to run")
        slow.set(refuses_all=True)
        assert REFUSAL in clients.ask(status, clients.text(8))
        enough = slow.probes() + 7
        stays_ready_until(
            deployment, status, clock, lambda: slow.probes() >= enough, "the refusals"
        )
        assert (slow.loads(), deployment.incidents()) == (1, [])

    slow.set(iteration=0)
    faults.server(status, 0).kill()
    waiting.until(lambda: slow.loads() > 1, "the next load")
    with clock.hurried():
        waiting.until(
            lambda: slow.loads() > 2, "a generation that refuses everything to be replaced"
        )
    (incident,) = [each for each in deployment.incidents() if each["generation"] == 2]
    assert incident["cause"] == "probe-failed"
    assert REFUSAL in incident["message"]


def test_a_lost_probe_is_asked_again_and_none_is_sent_while_clients_get_answers(deploy):
    deployment = deploy(ranks=1, stall_timeout=3 * HANG_TIMEOUT)
    slow, clock = SlowModel(deployment), DaemonClock(deployment)
    status = deployment.start().serving()
    answer = deployment.ask(status)
    slow.set(loses_probes=True)
    lost = slow.probes() + 1
    stays_ready_until(
        deployment, status, clock, lambda: slow.probes() >= lost, "a probe to be lost"
    )
    slow.reset()
    stays_ready_until(deployment, status, clock, lambda: slow.probes() > lost + 1, "further probes")

    slow.set(iteration=0.1 / SPEED)
    with faults.connect(status) as client, clock.hurried(SPEED):
        faults.send(client, 400, stream=True)
        tokens = (line for line in client.getresponse() if line.startswith(b"data:"))
        # A probe is rightly sent whenever the counters are late, so the calm may begin anywhere.
        probes = []
        for _ in tokens:
            probes.append(slow.probes())
            if probes.count(probes[-1]) == CALM_TOKENS:
                break
        slow.reset()
    assert probes.count(probes[-1]) == CALM_TOKENS
    faults.assert_untouched(deployment, status, answer)
