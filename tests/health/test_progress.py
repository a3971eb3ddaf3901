"""What counts as progress, which probe errors count, and when a probe is sent."""

from dataclasses import replace

import pytest

from tests.health.samples import BARE, ENSEMBLE, idle, plus
from trtd._servers import probe_rules
from trtd._servers.triton.health import progress

ANSWER = {"pre_outputs": 1, "llm_outputs": 1, "post_outputs": 1, "ensemble_outputs": 1}
BUSY = "Too many requests, try again later"


class Watch:
    """Applies the rules as the watcher does, with one sample a second."""

    def __init__(self, pipeline=ENSEMBLE, *, has_served=True, **server):
        self.health = progress.ProgressTracker(pipeline=pipeline, has_served=has_served)
        self.sample, self.now, self.open_probes = idle(**server), 0, 0
        assert not self.second()

    def second(self, **rises):
        self.now += 1
        self.sample = plus(self.sample, **rises)
        self.health, has_progressed = progress.after_sample(
            self.health, self.sample, self.now, open_probes=self.open_probes
        )
        return has_progressed

    def seconds(self, count, **rises):
        return [self.second(**rises) for _ in range(count)]

    def asks(self):
        wanted = progress.wants_probe(self.health, self.now, open_probes=self.open_probes)
        if wanted:
            self.health = progress.after_asking(self.health, self.now)
        return wanted

    def token(self):
        self.health, has_progressed = progress.after_token(self.health, self.now + 0.01)
        return has_progressed

    def error_counts(self, text=BUSY):
        self.health, counts = progress.after_error(self.health, text, self.now + 0.01)
        return counts

    def seconds_of_asking(self, count, each_second):
        """When probes are sent, if none is answered."""
        start, times = self.now, []
        for number in range(count):
            self.second(**each_second(number))
            if self.asks():
                self.open_probes += 1
                times.append(self.now - start)
        return times


@pytest.mark.parametrize(
    "rises",
    [
        {"pre_outputs": 3, "llm_handled": 3, "llm_running": 3},
        {"llm_handled": 3, "llm_errors": 3},
        {"llm_handled": 3, "pre_outputs": 3, "post_outputs": 3, "ensemble_outputs": 3},
        {"post_outputs": 3, "unrelated_outputs": 3},
    ],
    ids=["arrivals", "errors", "cached-answers", "other-models"],
)
def test_only_output_of_the_llm_is_progress(rises):
    watch = Watch()
    assert not any(watch.seconds(5, **rises))
    assert watch.second(llm_outputs=1)


@pytest.mark.parametrize("iterations", [None, 7], ids=["no-counter", "counter-stands-still"])
def test_a_backlog_with_answers_completing_is_progress_under_the_long_timeout(iterations):
    watch = Watch(BARE, iterations=iterations)
    watch.second(llm_running=30)
    assert all(watch.seconds(30, llm_outputs=1, llm_running=-1))
    assert not watch.health.counts_iterations


@pytest.mark.parametrize("has_short_iterations", [True, False], ids=["in-flight", "v1"])
def test_a_counter_that_has_moved_gives_the_short_timeout(has_short_iterations):
    watch = Watch(replace(BARE, has_short_iterations=has_short_iterations), iterations=7)
    assert watch.second(iterations=1)
    assert watch.health.counts_iterations == has_short_iterations
    assert progress.resumed(watch.health).counts_iterations == has_short_iterations


def test_iterations_with_nothing_scheduled_are_no_progress():
    watch = Watch(is_python=False, iterations=0)
    assert watch.seconds(4, iterations=900, scheduled=0) == [True, False, False, False]
    assert all(watch.second(iterations=50, scheduled=each) for each in (2, 0, 2, 0))


def test_iterations_count_where_there_is_no_gauge_of_scheduled_requests():
    watch = Watch(iterations=0)
    watch.sample = plus(watch.sample, scheduled=None)
    assert all(watch.seconds(3, iterations=50))


