"""Reading ahead fills the kernel's real page cache, and takes what is needed first."""

import ctypes
import mmap
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from trtd._daemon import read_ahead
from trtd._host import page_cache, programs
from trtd._planning.read_ahead import choose
from trtd._servers.snapshot import Contents

MIB = 1 << 20
ENGINES = {Path(f"rank{rank}.engine"): rank for rank in range(4)}


def cached_bytes(path):
    """As the kernel tells it, by mincore."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        start, pages = np.frombuffer(mapped, np.uint8), bytearray(len(mapped) // mmap.PAGESIZE)
        vector = (ctypes.c_ubyte * len(pages)).from_buffer(pages)
        address, size = ctypes.c_void_p(start.ctypes.data), ctypes.c_size_t(len(mapped))
        assert ctypes.CDLL(None).mincore(address, size, vector) == 0
        del start
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


@pytest.fixture
def cold_file(tmp_path):
    path = tmp_path / "weights"
    with path.open("wb") as file:
        file.write(os.urandom(MIB) * 64)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(path):
        pytest.skip("This file system keeps its files in memory.")
    return path


def read(path, pause, rate=1e6):
    progress, contents = read_ahead._Progress(), Contents("", {}, {path: (1, "")})
    thread = threading.Thread(target=read_ahead._read, args=(contents, None, rate, progress, pause))
    thread.start()
    thread.join()
    return progress


def test_a_cold_file_is_read_at_the_rate_and_is_cached_afterwards(cold_file):
    pauses = []
    progress = read(cold_file, pauses.append, rate=MIB / 100)
    assert (progress.percent, cached_bytes(cold_file)) == (100, 64 * MIB)
    assert progress.fetched >= 32 * MIB  # the kernel reads some of it ahead itself
    assert sum(pauses) == pytest.approx(100 * progress.fetched / MIB, rel=0.1)


def test_a_cold_part_is_read_twice_so_that_the_kernel_keeps_it(cold_file, tmp_path):
    with cold_file.open("rb") as source, (tmp_path / "sink").open("wb") as sink:
        assert not page_cache.load(source.fileno(), sink.fileno(), 0, 8 * MIB)
    assert (tmp_path / "sink").stat().st_size == 2 * 8 * MIB


def test_it_takes_no_more_than_the_room(cold_file, monkeypatch):
    assert 0 < page_cache.room() < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    monkeypatch.setattr(page_cache, "room", lambda: 16 * MIB)
    assert read(cold_file, lambda _: False).percent == 25
    assert 16 * MIB <= cached_bytes(cold_file) < 64 * MIB


def test_it_stops_when_told(cold_file):
    assert read(cold_file, lambda _: True).warm == 8 * MIB


@pytest.mark.parametrize(
    ("first_rank", "order"), [(None, [3, 2, 1]), (0, [0, 1, 2]), (2, [2, 1, 3])]
)
def test_shared_files_come_first_and_then_the_engines_that_a_host_may_get(first_rank, order):
    sizes = dict.fromkeys([*ENGINES, Path("tokenizer")], 10)
    engines = [Path(f"rank{rank}.engine") for rank in order]
    expected = zip([Path("tokenizer"), *engines], [10, 10, 10, 5], strict=True)
    assert choose(sizes, ENGINES, first_rank, room=35) == list(expected)


def test_compiled_kernels_are_kept_under_home_unless_the_site_has_a_place(tmp_path):
    name, home = "TORCHINDUCTOR_CACHE_DIR", {"HOME": str(tmp_path), "TMPDIR": "/scratch/job"}
    assert programs.kernel_cache(home) == {name: f"{tmp_path}/.cache/torchinductor"}
    assert programs.kernel_cache({**home, name: "/kernels"}) == {}
    assert programs.kernel_cache({"HOME": str(tmp_path / "not-mounted")}) == {}
