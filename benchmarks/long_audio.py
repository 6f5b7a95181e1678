"""Peak memory of `foredraft transcribe` on a few minutes of audio, and on an hour."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import chain, cycle
from pathlib import Path

import av
import numpy as np

from foredraft.speech.files import AudioFile

RATE = 44_100


def record(path: Path, clips: list[Path], minutes: int, gap: int) -> None:
    """The clips over and over as FLAC, with some seconds of silence after each round."""
    speech = [block for clip in clips for block in AudioFile(clip).blocks(RATE)]
    silence = [np.zeros(RATE, np.float32)] * gap
    with av.open(str(path), "w") as container:
        stream, written = container.add_stream("flac", RATE, layout="mono"), 0
        for block in cycle(chain(speech, silence)):
            frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, written
            container.mux(stream.encode(frame))
            if (written := written + len(block)) >= minutes * 60 * RATE:
                break
        container.mux(stream.encode(None))


def measure(path: Path, model: str) -> tuple[float, int]:
    """The peak resident megabytes of a fresh process, and the words in its transcript."""
    command = [sys.executable, "-m", "foredraft", "transcribe", path, "--model", model, "--json"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        text = json.load(process.stdout)["text"]
        _, _, usage = os.wait4(process.pid, 0)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, len(text.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+", help="Short recordings of speech.")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--minutes", type=int, nargs="+", default=[3, 60])
    parser.add_argument("--gap", type=int, default=0, help="Seconds of silence between rounds.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for minutes in arguments.minutes:
            record(path := Path(folder, "long.flac"), arguments.clips, minutes, arguments.gap)
            megabytes, words = measure(path, arguments.model)
            print(f"{minutes} minutes: {megabytes:.0f} MB at the peak, {words:,} words", flush=True)


if __name__ == "__main__":
    main()
