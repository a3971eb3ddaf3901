"""Each of the soak's checks passes what is sound, and fails what is not."""

import itertools
import subprocess

import pytest

from tests.soak import judge
from tests.soak.judge import MEBIBYTE, MEMORY, RESIDENT, Observation, Request, Sample
from tests.soak.series import Ends


def seen(looks, asks, host="node1"):
    """A letter for each second. Ready, unready or mute; token, no token, or still waiting (-)."""
    names = {"r": "ready", "u": "unready", "m": "mute", "t": "token", "n": "no-token"}
    observations = [Observation(host, names[each], at, at) for at, each in enumerate(looks)]
    began = 0
    for at, each in enumerate(asks):
        if each != "-":
            observations.append(Observation(host, names[each], began, at))
            began = at + 1
    return observations


@pytest.mark.parametrize(
    ("looks", "asks", "false_ready", "false_unready"),
    [
        ("rrrrrrrr", "tttttttt", 0, 0),
        ("rruuuurr", "ttnnnntt", 0, 0),
        ("rrrrrruu", "ttnnnnnn", 3, 0),  # it noticed late
        ("rrrrrrrr", "ttnnnnnn", 5, 0),  # or never
        ("rrrrrrrr", "tt----tt", 0, 0),  # a request was slow
        ("rrrrrrrr", "tt---ntt", 4, 0),  # or was given up
        ("uuuurrrr", "nnnnnnnt", 3, 0),  # it was ready too soon
        ("rrrrrrrr", "nntnntnn", 2, 0),  # each token starts the count anew
        ("rrrurrru", "nnnnnnnn", 2, 0),  # and so does each 503
        ("rmmmmmmr", "tnnnnnnt", 0, 0),  # no answer is neither a wrong 200
        ("rmmmmmmr", "tttttttt", 0, 0),  # nor a wrong 503
        ("uuuuuurr", "nttttttt", 0, 4),
        ("uuuuuuuu", "ttntttnt", 0, 2),
    ],
)
def test_a_spell_lasts_from_the_first_evidence_to_the_last_wrong_answer(
    looks, asks, false_ready, false_unready
):
    observations = seen(looks, asks)
    assert judge.longest_false_ready(observations).seconds == false_ready
    assert judge.longest_false_unready(observations).seconds == false_unready


def test_another_hosts_tokens_excuse_no_one():
    observations = [*seen("rrrrr", "ttttt"), *seen("rrrrr", "nnnnn", "node2")]
    assert judge.longest_false_ready(observations) == (4, "node2", 0)


def test_a_spell_is_a_failure_only_beyond_its_bound():
    observations = seen("rrrrruuuuuu", "tnnnnnttttt")
    assert judge.of_readiness(observations, false_ready=3, false_unready=4) == []
    (false_ready,) = judge.of_readiness(observations, false_ready=2, false_unready=4)
    assert "200 with no token for 3.00 s" in false_ready
    (false_unready,) = judge.of_readiness(observations, false_ready=3, false_unready=3)
    assert "503 while tokens came for 4.00 s" in false_unready


@pytest.mark.parametrize(
    ("head", "worker", "complaints"),
    [("rrr", "uuu", 0), ("rur", "uuu", 1), ("rrr", "uru", 1), ("mmm", "uuu", 1), ("", "", 1)],
)
def test_under_load_the_head_alone_is_ready_throughout(head, worker, complaints):
    observations = [*seen(head, ""), *seen(worker, "", "node2")]
    assert len(judge.of_steady_readiness(observations, {"node1"})) == complaints


@pytest.mark.parametrize(
    ("counts", "complaints"),
    [
        ({"right": 9}, []),
        ({"right": 9, "righ": 1}, ["1 answers were 'righ'."]),
        ({"right": 9, None: 2}, ["2 requests failed."]),
        ({}, ["No right answer came."]),
    ],
)
def test_under_load_every_answer_must_be_right(counts, complaints):
    assert judge.of_crowd(counts, "right") == complaints


@pytest.mark.parametrize(
    ("answer", "began", "is_right"),
    [("old", 1, True), ("new", 1, True), ("ne", 1, False), ("new", 6, True), ("old", 6, False)],
)
def test_an_answer_must_be_that_of_a_version_which_may_serve(answer, began, is_right):
    requests = [Request("http", began, 7, answer), Request("grpc", began, 7, None, "reset")]
    assert len(judge.of_answers(requests, {"old", "new"}, "new", whole_at=5)) == (not is_right)


