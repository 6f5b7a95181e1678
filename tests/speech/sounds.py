"""Audio for the tests."""

import re
import wave
from functools import cache
from pathlib import Path

import av
import numpy as np

from foredraft.speech.files import AudioFile

RATE = 16_000
# Recorded speech if it is beside the checkout, and otherwise our own synthesized sentences.
_OUTSIDE = Path(__file__).parents[3] / "shared/audio"
RECORDED = any(_OUTSIDE.glob("*.wav"))
CLIPS = _OUTSIDE if RECORDED else Path(__file__).with_name("clips")
# File name: codec.
FORMATS = {
    "a.wav": "pcm_s16le",
    "a.flac": "flac",
    "a.mp3": "libmp3lame",
    "a.ogg": "vorbis",
    "a.opus": "libopus",
    "a.m4a": "aac",
}


def tone(seconds, rate=RATE, pitch=440):
    times = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * pitch * times)).astype(np.float32)


def babble(seconds, seed=0):
    """Noise that swells and fades as syllables do."""
    noise = np.random.default_rng(seed).normal(size=round(seconds * RATE))
    return (noise * (0.02 + np.abs(tone(seconds, pitch=2)) / 2)).astype(np.float32)


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def write(path, samples, rate=RATE, codec="pcm_s16le", layout="mono", picture=None, **options):
    """The same samples in every channel. `picture` is "cover" or "video"."""
    with av.open(str(path), "w", options=options) as container:
        if picture:
            video = container.add_stream("mjpeg" if picture == "cover" else "mpeg4", rate=1)
            video.width = video.height = 32
            if picture == "cover":
                video.pix_fmt, video.disposition = "yuvj420p", av.stream.Disposition.attached_pic
        stream = container.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        if picture:
            image = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            container.mux(video.encode(image) + video.encode(None))
        packed = np.repeat(samples, av.AudioLayout(layout).nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(packed, "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def write_pcm(path, data, rate=RATE, channels=1):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(data)
    return path


@cache
def clips():
    """Three sentences of speech."""
    paths = sorted(path for path in CLIPS.iterdir() if path.suffix in (".wav", ".opus"))
    return tuple(np.concatenate(list(AudioFile(path).blocks(RATE))) for path in paths)


def words(text):
    text = text.lower().replace("mr.", "mister").replace("coldhearted", "cold hearted")
    # whisper-tiny often mistranscribes the end of the third recorded clip, even far from an edge.
    return re.findall(r"[a-z]+", text.replace("able to suppose", "ill disposed"))


def spoken():
    """The words of each clip."""
    return [words(path.read_text()) for path in sorted(CLIPS.glob("*.txt"))]
