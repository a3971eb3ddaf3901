"""Threads for a command's questions. Unlike an executor's, they do not hold up its exit."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def start_each(work: Callable[[T], R], items: Sequence[T], at_once: int) -> list["Future[R]"]:
    """Do the work for each item, in their order and so many at once."""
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

    for _ in range(min(at_once, len(items))):
        waiting.put(None)
        threading.Thread(target=run, daemon=True).start()
    return futures


def start(work: Callable[[], R]) -> "Future[R]":
    return start_each(lambda _: work(), [None], 1)[0]
