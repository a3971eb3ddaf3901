"""The rules of health for servers of the OpenAI API, with no server and no clock."""

import json

import pytest

from tests.openai_servers.test_traffic import seen
from trtd._planning.model_facts import Probe
from trtd._servers.interface import ProbeError
from trtd._servers.openai import completion, progress
from trtd._servers.openai.metrics import Counts, MetricNames, parse
from trtd._servers.openai.progress import ProgressTracker, Sample


class Watch:
    """Feeds the rules one sample a second."""

    def __init__(self, *, has_served=True):
        self.tracker, self.now, self.open_probes = ProgressTracker(has_served=has_served), 100, 0

    def sample(self, connections=None, **counts):
        self.now += 1
        sample = Sample(counts=Counts(**counts) if counts else None, connections=connections or {})
        self.tracker, has_progressed = progress.after_sample(
            self.tracker, sample, self.now, open_probes=self.open_probes
        )
        return has_progressed

    def token(self):
        self.tracker = progress.after_token(self.tracker, self.now)

    def error_counts(self, seconds=0.01, *, is_full_queue=False, is_failed_answer=False):
        self.tracker, counts = progress.after_error(
            self.tracker,
            self.now,
            seconds=seconds,
            is_full_queue=is_full_queue,
            is_failed_answer=is_failed_answer,
        )
        return counts

    def wants_probe(self):
        return progress.wants_probe(self.tracker, self.now, open_probes=self.open_probes)

    def ask(self):
        self.tracker = progress.after_asking(self.tracker, self.now)

    def stream(self, **counts):
        self.sample(seen(900, 400, 20, 3000), **counts)
        return self.sample(seen(1100, 400, 20, 4000), **counts)

    def late_answer(self, **counts):
        self.sample(seen(0, 400, 900, 900), **counts)
        return self.sample(seen(600, 400, 9, 1900), **counts)


@pytest.mark.parametrize("counter", ["tokens", "answers"])
def test_output_for_clients_is_progress_and_spares_nine_probes_in_ten(counter):
    watch = Watch()
    assert not watch.sample(**{counter: 50})
    assert watch.wants_probe()
    watch.ask()
    for count in range(51, 700):  # a backlog, longer than any hang_timeout
        assert watch.sample(**{counter: count}, requests=700 - count)
        assert watch.wants_probe() == (count % 10 == 0)
        if watch.wants_probe():
            watch.ask()
    assert watch.tracker.counts_tokens == (counter == "tokens")


def test_requests_that_arrive_are_no_progress():
    watch = Watch()
    assert not any(watch.sample(tokens=9, answers=2, requests=n) for n in range(20))
    assert watch.wants_probe()


def test_the_probes_own_token_is_not_a_clients():
    watch = Watch()
    watch.sample(tokens=0)
    watch.token()
    assert not watch.sample(tokens=1, answers=1)
    assert watch.tracker.counts_tokens
    assert watch.wants_probe()
    assert watch.error_counts()
    assert watch.sample(tokens=2, answers=1)


def test_only_a_whole_answer_makes_the_model_ready():
    watch = Watch(has_served=False)
    assert not watch.stream(tokens=0)
    assert not watch.late_answer(tokens=0)
    assert not watch.sample(tokens=30)
    assert watch.sample(tokens=40, answers=1)


def test_a_counter_that_never_moves_is_not_relied_on():
    watch = Watch()
    watch.token()
    assert watch.stream(tokens=0)
    assert watch.late_answer(tokens=0)
    assert not watch.tracker.counts_tokens


def test_traffic_does_not_overrule_a_counter_that_has_moved():
    watch = Watch()
    watch.sample(answers=0)
    watch.sample(answers=1)
    assert not watch.late_answer(answers=1)
    assert watch.stream(answers=1)  # which that counter cannot show
    watch.sample(answers=1, tokens=1)
    assert not watch.stream(answers=1, tokens=1)
    assert watch.stream()  # while the metrics cannot be read


def test_what_a_counter_has_gained_unseen_is_no_progress():
    watch = Watch()
    watch.sample(tokens=1)
    watch.sample()
    assert not watch.sample(tokens=50)
    watch.tracker = progress.resumed(watch.tracker)
    assert not watch.sample(tokens=90)
    assert not watch.sample(tokens=3)  # it was reset
    assert watch.sample(tokens=4)


def test_a_stream_spares_the_probe_but_an_answer_that_may_be_an_error_does_not():
    watch = Watch()
    watch.ask()
    assert watch.stream()
    assert not watch.wants_probe()
    assert watch.late_answer()
    assert watch.wants_probe()


def test_late_answers_stop_counting_while_the_probe_fails_late():
    watch = Watch()
    watch.error_counts(seconds=0.01)
    assert watch.late_answer()
    watch.error_counts(seconds=2)
    assert not watch.late_answer()
    watch.token()
    assert watch.late_answer()


def test_while_the_probes_answer_fails_only_the_traffic_shows_progress():
    watch = Watch()
    watch.sample(tokens=0)
    watch.error_counts()
    assert watch.sample(tokens=5, answers=1)
    watch.error_counts(is_failed_answer=True)
    assert not watch.sample(tokens=10, answers=2)
    assert watch.stream(tokens=15)
    assert watch.late_answer(tokens=15)
    watch.token()
    assert watch.sample(tokens=20)


