import numpy as np
import pytest
from speech.sounds import babble, write_pcm

from foredraft.speech.arrays import AudioArray
from foredraft.speech.files import AudioFile

VOICE = babble(2).astype(np.float32) / 2
NOISE = np.random.default_rng(0).normal(0, 0.01, (2, len(VOICE))).astype(np.float32)


def mono(recording):
    return np.concatenate(list(recording.blocks(16000)))


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.6), (0.6, -1), (1, 1, -1, -1)], ids=str)
def test_an_inverted_channel_cancels_nothing(gains):
    channels = np.float32(gains)[:, None] * VOICE
    expected = np.abs(gains).mean() * VOICE
    np.testing.assert_allclose(mono(AudioArray(channels)), expected, atol=1e-6)


def test_a_file_with_an_inverted_channel_matches_the_correct_one(tmp_path):
    pcm = [(32767 * np.stack([VOICE, sign * VOICE], 1)).astype("<i2") for sign in (-1, 1)]
    inverted, sound = (
        mono(AudioFile(write_pcm(tmp_path / "stereo.wav", each.tobytes(), channels=2)))
        for each in pcm
    )
    assert np.abs(sound).max() > 0.05
    np.testing.assert_allclose(inverted, sound, atol=1e-4)


@pytest.mark.parametrize("right", [VOICE, 0 * VOICE, VOICE[::-1]], ids=["same", "silent", "other"])
def test_ordinary_stereo_is_averaged(right):
    channels = np.stack([VOICE, right]) + NOISE
    np.testing.assert_array_equal(mono(AudioArray(channels)), channels.mean(axis=0))
