"""Which cause each log is given."""

import re

import pytest

from tests.explain.support import HERE, SAMPLES, excerpts, explained, first_cause, samples
from trtd._causes import Cause
from trtd._explain import families, log_events
from trtd._explain.causes import CAUSES
from trtd._explain.explanation import explain
from trtd._explain.search import Search
from trtd._explain.signatures import SIGNATURES
from trtd._explain.windows import windows
from trtd._planning.checks import xids

EXCERPTS = [each for path in sorted(HERE.glob("*.txt")) for each in excerpts(path.name)]
STARTED = 'I0101 10:00:00.000000 7 http_server.cc:4692] "Started HTTPService at 0.0.0.0:8000"\n'
STRANGE = "E0101 10:00:00.000000 7 model.py:9] the moon is in the wrong phase\n"
NOISE = """\
[gpu01:04100] PMIX ERROR: ERROR in file gds_ds12_lock_pthread.c at line 168
WARNING: There was an error initializing an OpenFabrics device.
W0101 09:59:00.000000 7 server.cc:251] "failed to enable peer access for some device pairs"
[TensorRT-LLM][WARNING] [json.exception.out_of_range.403] key 'max_draft_len' not found
[TensorRT-LLM][WARNING] encoder_model_path is not specified, will be left empty
gpu01:10:10 [0] NCCL INFO NET/Socket : Using [0]eth0:192.0.2.1<0> [1]docker0:172.17.0.1<0>
gpu01:10:10 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file
"""
SECONDARY_ERRORS = """\
gpu02:10:20 [0] misc/socket.cc:49 NCCL WARN socketProgress: Connection closed by remote peer
error: creating server: Internal - failed to load all models
Primary job  terminated normally, but 1 process returned
mpirun detected that one or more processes exited with non-zero status, thus causing
"""


def captured(name):
    return (HERE / f"captured/{name}.log").read_text("utf-8")


def summary(text):
    return [(each.severity, each.cause) for each in explained(text)]


def test_the_samples_agree_with_their_labels():
    logs = samples()
    assert {name: first_cause(text) for name, _, text in logs} == {n: c for n, c, _ in logs}
    without_an_error = {name for name, _, text in logs if "error" not in dict(summary(text))}
    healthy = {name for name, cause, _ in logs if cause == "none"}
    assert without_an_error == {*healthy, "peer-access-warning-only.log"}


def test_every_cause_of_the_vocabulary_is_known_and_has_a_second_log():
    samples()
    vocabulary = re.findall(
        r"^\| `([\w-]+)` \|", (SAMPLES / "README.md").read_text("utf-8"), re.MULTILINE
    )
    assert {*vocabulary} <= {*CAUSES, "none"} == {cause for _, cause, _ in EXCERPTS}


@pytest.mark.parametrize(("name", "cause", "text"), EXCERPTS, ids=[each[0] for each in EXCERPTS])
def test_an_excerpt_agrees_with_its_label(name, cause, text):
    assert first_cause(text) == cause


def test_the_usual_noise_and_secondary_errors_change_no_cause():
    failures = [each for each in EXCERPTS if "error" in dict(summary(each[2]))]
    found = {name: first_cause(NOISE + text + SECONDARY_ERRORS) for name, _, text in failures}
    assert found == {name: cause for name, cause, _ in failures}


