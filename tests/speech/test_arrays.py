import numpy as np
import pytest
from speech.sounds import RATE, tone

from foredraft.core.errors import InputError
from foredraft.speech.arrays import AudioArray

TONE = tone(2)


def samples(audio, rate=None):
    return np.concatenate(list(AudioArray(audio, rate).blocks(RATE)))


@pytest.mark.parametrize(
    ("audio", "error"),
    [
        (TONE, 0),
        (TONE.astype(np.float64), 0),
        (TONE.tolist(), 0),
        (TONE[None, None], 0),
        (np.stack([2 * TONE, 0 * TONE]), 0),
        (np.stack([2 * TONE, 0 * TONE], axis=1), 0),
        ((TONE * 2**15).astype(">i2"), 1e-4),
        ((TONE * 2**31).astype(np.int32), 1e-6),
        ((TONE * 128 + 128).astype(np.uint8), 1e-2),
    ],
    ids=lambda value: "",
)
def test_every_layout_and_type_gives_the_same_samples(audio, error):
    np.testing.assert_allclose(samples(audio), TONE, rtol=0, atol=error)


@pytest.mark.parametrize("rate", [8_000, 44_100.0, np.int64(96_000)])
def test_resampling_keeps_length_and_phase(rate):
    np.testing.assert_allclose(samples(tone(2, rate), rate)[50:-50], TONE[50:-50], atol=2e-3)


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        ([], None, "is empty"),
        ([0.1, np.nan], None, "NaN"),
        ([0.1, -np.inf], None, "infinity"),
        ([1, 2, 3], None, "no known full scale"),
        (TONE * 2**15, None, "where full scale is 1"),
        (np.zeros((2, 2)), None, "samples from channels"),
        (np.zeros((80, 3000)), None, "samples from channels"),
        (np.zeros((2, 2, 3000)), None, "samples from channels"),
        (["a.wav", "b.wav"], None, "one file's path"),
        ([[0.1], [0.1, 0.2]], None, "one file's path"),
        (b"RIFF", None, "one file's path"),
        (None, None, "one file's path"),
        (TONE, 16, "sampling_rate must be"),
        (TONE, "16000", "sampling_rate must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_or_invalid_array_is_refused(audio, rate, message):
    with pytest.raises(InputError, match=message):
        AudioArray(audio, rate)
