"""Stands in for a checkpoint whose weights are not downloaded yet, to estimate its memory."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.tensors import Tensor
from foredraft.hub.tokenizer import Tokenizer


class ConfigOnlyCheckpoint(Checkpoint):
    """It has every required tensor in 16 bits, and no optional one. None of them can be read."""

    def __init__(self, actual: Checkpoint) -> None:
        super().__init__(actual.name, trust_remote_code=actual.trust_remote_code)
        self._actual = actual

    @property
    def stored_config(self) -> Mapping[str, Any]:
        return self._actual.stored_config

    @cached_property
    def full_config(self) -> Any:
        return self._actual.full_config

    @property
    def tokenizer(self) -> Tokenizer:
        return self._actual.tokenizer

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return {}

    def require_tensor(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        return Tensor(Path(names[-1]), 0, "BF16", shape)