@pytest.mark.parametrize(
    ("name", "cause", "said"),
    [
        ("gpu-assert", "executor-crashed", "Assertion `srcIndex < srcSelectDimSize` failed"),
        ("gpu-dead-peer-rank0", "nccl-failed", "Connection closed by remote peer"),
        ("gpu-frozen-peer-rank0", "inference-hang", "collective operation timeout"),
        ("gpu-nccl-oom-rank1", "gpu-out-of-memory", "Cuda failure 'out of memory'"),
        ("gpu-no-ib-rank0", "nccl-failed", "Failed to initialize any NET plugin"),
        ("gpu-oom", "gpu-out-of-memory", "Tried to allocate 400.00 GiB"),
        ("gpu-ordinal", "rank-gpu-mapping", "invalid device ordinal"),
        ("gpu-shm-full-rank0", "shm-too-small", "failed to extend /dev/shm"),
        ("gpu-two-ranks-one-gpu-rank0", "rank-gpu-mapping", "Duplicate GPU detected"),
        ("gpu-wrong-interface-rank0", "network-interface-wrong", "no socket interface found"),
        ("killed-rank", "rank-killed", "rank 1 with PID 0 on node vm exited on signal 9"),
        ("killed-rank-open-mpi-5", "rank-killed", "on node vm exited on signal 9"),
        ("missing-device", "rank-gpu-mapping", "invalid device ordinal"),
        ("missing-engine", "engine-file-missing", "rank1.engine"),
        ("port-in-use", "port-in-use", "already in use"),
        ("too-few-slots-open-mpi-4", "mpi-not-enough-slots", "not enough slots"),
        ("too-few-slots-open-mpi-5", "mpi-not-enough-slots", "not enough slots"),
        ("two-stubs-a-rank", "mpi-init-in-child", "orte_ess_init failed"),
        ("unfilled-template", "template-unfilled", "got: $"),
        ("vllm-dead-peer", "python-exception", "Connection reset by peer"),
        ("vllm-killed-worker", "rank-killed", "VllmWorker-1 died unexpectedly"),
        ("wrong-world-size", "world-size-mismatch", "MPI size 3 != TP size 2"),
    ],
)
def test_a_real_failure_gives_its_cause_and_no_secondary_error(name, cause, said):
    text = captured(name)
    (error,) = [each for each in explained(text) if each.severity == "error"]
    assert error.cause == cause
    assert said in error.line
    assert said[:12] in text.split("\n")[error.line_number - 1]


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("Bad CRC-32 for file 'layers.0.mlp.up.npy'", "engine-file-damaged"),
        ("File is not a zip file", "engine-file-damaged"),
        ("No data left in file", "engine-file-damaged"),
        ("[Errno 13] Permission denied", "engine-file-missing"),
    ],
)
def test_an_engine_that_is_there_is_not_called_missing(reason, cause):
    absent = "[Errno 2] No such file or directory: '/models/engine/rank1.engine'"
    (found,) = explained(captured("missing-engine").replace(absent, reason))
    assert (found.cause, found.certain) == (cause, True)
    assert ("gpt_model_path" in found.remedy) == (cause == "engine-file-missing")


def test_a_real_healthy_run_gives_nothing():
    text = captured("healthy")
    assert "CUDA driver version is insufficient" in text
    assert explained(text) == ()


def test_a_real_healthy_run_of_nccl_gives_nothing():
    assert explained(captured("gpu-healthy-info")) == ()


def test_a_real_rank_that_waits_for_its_peer_is_said_to():
    assert summary(captured("gpu-nccl-oom-rank0")) == [("warning", "launch-unfinished")]


def test_pytorch_repeats_nccls_reason_where_nccl_logs_nothing():
    lines = captured("gpu-no-ib-rank0").splitlines()
    (found,) = explain(line for line in lines if "NCCL WARN" not in line)
    assert (found.cause, found.line) == (
        "nccl-failed",
        "[rank0]: Failed to initialize any NET plugin",
    )


def test_a_killed_stub_shows_only_in_the_clients_error():
    answer = (
        """{"error":"in ensemble 'ensemble', Stub process 'preprocessing_0_0' is not healthy."}"""
    )
    assert explained(captured("killed-stub")) == ()
    assert summary(captured("killed-stub") + answer) == [("error", "python-stub-dead")]


def test_every_phrase_can_be_found():
    lost = []
    for number, signature in enumerate(
        (*SIGNATURES, *families.FAMILIES, *log_events.EVENT_SIGNATURES)
    ):
        line = signature.phrase.replace("#", "4").replace("*", " x ")
        search = Search()
        for window in windows([f"{line}\n{' '.join(signature.near[:1])}"]):
            search.read(window)
        if not signature.condition and number not in [hit.precedence for hit in search.hits]:
            lost.append(signature.phrase)
    assert lost == []


def test_the_signatures_are_well_formed():
    for signature in (*SIGNATURES, *families.FAMILIES):
        assert signature.cause in CAUSES
        texts = (*signature.near, *signature.far_from, *signature.unless)
        assert all(each == each.lower() for each in texts)


def test_no_causes_explain_each_other_away():
    def follow(cause, seen=()):
        assert cause not in seen
        for secondary in CAUSES[cause].explains:
            follow(secondary, (*seen, cause))

    for cause in CAUSES:
        follow(cause)


def test_the_fatal_xids_are_those_that_quarantine_a_gpu():
    def is_proof(xid):
        found = explain([f"NVRM: Xid (PCI:0000:4e:00): {xid}, pid=7, name=tritonserver"])
        return any(each.cause == "gpu-hardware-fault" and each.certain for each in found)

    assert list(filter(is_proof, range(200))) == list(filter(xids.fatal_meaning, range(200)))


