"""A local audio file, decoded a block at a time."""

import logging
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import av
import numpy as np
from av.container import InputContainer

from foredraft.core.errors import InputError, shown
from foredraft.core.transcription import clock
from foredraft.speech.containers import open_container, scan_packets, seconds_of
from foredraft.speech.downmix import Downmix
from foredraft.speech.recording import RATES, Samples, resampled

_MAX_DAMAGED_SECONDS = 1.0
_REPAIR_HINT = "Copy or download it again, or convert it with ffmpeg to keep what is left."

log = logging.getLogger("foredraft")


class AudioFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Reads through the packets, so that a file cut short is refused before any work."""
        self._path = os.fspath(path)
        with self._opened() as file, open_container(file) as container:
            self.seconds, fault = scan_packets(file, container, self._stream(container))
        if fault:
            raise InputError(f"{self._path} is {fault}. {_REPAIR_HINT}")
        if not self.seconds:
            raise InputError(f"{self._path} has a header but no audio. Record or copy it again.")

    def blocks(self, rate: int) -> Iterator[Samples]:
        with self._opened() as file, open_container(file) as container:
            yield from resampled(self._decoded(container), rate)

    def _decoded(self, container: InputContainer) -> Iterator[tuple[Samples, int]]:
        stream, position, damaged = self._stream(container), 0.0, 0.0
        mixer = _Mixer()
        for packet in container.demux(stream):
            try:
                blocks = [block for frame in packet.decode() for block in mixer.mix(frame)]
            except av.FFmpegError as error:
                # Players skip a bad packet, such as the tag between two joined MP3s.
                if not damaged:
                    log.warning("%s has a damaged spot at %s.", self._path, clock(position))
                if (damaged := damaged + max(seconds_of(packet), 0.01)) > _MAX_DAMAGED_SECONDS:
                    raise InputError(
                        f"{self._path} is too damaged to go on at {clock(position)}. {_REPAIR_HINT}"
                    ) from error
                gap = np.zeros(round(seconds_of(packet) * stream.rate), np.float32)
                blocks = [(gap, stream.rate)]
            for samples, rate in blocks:
                if rate not in RATES or not np.isfinite(samples).all():
                    raise InputError(
                        f"{self._path} has an impossible rate, or samples that are not numbers, "
                        f"at {clock(position)}. Export it again."
                    )
                position += len(samples) / rate
                yield samples, rate

    def _stream(self, container: InputContainer) -> av.AudioStream:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
            raise InputError(
                f"{self._path} has no audio track that can be decoded, or is truncated. Give a "
                "whole file with sound."
            )
        return stream

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        path = self._path
        if re.match(r"[a-z][a-z0-9+.-]+://", path, re.I):
            raise InputError(f"{shown(path)} is a URL. Download it, and give the file's path.")
        if "\0" in path:
            raise InputError(f"{shown(path)} is not a path. Give the audio file's path.")
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"{path} is a folder, a pipe or a device. Give an audio file.")
            if not status.st_size:
                raise InputError(f"{path} is empty. Record or copy it again.")
            with open(path, "rb") as file:
                yield file
        except av.FFmpegError as error:
            raise InputError(
                f"{path} is not audio, or is truncated or damaged. Give a whole WAV, FLAC, MP3, "
                "OGG or M4A file; playlists are not followed."
            ) from error
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


class _Mixer:
    """Makes mono floats of frames, whose format may change where files were joined."""

    def __init__(self) -> None:
        self._form: tuple[str, str, int] | None = None
        self._to_floats = av.AudioResampler("flt")
        self._downmix = Downmix()

    def mix(self, frame: av.AudioFrame) -> Iterator[tuple[Samples, int]]:
        if (form := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._form:
            self._form, self._to_floats = form, av.AudioResampler("flt")
        for floats in self._to_floats.resample(frame):
            channels = floats.to_ndarray().reshape(floats.samples, -1)
            yield self._downmix(channels, floats.sample_rate), floats.sample_rate
