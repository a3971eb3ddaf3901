"""A daemon's memory does not grow with the generations that it has seen."""

import weakref

import psutil

from trtd._host import memory


class Generation:
    def __init__(self):
        self.itself = self
        self.buffers = [b"x" * 50_000 for _ in range(1000)]  # too small for mappings of their own


def test_an_old_cycle_goes_and_its_pages_return_to_the_system():
    old = Generation()
    kept, watched = old.buffers[::100], weakref.ref(old)  # which pin the heap's end
    memory.give_back()
    before = psutil.Process().memory_info().rss
    del old
    assert watched()

    memory.give_back()

    assert (watched(), len(kept)) == (None, 10)
    assert before - psutil.Process().memory_info().rss > 40e6