def test_independent_causes_are_all_given_in_the_logs_order():
    text = "OSError: Can't load tokenizer for '/x'.\nAssertion failed: mpiSize == tp * pp\n"
    assert summary(text) == [("error", "tokenizer-load-failed"), ("error", "world-size-mismatch")]


def test_a_failure_outranks_a_warning():
    text = "[WARNING] Device 0 peer access Device 1 is not available.\nCUDA error: out of memory\n"
    assert summary(text) == [("error", "gpu-out-of-memory"), ("warning", "peer-access-unsupported")]


def test_an_unknown_failure_shows_its_first_error():
    secondary = "error: creating server: Internal - failed to load all models\n"
    (found,) = explained(f"loading\n{STRANGE}ERROR: later\n{secondary}")
    assert (found.cause, found.severity, found.certain) == (Cause.UNKNOWN, "error", False)
    assert (found.line_number, found.line) == (2, STRANGE.strip())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (STRANGE + STARTED, []),
        (STARTED + STRANGE, [("warning", 2)]),
        (STARTED + STRANGE + "Signal (11) received.\n", [("error", 2)]),
        (STRANGE + "Signal (11) received.\n" + STARTED, [("error", 1)]),
    ],
)
def test_an_unknown_error_is_judged_by_how_the_server_fared(text, expected):
    assert [(each.severity, each.line_number) for each in explained(text)] == expected


def test_a_phrase_that_needs_context_counts_only_near_it():
    error, filler = "HFValidationError: no\n", "all is well\n" * 1000
    assert first_cause(error + filler + "loading the tokenizer\n") == "python-exception"
    (found,) = explained(error + filler + error + "loading the tokenizer\n")
    assert (found.cause, found.line_number) == ("tokenizer-load-failed", 1002)


def test_a_guess_says_that_it_is_one():
    (found,) = explain(["Bus error (core dumped)"])
    assert (found.cause, found.certain) == ("shm-too-small", False)
    assert "does not prove it" in found.message


MISSING = "OSError: libcudnn.so.8: cannot open shared object file: No such file or directory\n"


@pytest.mark.parametrize("lines_between", [0, 30_000])
def test_a_start_clears_what_came_before_it_and_not_what_comes_after(lines_between):
    filler = "all is well\n" * lines_between
    assert explained(MISSING + filler + STARTED) == ()
    (found,) = explained(MISSING + filler + STARTED + MISSING)
    assert (found.cause, found.line_number) == ("backend-library-broken", lines_between + 3)
    assert first_cause(MISSING + "Signal (6) received.\n" + filler + STARTED) == found.cause


def test_a_fault_that_a_server_outlives_may_still_be_worth_a_warning():
    line = "UCX  ERROR ibv_create_cq() failed. Please set max locked memory (ulimit -l)\n"
    assert summary(line) == [("error", "memlock-too-low")]
    assert summary(line + STARTED) == [("warning", "memlock-too-low")]


def test_a_phrase_is_excused_only_near_its_excuse():
    excuse, error = "Cannot assign requested address\n", "Socket 'a:1' already in use\n"
    (found,) = explained(excuse + error + "all is well\n" * 1000 + error)
    assert (found.cause, found.line_number) == ("port-in-use", 1003)


def test_vllm_is_healthy_from_its_start_to_its_stop_and_hung_over_a_frozen_worker():
    assert explained(captured("vllm-healthy")) == ()
    assert summary(captured("vllm-frozen-peer")) == [("warning", "inference-hang")]


def test_a_headless_vllm_is_unfinished_only_until_it_has_its_weights():
    log = captured("vllm-healthy-headless")
    assert explained(log) == ()
    loading = log[: log.rindex("\n", 0, log.index("Loading weights took"))]
    assert summary(f"{loading}\nLoading safetensors checkpoint shards: 0%\n") == [
        ("warning", "launch-unfinished")
    ]


def test_a_worker_of_vllms_that_has_logged_its_own_error_was_not_killed():
    *before, died = captured("vllm-killed-worker").splitlines(keepends=True)[:6]
    error = "(Worker_PP1 pid=347) ERROR 01-02 11:20:28 [x.py:1] ValueError: no such layer\n"
    assert ("error", "rank-killed") not in summary("".join([*before, error, died]))