@pytest.mark.parametrize("step", ["pre", "post"])
def test_a_step_that_takes_requests_and_finishes_none_is_hung_whatever_the_llm_does(step):
    watch = Watch(iterations=0)
    assert not watch.second(iterations=50, llm_outputs=5, **{f"{step}_running": 1})
    assert not any(watch.seconds(5, iterations=50, llm_outputs=5))
    assert watch.second(**{f"{step}_outputs": 1, f"{step}_running": -1})


def test_a_request_that_a_step_has_lost_does_not_make_it_hung():
    watch = Watch()
    watch.second(post_queued=1, **ANSWER)
    assert all(watch.seconds(5, llm_outputs=1))


def test_a_backlog_after_the_llm_is_progress_only_until_it_is_cleared():
    watch = Watch()
    watch.second(llm_outputs=4, post_outputs=1, post_queued=3)
    assert watch.seconds(5, post_outputs=1) == [True, True, True, False, False]


def test_a_step_that_turns_every_answer_into_an_error_fails_the_probe():
    watch = Watch()
    watch.second(llm_running=4)
    assert not any(watch.seconds(3, llm_outputs=9, post_errors=9))
    assert watch.asks()
    assert watch.error_counts()


def test_a_second_in_which_the_last_step_gave_only_errors_is_no_progress_however_few():
    watch = Watch()
    assert watch.second(**ANSWER, post_errors=1)
    assert not any(watch.seconds(2, llm_outputs=2, post_errors=2))
    assert watch.asks()
    assert watch.second(**ANSWER)


def test_one_error_of_the_last_step_hides_long_answers_only_for_a_second():
    watch = Watch(iterations=0)
    watch.second(iterations=50, llm_running=8)
    assert not watch.second(iterations=50, llm_outputs=1, post_errors=1)
    assert all(watch.seconds(30, iterations=50))


def test_errors_of_a_step_that_few_requests_pass_end_with_its_callers_next_answer():
    watch = Watch(bls=True)
    watch.sample = replace(watch.sample, bls_calls={"bls": ("pre", "llm", "post", "unrelated")})
    watch.seconds(5, unrelated_errors=1, bls_errors=1)
    assert not watch.second(llm_outputs=3, pre_outputs=3, post_outputs=3)
    assert all(watch.seconds(3, llm_outputs=3, pre_outputs=3, post_outputs=3, bls_outputs=3))
    assert watch.token()


def test_prompts_that_the_first_step_refuses_do_not_hide_progress():
    assert all(Watch().seconds(3, llm_outputs=1, pre_errors=9))


def test_a_token_does_not_hide_a_hung_step_of_a_bls():
    watch = Watch(BARE, bls=True)
    watch.second(bls_running=1, post_running=1)
    assert watch.token()  # one request may be slow
    watch.second(bls_queued=1)
    assert not watch.token()
    assert not watch.second(llm_outputs=5)
    watch.second(bls_outputs=1, post_outputs=1)
    assert watch.token()


@pytest.mark.parametrize("is_python", [True, False])
def test_a_bls_that_gives_nothing_is_hung_only_if_the_llm_is_not_at_work(is_python):
    watch = Watch(bls=True, is_python=is_python, iterations=0)
    work = {"llm_running": 1} if is_python else {"iterations": 50, "scheduled": 0}
    watch.second(bls_running=1, bls_queued=3, **work)
    assert watch.token()
    watch.second(**{"llm_running": -1} if is_python else {})
    assert not watch.token()


def test_another_engine_may_work_for_long_and_a_bls_may_wait_for_it():
    watch = Watch(replace(BARE, other_engines=frozenset({"draft"})), bls=True)
    assert not watch.second(bls_running=1, bls_queued=3, draft_queued=3, draft_iterations=50)
    assert watch.token()
    watch.second()
    assert not watch.token()


def test_a_slow_model_that_has_nothing_to_do_with_the_llm_is_ignored():
    watch = Watch()
    assert all(watch.seconds(5, unrelated_queued=5, llm_outputs=1))
    assert watch.token()


def test_a_token_that_may_be_cached_counts_only_while_the_llm_has_no_request():
    watch = Watch(replace(BARE, probe_may_be_cached=True))
    assert watch.token()
    watch.second(llm_running=1)
    assert not watch.token()
    assert watch.second(llm_outputs=1)