def test_closed_connections_are_wanted_only_while_a_request_waits_and_no_counter_moves():
    watch, waiting = Watch(), seen(0, 400, 900, 900)
    wanted = []
    for connections, counts in (({}, {}), (waiting, {"answers": 0}), (waiting, {"answers": 1})):
        watch.sample(connections, **counts)
        wanted.append(progress.wants_closed_connections(watch.tracker))
    assert wanted == [False, True, False]


def test_a_refusal_is_no_fault_while_others_get_output():
    watch = Watch()
    watch.sample(tokens=0)
    watch.sample(tokens=5)
    watch.now += 9
    assert not watch.error_counts()
    watch.now += 1
    assert watch.error_counts()
    assert not watch.error_counts(is_full_queue=True)


@pytest.mark.parametrize("held", [{"requests": 1}, {"connections": seen(0, 400, 900, 900)}])
def test_a_refusal_is_no_fault_while_a_clients_request_runs(held):
    watch = Watch()
    assert not watch.sample(**held)
    assert not watch.error_counts()
    watch.open_probes = 1
    watch.sample(**held)
    assert not watch.error_counts()
    watch.sample()
    watch.sample(**held)  # this one has come with the probe, so it is trtd's own
    assert watch.error_counts()


def test_unanswered_probes_are_repeated_at_doubling_waits():
    watch, asked = Watch(), []
    for second in range(40):
        watch.sample()
        if watch.wants_probe():
            watch.ask()
            watch.open_probes += 1
            asked.append(second)
    assert asked == [0, 2, 6, 14, 30]


def test_counts_add_up_engines_and_leave_out_aborts_errors_and_namesakes():
    metric_names = MetricNames(
        tokens=("vllm:generation_tokens_total",),
        answers=("vllm:request_success_total", "request_success_total"),
        requests=("vllm:num_requests_running", "vllm:num_requests_waiting"),
    )
    text = """\
# TYPE vllm:generation_tokens_total counter
vllm:generation_tokens_total{engine="0",model_name="a \\" b"} 30.0
vllm:generation_tokens_total{engine="1",model_name="a \\" b"} 12.0
vllm:generation_tokens_created{engine="0"} 1.7e+09
vllm:request_success_total{finished_reason="stop"} 2.0
vllm:request_success_total{finished_reason="length"} 3.0
vllm:request_success_total{finished_reason="abort"} 70.0
vllm:request_success_total{finished_reason="error"} 80.0
vllm:num_requests_running 1.0
vllm:num_requests_waiting NaN
vllm:num_requests_waiting_by_reason{reason="capacity"} 90.0
"""
    assert parse(text, metric_names) == Counts(tokens=42, answers=5, requests=1)
    assert parse('[{"iter": 1}]', metric_names) == Counts()


def test_the_request_has_the_servers_own_fields():
    probe = Probe(model="chat", fields=(("use_beam_search", True), ("best_of", 4)))
    usual = {"model": "chat", "prompt": "77", "max_tokens": 1}
    assert completion.request(probe, 77) == usual | {"use_beam_search": True, "best_of": 4}


@pytest.mark.parametrize(
    ("status", "body", "error", "is_full"),
    [
        (200, {"choices": [{"text": " a", "finish_reason": "length"}]}, None, False),
        (200, {"choices": [{"text": "", "finish_reason": "stop"}]}, None, False),
        (200, {"choices": [{"text": "", "finish_reason": "abort"}]}, "has no token", False),
        (200, {"choices": []}, "has no token", False),
        (200, {"error": {"message": "Dead."}}, "has no token: Dead.", False),
        (200, b"<html>\xff", "has no token: <html>", False),
        (500, {"error": {"message": "Dead."}}, "HTTP 500: Dead.$", False),
        (400, {"object": "error", "message": "Dead."}, "HTTP 400: Dead.$", False),
        (401, {"error": "Unauthorized"}, "HTTP 401: Unauthorized$", False),
        (503, b"", "HTTP 503$", False),
        (429, b"Slow down.", "HTTP 429: Slow down.$", True),
        (400, {"message": "Maximum queue size of 8 has been reached"}, "HTTP 400: Max", True),
    ],
)
def test_only_a_token_answers_the_probe(status, body, error, is_full):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    if error is None:
        assert completion.require_token(status, body) is None
        return
    with pytest.raises(ProbeError, match=error) as raised:
        completion.require_token(status, body)
    assert isinstance(raised.value, completion.FullQueueError) == is_full
    assert isinstance(raised.value, completion.FailedAnswerError) == (status in (200, 500))


def test_a_probe_that_fails_after_the_engine_has_answered_makes_no_model_ready():
    watch = Watch(has_served=False)
    watch.sample(tokens=0)
    for count in range(1, 6):
        assert watch.error_counts()
        assert not watch.sample(tokens=count, answers=count)


def test_a_keep_alive_comment_in_a_stream_is_no_progress():
    watch = Watch()
    watch.sample(seen(900, 400, 20, 3000))
    assert not watch.sample(seen(920, 400, 20, 4000))
