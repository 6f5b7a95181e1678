import os
import socket

import numpy as np
import pytest
from speech.sounds import FORMATS, RATE, babble, tone, write, write_pcm

from foredraft.core.errors import InputError
from foredraft.speech.files import AudioFile


def decoded(path):
    return np.concatenate(list(AudioFile(path).blocks(RATE)))


def assert_is_the_tone(samples, seconds):
    assert samples.dtype == np.float32
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.15)
    second = samples[RATE // 2 :][:RATE]
    assert np.abs(np.fft.rfft(second)).argmax() == 440
    assert second.std() == pytest.approx(0.3 / 2**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        *((name, codec, 48_000, "stereo") for name, codec in FORMATS.items()),
        ("a.wav", "pcm_u8", 8_000, "mono"),
        ("a.wav", "pcm_mulaw", 8_000, "mono"),
        ("a.wav", "adpcm_ima_wav", 22_050, "mono"),
        ("a.wav", "pcm_s24le", 192_000, "5.1"),
        ("a.wav", "pcm_f64le", 11_025, "stereo"),
        ("a.flac", "flac", 96_000, "7.1"),
        ("a.mp3", "libmp3lame", 8_000, "mono"),
        ("a.m4a", "aac", 8_000, "mono"),
        ("a.m4a", "alac", 44_100, "stereo"),
        ("a.aac", "aac", 44_100, "stereo"),
        ("a.aiff", "pcm_s16be", 44_100, "stereo"),
        ("a.webm", "libopus", 48_000, "mono"),
    ],
)
def test_every_format_gives_the_same_mono_sound(tmp_path, name, codec, rate, layout):
    path = write(tmp_path / name, tone(2, rate), rate, codec, layout)
    assert_is_the_tone(decoded(path), 2)
    assert AudioFile(path).seconds == pytest.approx(2, abs=0.25)


@pytest.mark.parametrize("channels", [1, 2, 3, 11, 32])
def test_channels_are_averaged_and_the_models_rate_is_left_alone(tmp_path, channels):
    pcm = np.random.default_rng(0).integers(-9999, 9999, (5000, channels), dtype="<i2")
    path = write_pcm(tmp_path / "a.wav", pcm.tobytes(), channels=channels)
    np.testing.assert_allclose(decoded(path), pcm.mean(axis=1) / 2**15, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "codec", "picture"),
    [
        ("a.mp3", "libmp3lame", "cover"),
        ("a.flac", "flac", "cover"),
        ("a.mp4", "aac", "cover"),
        ("a.mp4", "aac", "video"),
        ("a.mkv", "flac", "video"),
    ],
)
def test_pictures_are_ignored(tmp_path, name, codec, picture):
    assert_is_the_tone(decoded(write(tmp_path / name, tone(2), RATE, codec, picture=picture)), 2)


def test_the_content_decides_and_not_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.flac", tone(2), codec="flac").rename("concat:grüße %d.m3u8")
    assert_is_the_tone(decoded("concat:grüße %d.m3u8"), 2)


def test_joined_mp3s_are_read_to_the_end_though_the_rate_changes(tmp_path):
    parts = [
        write(tmp_path / "a.mp3", tone(2, rate), rate, "libmp3lame", layout).read_bytes()
        for rate, layout in ((44_100, "stereo"), (22_050, "mono"))
    ]
    (path := tmp_path / "joined.mp3").write_bytes(b"".join(parts))
    assert_is_the_tone(decoded(path)[2 * RATE :], 2.1)


def test_an_mp3_without_a_length_is_not_taken_for_truncated(tmp_path):
    path = write(tmp_path / "a.mp3", tone(2), codec="libmp3lame", write_xing="0")
    path.write_bytes(path.read_bytes() + b"TAG" + bytes(20_000))
    assert len(decoded(path)) >= 2 * RATE


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_recorded_through_a_pipe_is_not_taken_for_truncated(tmp_path, size):
    path = write_pcm(tmp_path / "a.wav", (tone(2) * 2**15).astype("<i2").tobytes())
    data = path.read_bytes()
    path.write_bytes(data[:40] + size.to_bytes(4, "little") + data[44:])
    assert_is_the_tone(decoded(path), 2)


