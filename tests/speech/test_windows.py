"""Long audio, with a scripted Whisper whose faults can be chosen. A word is a burst whose height
is its token, so a word that is lost, doubled or cut shows in the transcript."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from foredraft.core.results import Piece, Result
from foredraft.speech.transcriber import Transcriber, speech_request
from foredraft.speech.window_stats import WindowStats

RATE, END, START, OFF, ZERO, CONTEXT = 2_000, 900, 901, 902, 903, 200
WORD, GAP = 600, 200  # Samples.


def speech(words):
    wave = np.append(np.resize([1.0, -1.0], WORD), np.zeros(GAP))
    return np.concatenate([wave * (1000 + word) / 2000 for word in words])


class Scripted:
    """Writes phrases of eight words. `fault` may alter the tokens, given the window's words."""

    def __init__(self, drift=0.0, fault=lambda tokens, words: tokens):
        self.drift, self.fault, self.windows = drift, fault, []
        tokenizer = SimpleNamespace(
            vocabulary={"<|endoftext|>": END, "<|notimestamps|>": OFF}, decode=self.decode
        )
        self.checkpoint = SimpleNamespace(
            name="scripted",
            generation_config={},
            tokenizer=tokenizer,
            start_tokens=[START],
            extractor=SimpleNamespace(sampling_rate=RATE, n_samples=30 * RATE),
        )

    def decode(self, tokens):
        return "".join(f" {token}" for token in tokens if token < END)

    def logits_after(self, prompt):
        return np.zeros(ZERO)

    def request(self, prompt, options):
        return prompt, options

    def stream(self, request):
        prompt, options = request
        samples = prompt.source.samples
        self.windows.append(len(samples) / RATE)
        bursts = np.flatnonzero(np.diff(samples != 0, prepend=False, append=False)).reshape(-1, 2)
        found = [(round(abs(samples[a]) * 2000) - 1000, a, b) for a, b in bursts]
        tokens = []
        if overlap := prompt.tokens[2:]:
            after = [word for word, _, _ in found].index(overlap[-1]) + 1
            tokens, found = [self.time(found[after - 1][2])], found[after:]
        for at in range(0, len(found), 8):
            phrase = found[at : at + 8]
            words = [word for word, _, _ in phrase]
            tokens += [self.time(phrase[0][1]), *words, self.time(phrase[-1][2])]
        tokens = self.fault([*tokens, END], [word for word, _, _ in found])
        tokens = tokens[: min(options.get("max_tokens", CONTEXT), CONTEXT)]
        reason = "stop" if tokens[-1] == END else "length"
        result = Result(self.decode(tokens), tokens, reason, WindowStats().total())
        return [Piece("", tokens[-1], "plain", result)]

    def time(self, sample):
        return ZERO + max(round((sample / RATE + self.drift) / 0.02), 0)


def transcribe(model, audio, **options):
    transcriber = Transcriber(model, speech_request(audio, None, False, True, RATE), options)
    streamed = "".join(transcriber.windows())
    result = transcriber.result()
    assert streamed == result.text == " ".join(segment.text for segment in result.segments)
    times = [time for segment in result.segments for time in (segment.start, segment.end)]
    assert all(a <= b for a, b in pairwise([0, *times, len(audio) / RATE + 0.02]))
    return result


def words_of(result):
    return [int(word) for word in result.text.split()]


def leaves_the_last_phrase_open(tokens, words):
    return [*tokens[:51], END] if len(tokens) > 52 else tokens


def stops_early(tokens, words):
    closings = [i for i in range(1, len(tokens)) if tokens[i] >= ZERO and tokens[i - 1] < END]
    return [*tokens[: closings[3] + 1], END] if len(closings) > 4 else tokens


def loops_midway(tokens, words):
    return tokens[:35] + [7, 8, 9] * CONTEXT if len(words) > 40 else tokens


def loops_at_once_unless_short(tokens, words):
    return tokens[:3] + [7] * CONTEXT if len(words) > 25 else tokens


@pytest.mark.parametrize("drift", [0, -0.3, 0.3])
@pytest.mark.parametrize(
    "fault", [lambda tokens, words: tokens, leaves_the_last_phrase_open, stops_early, loops_midway]
)
def test_no_word_is_lost_or_doubled(fault, drift):
    for count in range(200, 216, 3):
        result = transcribe(Scripted(drift, fault), speech(range(count)))
        assert words_of(result) == list(range(count))
        assert result.finish_reason == "stop"


def test_a_window_that_only_loops_is_tried_again_shorter():
    result = transcribe(Scripted(fault=loops_at_once_unless_short), speech(range(120)))
    assert (words_of(result), result.finish_reason) == (list(range(120)), "stop")


def test_a_model_that_always_loops_still_reaches_the_end_and_says_so(caplog):
    model = Scripted(fault=lambda tokens, words: tokens[:2] + [7] * CONTEXT)
    result = transcribe(model, speech(range(100)))
    assert result.finish_reason == "length"
    assert result.segments[-1].end == 40
    assert (7, 7) not in pairwise(words_of(result))
    assert "Decoding failed at 00:00:00.000" in caplog.text


def test_silence_costs_no_pass_and_keeps_the_clock():
    model, silence = Scripted(), np.zeros(200 * RATE)
    audio = np.concatenate([silence, speech(range(8)), silence, speech(range(8, 16)), silence])
    segments = transcribe(model, audio).segments
    assert len(model.windows) == 2
    assert [time for s in segments for time in (s.start, s.end)] == pytest.approx(
        [200, 203.1, 403.2, 406.3], abs=0.03
    )


def test_words_hallucinated_over_silence_are_dropped():
    model = Scripted(fault=lambda tokens, words: [*tokens[:-1], ZERO + 900, 7, ZERO + 1000, END])
    audio = np.concatenate([speech(range(5)), np.zeros(60 * RATE)])
    assert words_of(transcribe(model, audio)) == list(range(5))


@pytest.mark.parametrize("limit", [1, 50, 93, 94, 95, 96, 97, 150])
def test_max_tokens_counts_over_all_windows(limit):
    result = transcribe(Scripted(), speech(range(200)), max_tokens=limit)
    assert (len(result.token_ids), result.finish_reason) == (limit, "length")
    assert words_of(result) == list(range(len(words_of(result))))
