"""The checkpoint types that a name can refer to."""

from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.folder import FolderCheckpoint

# Asked in order. A name that none recognizes is taken for a folder or a Hub id.
CHECKPOINT_TYPES: list[type[Checkpoint]] = []


def open_checkpoint(
    name: str, progress: bool = False, trust_remote_code: bool = False
) -> Checkpoint:
    found = next((each for each in CHECKPOINT_TYPES if each.recognizes(name)), FolderCheckpoint)
    return found(name, progress, trust_remote_code)
