"""Running an iterator a few items ahead of its consumer, on a thread."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

DEFAULT_DEPTH = 2
# A read that is stuck must not keep a failing process alive.
_JOIN_SECONDS = 5.0
_END = object()


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """`items`, with at most `depth` of them made but not yet taken.

    An exception comes out where its item would have, after all the items before it.
    """
    if depth == 0:
        yield from items
        return
    made: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    room: SimpleQueue[None] = SimpleQueue()
    stopping = threading.Event()

    def produce() -> None:
        try:
            while room.get() is None and not stopping.is_set():
                made.put((next(items), None))
        except StopIteration:
            made.put((_END, None))
        except BaseException as error:
            made.put((None, error))

    thread = threading.Thread(target=produce, name="spmd-prefetch", daemon=True)
    for _ in range(depth):
        room.put(None)
    thread.start()
    try:
        while True:
            item, error = made.get()
            if error is not None:
                raise error
            if item is _END:
                return
            room.put(None)
            yield item
    finally:
        stopping.set()
        room.put(None)
        if thread is not threading.current_thread():  # The garbage collector runs on any thread.
            thread.join(_JOIN_SECONDS)