def test_before_the_first_token_only_a_whole_answer_counts():
    watch = Watch(has_served=False, iterations=0)
    assert not watch.second(iterations=50, llm_outputs=5)
    assert watch.second(**ANSWER)


def test_an_idle_model_is_probed_every_second_and_the_probe_is_taken_for_no_client():
    watch = Watch(iterations=0)
    for _ in range(5):
        assert watch.asks()
        assert watch.token()
        assert not watch.second(iterations=2, **ANSWER)


@pytest.mark.parametrize(
    ("pipeline", "rises", "times"),
    [
        (ENSEMBLE, ANSWER, []),
        (BARE, {"iterations": 50}, []),
        (ENSEMBLE, {"llm_outputs": 2}, [1, 11, 21]),
    ],
    ids=["answers", "iterations", "clients-that-skip-the-ensemble"],
)
def test_no_probe_is_sent_while_clients_prove_health(pipeline, rises, times):
    watch = Watch(pipeline, iterations=0)
    assert [n for n in range(1, 30) if watch.second(**rises) and watch.asks()] == times
    watch.second()
    assert watch.asks()


def test_an_unanswered_probe_is_asked_again_ever_more_rarely():
    assert Watch().seconds_of_asking(100, lambda _: {}) == [1, 3, 7, 15, 31, 63]


def test_probes_do_not_pile_up_in_a_queue_that_moves():
    times = Watch().seconds_of_asking(200, lambda n: {"llm_outputs": n % 3 == 2})
    assert times == [1, 5, 125]


@pytest.mark.parametrize("pipeline", [ENSEMBLE, BARE])
def test_a_model_whose_every_request_fails_is_not_excused(pipeline):
    watch = Watch(pipeline)
    for _ in range(5):
        assert watch.asks()
        assert watch.error_counts()
        assert not watch.second(llm_errors=100, llm_handled=100)


def test_a_probe_that_fails_after_the_llm_is_taken_for_no_client():
    watch = Watch(iterations=0)
    for _ in range(5):
        assert watch.error_counts()
        assert not watch.second(llm_outputs=1, iterations=1)


def test_a_probe_that_fails_slowly_is_taken_for_no_client():
    watch = Watch()
    watch.open_probes = 1
    watch.second(llm_running=1)
    assert watch.error_counts()


@pytest.mark.parametrize("holder", ["llm", "bls"])
def test_a_refusal_in_any_words_is_no_fault_while_requests_run(holder):
    watch = Watch(bls=True)
    watch.second(**{f"{holder}_running": 8})
    for _ in range(60):
        assert not watch.error_counts()
        assert not watch.second(llm_errors=1)
    assert watch.second(llm_errors=1, llm_outputs=1)


def test_nor_is_it_soon_after_a_clients_answer():
    watch = Watch()
    assert watch.second(**ANSWER)
    counted = [watch.second(llm_errors=1) or watch.error_counts() for _ in range(11)]
    assert counted == [False] * 9 + [True] * 2


def test_a_full_queue_of_the_cpp_backend_is_known_by_its_words():
    watch = Watch(is_python=False)
    assert not watch.error_counts("Maximum queue size of 4 has been reached")
    assert watch.second(llm_outputs=1)


@pytest.mark.parametrize(
    ("last", "asked_at", "shown"),
    [(None, [1], None), (0.4, [], 0.4), (0.4, [59.9], 0.4), (0.4, [20, 50], 40)],
)
def test_the_latency_grows_while_a_probe_is_overdue(last, asked_at, shown):
    assert probe_rules.probe_latency(last, asked_at, 60) == shown


def test_errors_off_the_probes_route_count_only_while_they_go_on():
    watch = Watch(bls=True)
    watch.sample = replace(watch.sample, bls_calls={"bls": ("pre", "llm", "post", "unrelated")})
    watch.second(bls_outputs=1, **ANSWER)
    answers = dict.fromkeys(ANSWER, 3)
    failing = watch.seconds(20, unrelated_errors=1, bls_errors=1, **answers)
    assert not any(failing[4:])
    assert watch.seconds(6, **answers) == [False] * 4 + [True] * 2
    assert watch.token()
