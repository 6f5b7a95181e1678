"""The checkpoint types that a name can refer to."""

from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.folder import FolderCheckpoint
from foredraft.hub.gguf.checkpoint import GgufCheckpoint
from foredraft.hub.lora import Lora

# Asked in order. A name that none recognizes is taken for a folder or a Hub id.
CHECKPOINT_TYPES: list[type[Checkpoint]] = [GgufCheckpoint]


def open_checkpoint(
    name: str,
    progress: bool = False,
    trust_remote_code: bool = False,
    revision: str | None = None,
    lora: str | None = None,
) -> Checkpoint:
    found = next((each for each in CHECKPOINT_TYPES if each.recognizes(name)), FolderCheckpoint)
    adapter = None if lora is None else Lora(lora, progress)  # It is the quicker to refuse.
    checkpoint = found(name, progress, trust_remote_code, revision)
    checkpoint.lora = adapter
    return checkpoint
