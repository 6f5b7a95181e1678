import av
import pytest

from foredraft.core.transcription import TimedText, Transcription, clock

AWKWARD = "a --> b\n\n2\n00:00:09,000 --> 00:00:10,000\n<i>R&D &amp; {\\an8}\x1b[31m 3 < 4 ü"


def transcription(*segments):
    return Transcription("", "en", list(segments), [], "stop", None)


def test_both_formats_are_laid_out_as_players_expect():
    result = transcription(TimedText(0, 1.5, "Tom & Jo"), TimedText(3599.9996, 3661.02, "Bye."))
    assert result.to_srt() == (
        "1\n00:00:00,000 --> 00:00:01,500\nTom & Jo\n\n2\n01:00:00,000 --> 01:01:01,020\nBye.\n\n"
    )
    assert result.to_vtt() == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nTom &amp; Jo\n\n"
        "01:00:00.000 --> 01:01:01.020\nBye.\n\n"
    )
    assert clock(100 * 3600) == "100:00:00.000"


@pytest.mark.parametrize("form", ["srt", "vtt"])
def test_a_player_reads_markup_in_the_speech_as_text(tmp_path, form):
    result = transcription(TimedText(1, 2, AWKWARD), TimedText(3, 4, "Next."))
    (path := tmp_path / f"a.{form}").write_text(text := getattr(result, f"to_{form}")(), "utf-8")
    assert text.count("-->") == 2
    with av.open(str(path)) as container:
        cues = [(p.pts, cue.ass.decode()) for p in container.demux() for cue in p.decode()]
    assert [start for start, _ in cues] == [1000, 3000]
    shown = cues[0][1].replace("\u2060", "")
    assert "a --> b 2 00:00:09,000 --> 00:00:10,000 <i>R&D &amp; " in shown
    assert shown.endswith(" [31m 3 < 4 ü")
    assert "{\\an8}" not in cues[0][1]
