"""Threads for a command's questions. Unlike an executor's, they hold up no Ctrl-C or exit."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_AT_ONCE = 32


def map_all(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return the result of the work for each item, several of which are done at once."""
    return [each.result() for each in start_each(work, items)]


def start_each(work: Callable[[T], R], items: Sequence[T]) -> list["Future[R]"]:
    """Begin the work for each item, in their order and several at once."""
    futures: list[Future[R]] = [Future() for _ in items]
    waiting: queue.SimpleQueue[tuple[T, Future[R]] | None] = queue.SimpleQueue()
    for each in zip(items, futures, strict=True):
        waiting.put(each)

    def run() -> None:
        for item, future in iter(waiting.get, None):
            try:
                future.set_result(work(item))
            except Exception as error:  # noqa: BLE001 - whoever asks for the result gets it
                future.set_exception(error)

    for _ in range(min(_AT_ONCE, len(items))):
        waiting.put(None)
        threading.Thread(target=run, daemon=True).start()
    return futures


def start(work: Callable[[], R]) -> "Future[R]":
    return start_each(lambda _: work(), [None])[0]
