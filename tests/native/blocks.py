"""GGUF's block types, with the `gguf` package as their oracle."""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

# Of the types that the package cannot write: where a block has its 16-bit scales, and a ratio
# between them that centres the weights.
SCALES = {
    "q2_k": {80: 1, 82: 1.5},
    "q3_k": {108: 1},
    "q4_k": {0: 1, 2: 7.5},
    "q5_k": {0: 1, 2: 15.5},
    "q6_k": {208: 1},
    "iq4_nl": {0: 1},
    "iq4_xs": {0: 1},
    "iq2_xs": {0: 1},
}


def dequantize(rows, name):
    return quants.dequantize(rows, GGMLQuantizationType[name.upper()])


def quantize(values, name):
    """The values as [..., bytes]. For the types in SCALES, arbitrary weights of the same size."""
    kind = GGMLQuantizationType[name.upper()]
    if name not in SCALES:
        return quants.quantize(values, kind)
    count, size = GGML_QUANT_SIZES[kind]
    given = np.ascontiguousarray(values, np.float32).reshape(-1, count)
    blocks = given.view(np.uint8)[:, 1::4][:, :size].copy()  # The middle of each mantissa.

    def set_scales(unit):
        for offset, ratio in SCALES[name].items():
            blocks[:, offset : offset + 2] = (unit * ratio).astype(np.float16).view(np.uint8)

    def length(rows):
        return np.linalg.norm(rows, axis=1, keepdims=True)

    set_scales(np.ones((len(blocks), 1)))
    set_scales(length(given) / np.maximum(length(dequantize(blocks, name)), 1))
    return blocks.reshape(*values.shape[:-1], -1)
