"""Lets slow work for one request pause, since all requests share one thread."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# Long work that yields about every SLICE_SECONDS. Its result is never None.
# Dropping the generator stops it.
Sliced = Generator[None, None, T]
SLICE_SECONDS = 0.05

_deadline = ContextVar("deadline", default=math.inf)


class NotReadyError(Exception):
    """The time for waiting is up. Nothing has changed, so the caller can ask again later."""


def advanced(work: Sliced[T]) -> T | None:
    """Does one slice, and gives the result after the last."""
    try:
        next(work)
    except StopIteration as end:
        result: T = end.value
        return result
    return None


def completed(work: Sliced[T]) -> T:
    while (result := advanced(work)) is None:
        pass
    return result


@contextmanager
def waiting_at_most(seconds: float) -> Iterator[None]:
    """Limits the time for which the block, in all, waits for other processes."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return max(_deadline.get() - time.monotonic(), 0.0)
