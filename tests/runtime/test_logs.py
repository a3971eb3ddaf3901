"""Logs are capped in size and number, and can be read in whole lines while they grow."""

import os
import shutil

import pytest

from trtd._daemon import log_parts
from trtd._daemon.protocol import GetLog
from trtd._runtime import logs


def fill(log, size, line=b"x" * 1023 + b"\n"):
    with log.open("ab") as file:
        file.write(line * (size // len(line)))


def test_only_the_newest_generations_are_kept(tmp_path):
    for number in range(1, 16):
        os.utime(logs.create(tmp_path, number, ["rank0"]), (number, number))
    assert logs.generations(tmp_path) == list(range(6, 16))


def test_numbers_that_start_again_push_out_the_old_logs(tmp_path):
    for age, number in enumerate([*range(101, 111), 1, 2]):
        os.utime(logs.create(tmp_path, number, []), (age, age))
    assert logs.generations(tmp_path) == [1, 2, *range(103, 111)]


def test_a_number_that_is_used_again_starts_empty(tmp_path):
    (logs.create(tmp_path, 1, ["rank0"]) / "rank0.log").write_text("old\n")
    assert (logs.create(tmp_path, 1, ["rank0"]) / "rank0.log").read_text() == ""


def test_what_else_lies_in_the_folder_is_left_alone(tmp_path):
    (tmp_path / "g1.saved").mkdir()
    for number in range(1, 13):
        logs.create(tmp_path, number, [])
    assert (tmp_path / "g1.saved").exists()


def test_a_full_disk_is_refused_before_the_launch(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=4096))
    with pytest.raises(OSError, match="No space"):
        logs.create(tmp_path, 1, ["rank0"])
    assert logs.generations(tmp_path) == []


def test_a_full_log_is_moved_aside_and_its_writer_goes_on(tmp_path):
    log, small = tmp_path / "rank0.log", tmp_path / "rank1.log"
    small.write_text("short\n")
    with log.open("ab", buffering=0) as writer:
        for turn in (b"first\n", b"second\n"):
            fill(log, logs.MAX_BYTES + 4096)
            writer.write(turn)
            logs.cap(tmp_path)
            older = (tmp_path / "rank0.old").read_bytes()
            assert (len(older), older.endswith(turn)) == (logs.MAX_BYTES, True)
        writer.write(b"next\n")
    assert (log.read_text(), small.read_text()) == ("next\n", "short\n")


def test_a_full_log_is_emptied_even_if_it_cannot_be_copied(tmp_path):
    fill(log := tmp_path / "rank0.log", logs.MAX_BYTES + 4096)
    (tmp_path / "rank0.old").symlink_to("/dev/full")
    logs.cap(tmp_path)
    assert log.stat().st_size == 0


def test_last_words_survive_the_cap(tmp_path):
    fill(log := tmp_path / "rank0.log", logs.MAX_BYTES)
    fill(log, 6, b"error\n")
    logs.cap(tmp_path)
    fill(log, 4, b"bye\n")
    assert logs.tail(log, 100) == ["error", "bye"]


@pytest.mark.parametrize(
    ("limit", "lines"), [(100, ["one", "two", "th\ufffdee"]), (8, ["th\ufffdee"]), (3, [])]
)
def test_the_tail_has_no_line_whose_start_is_cut_off(tmp_path, limit, lines):
    (log := tmp_path / "rank0.log").write_bytes(b"one\ntwo\nth\xffee")
    assert logs.tail(log, limit) == lines


@pytest.mark.parametrize(
    ("limit", "text"),
    [(100, "first\n10%\n20%\nb\ufffdd\n"), (20, "10%\n20%\nb\ufffdd\n"), (6, ""), (3, "")],
)
def test_the_whole_tail_has_no_line_that_lacks_its_start_or_its_end(tmp_path, limit, text):
    (log := tmp_path / "rank0.log").write_bytes(b"first\n10%\r20%\r\nb\xffd\nhalf")
    assert logs.whole_tail(log, limit) == text


def test_a_missing_log_has_no_tail(tmp_path):
    assert logs.tail(tmp_path / "rank0.log", 100) == []


@pytest.mark.parametrize(
    ("content", "offset", "part"),
    [
        ("one\ntwo\nthree\n", 0, ("one\ntwo\n", 8)),
        ("one\ntw", 4, ("", 4)),
        ("new\n", 50, ("new\n", 4)),
        ("a line beyond the limit\n", 0, ("", 10)),
    ],
    ids=["whole-lines", "unfinished", "emptied", "too-long"],
)
def test_reading_on_from_an_offset(tmp_path, content, offset, part):
    (log := tmp_path / "rank0.log").write_text(content)
    assert logs.read_from(log, offset, 10) == part


@pytest.mark.parametrize("name", ["mpirun", "mpi-daemon"])
def test_the_launchers_log_is_found_beside_the_ranks_whatever_its_name(tmp_path, name):
    for each in ("rank0", "rank0-state", name):
        logs.path_of(tmp_path, each).write_text(f"of {each}\n")
    request = GetLog(generation=1, rank=0, kind="mpi", offset=0)
    assert log_parts.read(tmp_path, request, "gpu1", {}, is_over=True).text == f"of {name}\n"