@pytest.mark.parametrize(
    ("looks", "cuts", "may_be_down", "is_explained"),
    [
        pytest.param("rrrrrrrrrr", [], False, False, id="in-a-planned-change"),
        pytest.param("rrrruuuurr", [], False, False, id="which-left-no-replica"),
        pytest.param("rrrrrrrrrr", [(6, 6)], True, True, id="in-flight-at-a-fault"),
        pytest.param("rrrrrrrrrr", [(4, 4)], True, True, id="before-haproxy-has-noticed"),
        pytest.param("rrrrrrrrrr", [(1, 3)], True, False, id="long-after-a-fault"),
        pytest.param("rrrrrrrrrr", [(8, 9)], True, False, id="before-a-fault"),
        pytest.param("rrrruuuurr", [(1, 3)], True, True, id="while-faults-left-no-replica"),
        pytest.param("uurrrrrruu", [(1, 3)], True, False, id="between-two-outages"),
    ],
)
def test_a_request_may_fail_only_for_a_fault(looks, cuts, may_be_down, is_explained):
    requests = [Request("http", 5, 7, None, "reset"), Request("grpc", 5, 7, "right")]
    observations = [*seen(looks, "tttttttttt"), *seen("uuuuuuuuuu", "", "node2")]
    complaints = judge.of_failures(requests, observations, cuts, may_be_down=may_be_down)
    assert [each[:17] for each in complaints] == ([] if is_explained else ["1 requests failed"])


def test_a_load_that_nothing_called_for_is_seen():
    assert judge.of_loads(0, 0) == judge.of_loads(2, 2) == []
    assert judge.of_loads(1, 0) == ["The model began 1 loads, and the events called for 0 at most."]


def test_a_count_of_loads_that_does_not_count_is_seen():
    assert [len(judge.of_first_loads(begun, 2)) for begun in (0, 2, 3)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("ended", "named"),
    [
        ({"node1": Ends.SUPERVISOR}, []),
        ({"node1": Ends.DAEMON}, ["supervisor"]),
        ({"node2": Ends.SUPERVISOR}, ["daemon", "supervisor"]),
    ],
)
def test_only_a_process_that_was_struck_may_be_a_new_one(ended, named):
    before = {("node1", Ends.DAEMON): 1, ("node1", Ends.SUPERVISOR): 2, ("node3", Ends.DAEMON): 3}
    after = before | {("node1", Ends.DAEMON): 4, ("node1", Ends.SUPERVISOR): 5}
    assert [each.split()[1] for each in judge.of_lasting(before, after, ended)] == named


@pytest.mark.parametrize(
    ("code", "stdout", "stderr", "is_right"),
    [
        (0, '{"result": "switched"}', "Loading.", True),
        (1, '{"result": "switched"}', "", False),
        (0, '{"result": "unchanged"}', "", False),
        (0, "Switched.", "", False),
        (0, '{"result": "switched"}', "Traceback (most recent call last):", False),
    ],
)
def test_a_command_must_end_as_the_manual_says(code, stdout, stderr, is_right):
    done = subprocess.CompletedProcess((), code, stdout, stderr)
    complaints = judge.of_command(("reload", "--json"), done, exits=(0,), result="switched")
    assert len(complaints) == (not is_right)


def test_a_traceback_of_the_daemons_is_seen():
    assert judge.of_journal("node1", "trtd[66]: Serving generation 1.\n") == []
    assert judge.of_journal("node1", "trtd[66]: Traceback (most recent call last):\n")


def test_an_empty_journal_shows_nothing_and_so_fails():
    assert judge.of_journal("node1", "") == ["The journal of node1 is empty."]


MB = 1_000_000


def sample(amounts, role="head", life=1, *, host="node1", what="daemon", is_warm=True):
    return Sample(host, what, role, str(life), is_warm, amounts)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("generations of logs", 10),
        ("incidents", 100),
        ("bytes of the daemon's log", 2 * MEBIBYTE + (128 << 10)),
        ("files of last lines", 64),
        (RESIDENT, 100 * MB),
    ],
)
def test_no_sample_may_exceed_a_limit(name, limit):
    assert judge.of_limits([sample({name: limit})]) == []
    assert len(judge.of_limits([sample({name: limit + 1}, is_warm=False)])) == 1


@pytest.mark.parametrize(
    ("name", "each_fault"),
    [
        ("processes", 0.1),
        ("threads", 0.1),
        ("descriptors", 0.1),
        (MEMORY, 50_000),
        ("files in shared memory", 0.1),
        ("bytes of shared memory", MEBIBYTE / 8),
        ("other files", 0.1),
        ("bytes of other files", 300),
    ],
)
def test_a_slow_leak_is_seen(name, each_fault):
    (complaint,) = judge.of_growth([sample({name: int(n * each_fault)}) for n in range(70)])
    assert f"the {name} grew" in complaint


def test_a_leak_that_begins_late_is_seen():
    (complaint,) = judge.of_growth([sample({"descriptors": max(n, 48)}) for n in range(70)])
    assert "the descriptors grew" in complaint


