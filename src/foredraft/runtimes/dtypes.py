"""The floating-point type in which a checkpoint stores its weights."""

import math

from foredraft.hub.checkpoint import Checkpoint

_FLOATS = ("F32", "F16", "BF16")


def stored_dtype(checkpoint: Checkpoint) -> str:
    """The safetensors name of the largest tensor's type, since norms are often kept wider."""
    floats = [(kind, shape) for kind, shape in checkpoint.shapes.values() if kind in _FLOATS]
    return max(floats, key=lambda each: math.prod(each[1]))[0] if floats else "F32"
