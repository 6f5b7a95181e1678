"""A model that is split over several GGUF files."""

import os
import re
from pathlib import Path

from foredraft.core.errors import ModelError
from foredraft.hub.gguf.file import GgufFile, read_file

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


def shard_names(name: str) -> list[str]:
    """All that belong with this one, in order."""
    if not (found := _SHARD.fullmatch(name)) or not 0 < int(found[2]) <= int(found[3]):
        return [name]
    return [f"{found[1]}-{n:05}-of-{found[3]}.gguf" for n in range(1, int(found[3]) + 1)]


def read_shards(path: Path) -> GgufFile:
    """The whole model, from any of its files."""
    given = read_file(path)
    count = given.settings.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return given
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count} shards, but its name does not lead to the others. Restore "
            f"their names, such as model-00001-of-{count:05}.gguf, and keep them in one folder."
        )
    if missing := next((each for each in paths if not os.path.isfile(each)), None):
        raise ModelError(f"The shard {missing} is missing. Put all {count} in that folder.")
    shards = [given if each == path else read_file(each) for each in paths]
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    found = [len(tensors), *range(count)]
    stated = [shards[0].settings.get("split.tensors.count", len(tensors))]
    stated += [shard.settings.get("split.no") for shard in shards]
    if list(map(str, stated)) != list(map(str, found)):
        raise ModelError(
            f"The shards beside {path} are not those of one model. Download all {count} again."
        )
    return GgufFile(shards[0].settings, tensors)