@pytest.mark.parametrize(
    "descriptors",
    [[20] * 12, [20] * 4 + [40] * 8, [20] * 8 + [40] * 4, [20, 30, 20, 40, 20, 50] * 2],
    ids=["flat", "an-early-first-use", "a-late-first-use", "peaks"],
)
def test_what_is_no_leak_passes(descriptors):
    assert judge.of_growth([sample({"descriptors": each}) for each in descriptors]) == []


def memory(steps=None, *, each_fault=0, samples=70, warm_from=0):
    """Samples that start at 60 MB. `steps` has the bytes that stay, by the fault that adds them."""
    rises = (each_fault + (steps or {}).get(fault, 0) for fault in range(1, samples))
    values = enumerate(itertools.accumulate(rises, initial=60 * MB))
    return [
        sample({MEMORY: value, RESIDENT: value}, is_warm=fault >= warm_from)
        for fault, value in values
    ]


FIRST_USES = {5: 8_400_000, 8: 3_900_000, 9: 1_300_000}


@pytest.mark.parametrize(
    "samples",
    [
        memory(),
        memory({**FIRST_USES, 40: 1_100_000}, each_fault=5_000, warm_from=10),
        memory({30: 20 * MB, 31: -20 * MB, 69: 20 * MB}),
    ],
    ids=["flat", "first-uses-in-the-warm-up", "peaks"],
)
def test_sound_memory_passes(samples):
    assert judge.of_growth(samples) + judge.of_limits(samples) == []


@pytest.mark.parametrize(
    ("samples", "is_over_the_ceiling"),
    [
        pytest.param(memory(dict.fromkeys((10, 25, 40, 55), 500 * MB)), True, id="four-steps"),
        pytest.param(memory(dict.fromkeys(range(47, 70), 100 * MB)), True, id="in-the-last-third"),
        pytest.param(memory(each_fault=100_000, samples=40), False, id="100-kB-a-fault"),
        pytest.param(memory({35: 3 * MB}), False, id="one-step"),
        pytest.param(memory(dict.fromkeys(range(7, 70, 14), MB)), False, id="a-rare-fault"),
        pytest.param(
            memory(FIRST_USES, each_fault=50_000, warm_from=10), False, id="after-warm-up"
        ),
    ],
)
def test_a_leak_of_memory_is_seen(samples, is_over_the_ceiling):
    (complaint,) = judge.of_growth(samples)
    assert f"the {MEMORY} grew" in complaint
    assert bool(judge.of_limits(samples)) == is_over_the_ceiling


def test_a_series_that_is_too_short_fails():
    samples = memory(each_fault=100 * MB, samples=8)
    assert f"no series of the daemon's {MEMORY} has the 9 samples" in judge.of_growth(samples)[0]
    assert judge.of_limits(samples)
    assert judge.of_growth(memory(samples=8))
    assert judge.of_growth(memory(samples=9)) == []
    assert judge.of_growth(memory(samples=8), needs_long_series=False) == []


def test_a_run_with_no_samples_fails():
    assert judge.of_growth([]) == ["No sample was taken."]


@pytest.mark.parametrize(
    "others",
    [
        [sample({MEMORY: 0}, host="node2", is_warm=n >= 62) for n in range(70)],
        [sample({MEMORY: 0}, host="node2", life=n // 8) for n in range(70)],
    ],
    ids=["warm-too-late", "restarted-too-often"],
)
def test_each_host_needs_a_long_series_of_one_warm_daemon(others):
    assert "On node2, no series" in judge.of_growth([*memory(), *others])[0]


def test_roles_and_daemons_are_judged_apart():
    steps = (("spare", 1, 10), ("worker", 1, 20), ("head", 1, 30), ("head", 2, 40), ("head", 3, 50))
    samples = [sample({"descriptors": n}, *who) for *who, n in steps for _ in range(9)]
    assert judge.of_growth(samples) == []


@pytest.mark.parametrize("what", judge.LASTING)
@pytest.mark.parametrize(("name", "each_time"), [("descriptors", 1), (MEMORY, MB)])
def test_a_leak_is_seen_in_each_of_the_lasting_processes(what, name, each_time):
    samples = [
        sample({name: n * each_time * (each == what)}, what=each)
        for n in range(12)
        for each in judge.LASTING
    ]
    (complaint,) = judge.of_growth(samples, needs_long_series=False)
    assert f"the {name} grew in the {what}" in complaint


def test_one_keeper_on_any_host_must_have_lived_long_enough():
    brief = [sample({MEMORY: 0}, what="keeper", host="node2", life=n // 8) for n in range(70)]
    assert "no series of the keeper's" in judge.of_growth(brief)[0]
    assert judge.of_growth([*brief, *[sample({MEMORY: 0}, what="keeper")] * 9]) == []
