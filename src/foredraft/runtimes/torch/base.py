"""What the torch runtime's models share."""

from abc import ABC, abstractmethod
from typing import Generic

from foredraft.core.contracts import EncoderInput
from foredraft.core.pausing import Sliced
from foredraft.runtimes.torch.encoder import Encoding, TorchEncoder
from foredraft.runtimes.torch.network import Network
from foredraft.runtimes.torch.segments import CacheT


class TorchModelBase(ABC, Generic[CacheT]):
    def __init__(self, network: Network, encoder: TorchEncoder | None) -> None:
        self.network, self.encoder = network, encoder
        self.context = network.context
        self.weight_bytes = network.weight_bytes

    def open(self, source: EncoderInput | None = None) -> CacheT:
        return self._new_cache(self.encoder.encode(source) if self.encoder else None)

    def opening(self, source: EncoderInput | None = None) -> Sliced[CacheT]:
        return self._new_cache((yield from self.encoder.encoding(source)) if self.encoder else None)

    def free_bytes(self) -> int | None:
        return self.network.free_bytes()

    @abstractmethod
    def _new_cache(self, encoding: Encoding | None) -> CacheT: ...
