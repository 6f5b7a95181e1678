"""SmolLM3, which is Llama with some layers that have no RoPE."""

from collections.abc import Iterator

from foredraft.runtimes.native.architectures.llama import Alternating
from foredraft.runtimes.native.graph import Value


class SmolLm3(Alternating):
    def angles(self) -> Iterator[Value | None]:
        rotated = self.config.no_rope_layers  # In spite of its name, 1 means RoPE.
        return (each if rotated[i] else None for i, each in enumerate(super().angles()))
