"""The type in which a checkpoint stores its weights."""

import math
from collections import Counter

from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.tensors import STORED_FORMATS


def stored_dtype(checkpoint: Checkpoint) -> str:
    """The type that holds the most weights, since norms and heads are often kept wider."""
    counts = Counter[str]()
    for kind, shape in checkpoint.shapes.values():
        counts[kind] += math.prod(shape)
    return max(filter(STORED_FORMATS.__contains__, counts), key=counts.__getitem__, default="F32")
