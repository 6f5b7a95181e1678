"""The JSON and safetensors files that models and adapters are saved in."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from foredraft.core.errors import ModelError, gist
from foredraft.hub.tensors import Tensor, damaged_file


def read_settings(path: Path, owner: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not an object")
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(
            f"The {path.name} of {owner} cannot be read as JSON: {gist(error)}. "
            "Restore the original."
        ) from error
    return content


def read_header(path: Path) -> dict[str, Tensor]:
    """The safetensors library checks the file, but does not tell the offsets."""
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            names = checked.keys()
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise damaged_file(path, error) from error
    return {
        name: Tensor(path, 8 + length + e["data_offsets"][0], e["dtype"], tuple(e["shape"]))
        for name in names
        for e in [header[name]]
    }
