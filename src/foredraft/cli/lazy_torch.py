"""transformers spends seconds importing torch if it can, and most commands never need it."""

import sys
from collections.abc import Callable
from typing import TypeVar

from foredraft.core.errors import TorchMissingError

T = TypeVar("T")


def hide_torch() -> None:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def with_torch_if_needed(load: Callable[[], T]) -> T:
    try:
        return load()
    except TorchMissingError:
        if sys.modules.get("torch", "visible") is not None:
            raise
    # transformers remembers what it found missing, so it has to be imported afresh.
    for name in list(sys.modules):
        if name.partition(".")[0] in ("torch", "transformers"):
            del sys.modules[name]
    return load()
