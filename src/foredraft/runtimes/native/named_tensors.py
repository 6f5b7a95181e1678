"""Finds the tensors that an architecture names, checks their shapes, and applies an adapter."""

from collections.abc import Sequence

from foredraft.core.errors import ModelError, UnsupportedError
from foredraft.hub import views
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.lora import MERGE_IT, LowRank, Merged
from foredraft.hub.tensors import STORED_FORMATS, Tensor


class NamedTensors:
    def __init__(self, checkpoint: Checkpoint, prefixes: Sequence[str]) -> None:
        self.used: list[Tensor] = []  # In order, and as the adapter leaves them.
        self.stored: set[Tensor] = set()  # The checkpoint's own, which those came from.
        self.adapted: set[str] = set()  # The names that the adapter was asked about.
        self._checkpoint, self._lora = checkpoint, checkpoint.lora
        self._prefixes = [*prefixes, ""]  # A checkpoint of the bare model has none.

    def has(self, name: str) -> bool:
        return self._checkpoint.find_tensor(self._names(name)) is not None

    def first_of(self, *names: str) -> str | None:
        return next(filter(self.has, names), None)

    def require(self, name: str, *shape: int, transposed: bool = False) -> Tensor:
        """With `transposed`, it is stored with the reverse of this shape."""
        stored = self.as_stored(name, *(shape[::-1] if transposed else shape))
        return self.adapt(name, stored, transposed)

    def as_stored(self, name: str, *shape: int) -> Tensor:
        tensor = self.packed(name, *shape)
        if not tensor.is_readable:
            raise UnsupportedError(
                f"In {self._checkpoint.name}, {name} is stored as {tensor.dtype}, and the native "
                f"runtime reads only rows of whole blocks of {', '.join(STORED_FORMATS)}."
            )
        return tensor

    def packed(self, name: str, *shape: int) -> Tensor:
        """Of any type, such as the bytes that a view will unpack."""
        self.stored.add(tensor := self._checkpoint.require_tensor(self._names(name), shape))
        return tensor

    def adapt(self, name: str, tensor: Tensor, transposed: bool = False) -> Tensor:
        names, lora = self._names(name), self._lora
        if lora:
            self.adapted.update(names)
            tensor = lora.replacement(names, tensor.shape) or tensor
        tensor = views.transposed(tensor) if transposed else tensor
        if lora and (change := lora.change(names, tensor.shape)) and self._checkpoint.merges_lora:
            tensor = Merged.of(tensor, change=change)
        self.used.append(tensor)
        return tensor

    def beside(self, name: str, *shape: int) -> LowRank | None:
        """What the adapter adds to a matrix that it is not merged into."""
        if self._lora is None or self._checkpoint.merges_lora:
            return None
        change = self._lora.change(self._names(name), shape)
        if change and change.magnitudes:
            raise ModelError(
                f"{self._lora.name} is a DoRA adapter, which cannot run beside the weights of "
                f"{self._checkpoint.name}. {MERGE_IT}"
            )
        return change

    def _names(self, name: str) -> list[str]:
        return [prefix + name for prefix in self._prefixes]