@pytest.mark.parametrize("share", [0.001, 0.5, 0.9])
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        *((name, codec, {}) for name, codec in FORMATS.items()),
        ("a.m4a", "aac", {"movflags": "faststart"}),
        ("a.webm", "libopus", {}),
        ("a.wav", "pcm_s24le", {"rf64": "always"}),
    ],
)
def test_a_truncated_file_is_refused_before_decoding(tmp_path, name, codec, options, share):
    path = write(tmp_path / name, babble(6), RATE, codec, "stereo", **options)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(InputError, match=r" is truncated"):
        AudioFile(path)


def spoil(path, start, end):
    data = bytearray(path.read_bytes())
    first, last = int(len(data) * start), int(len(data) * end)
    data[first:last] = np.random.default_rng(0).bytes(last - first)
    path.write_bytes(data)
    return path


def test_a_damaged_spot_is_named_and_keeps_the_time(tmp_path, caplog):
    path = spoil(write(tmp_path / "a.m4a", babble(10), codec="aac"), 0.5, 0.52)
    assert len(decoded(path)) / RATE == pytest.approx(10, abs=0.1)
    assert "damaged spot at 00:00:0" in caplog.text


@pytest.mark.parametrize("name", ["a.m4a", "a.flac", "a.ogg"])
def test_a_damaged_stretch_is_an_error(tmp_path, name):
    path = write(tmp_path / name, babble(10), RATE, FORMATS[name], "stereo")
    with pytest.raises(InputError, match=r" is (too )?damaged"):
        decoded(spoil(path, 0.3, 0.7))


@pytest.mark.parametrize("name", ["a.ogg", "a.opus"])
def test_a_spoilt_last_ogg_page_is_missed(tmp_path, name):
    path = write(tmp_path / name, babble(2.7), RATE, FORMATS[name], "stereo")
    with pytest.raises(InputError, match=r"should go on to 00:00:02\.7"):
        AudioFile(spoil(path, 0.99, 1))


def test_samples_that_are_not_numbers_are_refused(tmp_path):
    path = write(tmp_path / "a.wav", np.append(tone(1), np.float32("nan")), codec="pcm_f32le")
    with pytest.raises(InputError, match="not numbers"):
        decoded(path)


def test_what_is_not_audio_is_told_apart(tmp_path, capfd):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "notes.mp3").write_text("Minutes of the meeting.\n" * 500)
    (tmp_path / "random.ogg").write_bytes(np.random.default_rng(0).bytes(50_000))
    os.mkfifo(tmp_path / "pipe")
    write_pcm(tmp_path / "header.wav", b"")
    write_pcm(tmp_path / "slow.wav", bytes(1000), rate=1)
    for name, message in {
        "missing.wav": "cannot be read: No such file",
        "empty.wav": "is empty",
        "notes.mp3": "is not audio",
        "random.ogg": "is not audio",
        "pipe": "a pipe",
        ".": "a folder",
        "header.wav": "no audio",
        "slow.wav": "impossible rate",
        "a\0.wav": "not a path",
    }.items():
        with pytest.raises(InputError, match=message):
            decoded(tmp_path / name)
    assert capfd.readouterr() == ("", "")


def test_neither_urls_nor_playlists_are_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "real.mp3", tone(2), codec="libmp3lame")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/real.mp3"
        with pytest.raises(InputError, match="is a URL"):
            AudioFile(url)
        for name in ("concat:real.mp3|real.mp3", "file:real.mp3"):
            with pytest.raises(InputError, match="No such file"):
                AudioFile(name)
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            hls.format(url),
            hls.format("real.mp3"),
            "ffconcat version 1.0\nfile real.mp3",
        ):
            for name in ("list.m3u8", "list.mp3"):
                (tmp_path / name).write_text(text)
                with pytest.raises(InputError, match="playlists are not followed"):
                    AudioFile(name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
