"""Opens audio containers, and tells whether they are whole, which FFmpeg only logs."""

import os
import struct
from types import SimpleNamespace
from typing import IO

import av
from av.container import InputContainer

from foredraft.core.transcription import clock

# These demuxers read only the bytes that they are given, where hls, concat and others follow the
# names in a file. With no protocol allowed, FFmpeg could not open such a name in any case.
_CONFINED = {
    "format_whitelist": "wav,aiff,flac,mp3,ogg,mov,aac,matroska",
    "protocol_whitelist": "none",
}
_SLACK_SECONDS = 0.2  # Headers count an encoder's delay and padding in different ways.
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255


def open_container(file: IO[bytes]) -> InputContainer:
    """FFmpeg is not told the file's name, so only the content decides what it is."""

    def seek(offset: int, whence: int) -> int:
        try:
            return file.seek(offset, whence)
        except (OSError, ValueError):  # A bad header points anywhere, and PyAV would print this.
            return -1

    reader = SimpleNamespace(read=file.read, seek=seek, tell=file.tell)
    return av.open(reader, "r", container_options=dict(_CONFINED), metadata_errors="replace")


def seconds_of(packet: "av.Packet[av.AudioStream]") -> float:
    return (packet.duration or 0) * float(packet.time_base or 0)


def scan_packets(
    file: IO[bytes], container: InputContainer, stream: av.AudioStream
) -> tuple[float, str | None]:
    """The seconds that the packets hold, and what is wrong with the file, if anything is."""
    kind, unit = container.format.name.split(",")[0], float(stream.time_base or 0)
    held = end = 0.0
    start, first_byte = None, 0
    for packet in container.demux(stream):
        time = (packet.pts or 0) * unit
        if start is None:
            start, first_byte = time, packet.pos or 0
        held += seconds_of(packet)
        end = max(end, held, time + seconds_of(packet))

    size, declared = os.fstat(file.fileno()).st_size, (stream.duration or 0) * unit
    if kind == "wav" and (missing := _missing_wav_bytes(file, size)):
        return held, f"truncated: its header declares {missing:,} more bytes"
    if kind == "ogg":
        if (granule := _last_ogg_granule(file, size)) is None:
            return held, "truncated: its last page is missing"
        declared = granule * unit if len(container.streams) == 1 else 0
    if kind == "matroska" and len(container.streams) == 1:
        declared = (container.duration or 0) / av.time_base
    # Where no header gives a length, FFmpeg estimates one that fits the file's size.
    estimated = kind == "mp3" and declared * (stream.bit_rate or 0) / 8 <= size - first_byte + 2048
    if kind not in ("wav", "aac") and not estimated and declared > end + _SLACK_SECONDS:
        return held, f"truncated: it ends at {clock(end)}, but should go on to {clock(declared)}"
    # Other containers may skip time on purpose.
    if kind in ("flac", "ogg") and (lost := end - max(start or 0, 0) - held) > 1 + held / 100:
        return held, f"damaged: {lost:.0f} seconds are missing from its middle"
    return held, None


def _missing_wav_bytes(file: IO[bytes], size: int) -> int:
    file.seek(0)
    form, at, long_length = file.read(4), 12, 0
    while at + 8 <= size:
        file.seek(at)
        name, length = struct.unpack(">4sI" if form == b"RIFX" else "<4sI", file.read(8))
        if name == b"ds64":  # RF64 keeps its 64-bit lengths here.
            long_length = int.from_bytes(file.read(16)[8:], "little")
        elif name == b"data":
            # A recorder that writes to a pipe cannot know the length, and puts about 2 or 4 GiB.
            unknown = min(abs(length - 2**31), abs(length - 2**32)) <= 2**16
            return max(at + 8 + (long_length if unknown else length) - size, 0)
        at += 8 + length + length % 2
    return 0


def _last_ogg_granule(file: IO[bytes], size: int) -> int | None:
    """The time on the page that ends the stream, if that page is whole (RFC 3533)."""
    file.seek(max(size - _LONGEST_OGG_PAGE, 0))
    tail = file.read()
    page = tail[max(tail.rfind(b"OggS\0"), 0) :]
    if len(page) < 27:
        return None
    ends_stream, segments = page[5] & 4, page[26]
    whole = len(page) >= 27 + segments + sum(page[27 : 27 + segments])
    return int.from_bytes(page[6:14], "little", signed=True) if ends_stream and whole else None
