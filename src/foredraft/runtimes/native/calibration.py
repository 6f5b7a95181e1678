"""The calibration sample for int8 and int4, and the activation scales that it gives."""

from contextlib import suppress
from datetime import datetime

import numpy as np

from foredraft.core.contracts import EncoderInput
from foredraft.core.errors import ForedraftError
from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.encoder import Features

# It mixes prose, figures and code so that it activates the outlier channels of each.
_TEXT = (
    "The ferry left at 6:45, twenty minutes late, and Mara asked: why do tides differ so much from "
    "one coast to the next? Explain it simply, then check this code.\n\n"
    "def height(t, a=1.8):\n    return a * cos(2 * pi * t / 12.42)  # metres\n\n"
    "Water piles up where a bay narrows, so 3 + 9 = 12 metres is possible. "
    "Das Meer ist heute ruhig."
)
# Some chat templates write today's date, and the weights must not change with it.
_DATE = datetime(2025, 1, 1)


def sample_tokens(checkpoint: Checkpoint) -> list[int]:
    """Empty for a checkpoint without a tokenizer."""
    tokens: list[int] = []
    with suppress(ForedraftError):
        tokenizer = checkpoint.tokenizer
        tokens = tokenizer.encode(_TEXT, len(_TEXT), add_special_tokens=True) or []
        # Without a chat template this raises, and the plain text is used.
        text = tokenizer.render([{"role": "user", "content": _TEXT}], strftime_now=_DATE.strftime)
        tokens = tokenizer.encode(text, len(text), add_special_tokens=False) or []
    return [token for token in tokens if token < checkpoint.config.vocab_size]


def sample_audio(checkpoint: Checkpoint) -> EncoderInput:
    """Two seconds of a buzz that glides and pulses as a voice does, over a little noise."""
    time = np.arange(2 * checkpoint.extractor.sampling_rate) / checkpoint.extractor.sampling_rate
    buzz = (150 * time + 4 * np.sin(7 * time)) % 1 - 0.5
    noise = np.random.default_rng(0).normal(0, 0.003, len(time))
    return EncoderInput(samples=(0.2 * buzz * np.sin(11 * time) ** 2 + noise).astype(np.float32))


def channel_scales(inputs: Features) -> list[float]:
    """Each input channel's sqrt(RMS / median RMS), as in AWQ (Lin et al. 2023)."""
    sizes = np.sqrt(np.mean(np.square(inputs, dtype=np.float64), axis=0))
    if not np.isfinite(sizes).all() or (typical := np.median(sizes)) == 0:
        return []
    return list(np.sqrt(np.clip(sizes / typical, 0.5, 1e3)).tolist())
