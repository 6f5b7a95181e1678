import copy

import numpy as np
import pytest
import torch
from speech.sounds import RATE, RECORDED, babble, clips, silence, spoken, tone, words, write
from speech.whisper import TINY, load
from transformers import AutoFeatureExtractor, WhisperForConditionalGeneration

from foredraft import LLM, ForedraftError
from foredraft.speech import transcriber as transcription
from foredraft.speech.window_stats import WindowStats

END = 50_257
# Of the clips, such that the first 30 seconds end in the middle of a sentence.
ORDERS = ["1202100", "20110202"] if RECORDED else ["120200", "0011021"]


@pytest.fixture(scope="module")
def llm():
    return load()


@pytest.fixture(scope="module")
def oracle():
    torch.set_num_threads(1)  # Its threads spin, and crawl when another test takes a core.
    model = WhisperForConditionalGeneration.from_pretrained(TINY, dtype=torch.float32)
    extractor = AutoFeatureExtractor.from_pretrained(TINY)

    encoder, encoded = model.get_encoder().forward, {}

    @torch.no_grad()
    def encode(input_features, **options):
        """Once for each clip: detecting the language would run it a second time."""
        if (key := input_features.numpy().tobytes()) not in encoded:
            encoded[key] = encoder(input_features, **options)
        return copy.copy(encoded[key])  # Beam search expands it in place.

    model.get_encoder().forward = encode

    def tokens(samples, **options):
        features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        return [*model.generate(features, **options)[0].tolist(), END]

    return tokens


def test_short_audio_gives_the_tokens_of_transformers(llm, oracle):
    for clip in clips():
        result = llm.transcribe(clip)
        assert (result.token_ids, result.language) == (oracle(clip), "en")
        assert [(s.start, s.text) for s in result.segments] == [(0, result.text)]
    assert "rather selfish" in result.text


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"timestamps": True}, {"return_timestamps": True}),
        ({"language": "German", "translate": True}, {"language": "de", "task": "translate"}),
    ],
)
def test_timestamps_and_translation_give_the_tokens_of_transformers(llm, oracle, ours, theirs):
    audio = np.concatenate(clips())
    assert llm.transcribe(audio, **ours).token_ids == oracle(audio, **theirs)


def test_a_smaller_whisper_drafts_without_changing_a_token():
    base, audio = load("openai/whisper-base", draft=TINY), np.concatenate(clips())
    drafted = base.transcribe(audio, timestamps=True, gamma=4)
    assert drafted.token_ids == base.transcribe(audio, timestamps=True, draft="none").token_ids
    assert drafted.stats.drafters[TINY].accepted > len(drafted.token_ids) / 2


def test_a_transcript_says_whether_a_lossy_rule_changed_it(llm):
    assert llm.transcribe(clips()[1], draft="self:int8").exact
    assert not llm.transcribe(clips()[1], draft="self:int8", verify="bild").exact


def test_beams_give_the_tokens_of_transformers(llm, oracle):
    audio = clips()[2]
    assert llm.transcribe(audio, beams=3).token_ids == oracle(audio, num_beams=3)


@pytest.mark.parametrize("pauses", [True, False], ids=["cut at pauses", "cut inside words"])
@pytest.mark.parametrize("order", ORDERS)
def test_long_speech_has_every_word_once(llm, monkeypatch, order, pauses):
    if not pauses:
        monkeypatch.setattr(transcription, "_PAUSE_SHARE", 0)
    sentences, texts = clips(), spoken()
    result = llm.transcribe(np.concatenate([sentences[int(i)] for i in order]))
    assert words(result.text) == [word for i in order for word in texts[int(i)]]
    assert result.stats.accepted > 0


def test_a_compressed_stereo_file_reads_as_the_samples_do(llm, tmp_path):
    path = write(tmp_path / "a.m4a", np.repeat(clips()[1], 3), 48_000, "aac", "stereo")
    assert words(llm.transcribe(path).text) == spoken()[1]


@pytest.mark.parametrize(
    "audio",
    [
        silence(0.001),
        silence(95) + 0.01,
        np.random.default_rng(0).normal(size=8 * RATE) / 100,
        tone(5),
        babble(10),
    ],
    ids=["an instant", "long", "hiss", "a tone", "gusts"],
)
def test_without_speech_there_is_no_text(llm, audio):
    result = llm.transcribe(audio)
    assert (result.text, result.language, result.finish_reason) == ("", None, "stop")
    assert result.segments == result.token_ids == []


def test_a_long_hiss_between_sentences_adds_nothing(llm):
    first, _, last = clips()
    hiss = np.random.default_rng(0).normal(size=70 * RATE) / 2000
    result = llm.transcribe(np.concatenate([first, hiss, last]))
    assert words(result.text) == spoken()[0] + spoken()[2]
    assert result.segments[-1].start == pytest.approx(len(first) / RATE + 70, abs=1)


def test_speech_under_a_loud_hum_is_not_taken_for_noise(llm):
    clip = clips()[2]
    assert "selfish" in llm.transcribe(clip / 4 + tone(len(clip) / RATE, pitch=50)).text


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_stop_string_ends_the_whole_transcript(llm, repeats):
    result = llm.transcribe(np.concatenate(clips() * repeats), stop="young")
    assert words(result.text) == spoken()[0] + spoken()[1][:-2]
    assert result.finish_reason == "stop"


def test_stats_add_up_over_requests(checkpoint):
    text, total = LLM(checkpoint(eos_token_id=None), gamma=3), WindowStats()
    pieces = list(text.stream("ab ab ab ab", max_tokens=60))
    once = pieces[-1].result.stats
    for _ in range(2):
        total.add(once, pieces)
    twice = total.total()
    assert 0 < once.alpha < 1
    assert (twice.new_tokens, twice.accepted) == (120, 2 * once.accepted)
    assert twice.drafters["lookup"].drafted == 2 * once.drafters["lookup"].drafted
    for name in ("alpha", "acceptance_by_depth", "acceptance_rate", "tokens_per_second"):
        assert getattr(twice, name) == pytest.approx(getattr(once, name))


def test_a_text_model_refuses_audio(checkpoint):
    with pytest.raises(ForedraftError, match="reads text, not audio"):
        LLM(checkpoint()).transcribe(tone(1))


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        ("a.wav", {"sampling_rate": RATE}, "is for arrays"),
        ("a.wav", {"translate": "de"}, "True or False"),
        (silence(1), {"language": "yue"}, "does not support Cantonese"),
        (silence(1), {"logprobs": 2}, "not for a transcript"),
        (silence(1), {"max_tokens": 0}, "max_tokens must be"),
    ],
)
def test_a_bad_option_is_refused(llm, audio, options, message):
    with pytest.raises(ForedraftError, match=message):
        llm.transcribe(audio, **options)
