"""Runs torch code beside the engine's steps, since it cannot be paused between them."""

from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from threading import Event
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from foredraft.core.pausing import SLICE_SECONDS, Sliced

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Sliced[T]:
    """Dropping the generator stops the work before its next torch operation."""
    dropped, thread = Event(), ThreadPoolExecutor(1, "foredraft-encoder")

    def run() -> T:
        with _Stoppable(dropped):
            return work()

    try:
        future = thread.submit(run)
        while wait([future], SLICE_SECONDS).not_done:
            yield
        return future.result()
    finally:
        dropped.set()
        thread.shutdown(wait=False)


class _Stoppable(TorchFunctionMode):
    def __init__(self, dropped: Event) -> None:
        self._dropped = dropped

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._dropped.is_set():
            raise CancelledError
        return func(*args, **(kwargs or {}))
