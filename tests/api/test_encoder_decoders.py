import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from foredraft import LLM, ForedraftError
from foredraft.loading.auto import candidates
from foredraft.runtimes.native.encoder import NativeEncoder

ARTICLE = (
    "The town council voted on Tuesday to close the old ferry crossing after 112 years of service. "
    "Engineers had warned that the wooden landing on the north bank could no longer carry lorries, "
    "and that repairs would cost more than four million euros. A new bridge two kilometres "
    "upstream is due to open in the spring. Until then, a bus will take pupils from the island to "
    "school by the coast road, which adds forty minutes to the journey. The last ferryman, who has "
    "worked the crossing since 1989, said that he would miss the herons more than the passengers."
)
SENTENCE = "translate English to German: The old ferry will close when the new bridge opens."


@pytest.mark.parametrize(
    ("name", "draft", "prompts"),
    [
        ("google-t5/t5-small", "auto", [SENTENCE, f"summarize: {ARTICLE}"]),
        ("google/flan-t5-small", "self:int4", [SENTENCE]),
    ],
    ids=["t5-small", "flan-t5-small"],
)
def test_real_model_gives_the_greedy_tokens_of_transformers(name, draft, prompts):
    """benchmarks/grounded.py makes the same comparison for larger models."""
    llm, tokenizer = LLM(name, draft=draft), transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=64, num_beams=1)[0].tolist()
        plain = llm.generate(prompt, max_tokens=64, beams=1, draft="none")
        guessed = llm.generate(prompt, max_tokens=64, beams=1, gamma=4)
        assert plain.token_ids == guessed.token_ids == expected[1:]
        text = tokenizer.decode(expected, True, clean_up_tokenization_spaces=False)
        assert guessed.text.strip() == text.strip()
    assert guessed.stats.tokens_per_step > 1.3
    assert guessed.stats.prompt_tokens == inputs.input_ids.shape[1]


@pytest.mark.parametrize("draft", ["none", "self:int8"])
def test_a_summarizers_generation_config_is_honoured(checkpoint, tmp_path, draft):
    folder = shutil.copytree(checkpoint("bart"), tmp_path / "model")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    source, config = torch.tensor([[5, 6, 7, 8]]), model.generation_config
    free = model.generate(source, max_length=30)[0].tolist()
    config.update(forced_bos_token_id=9, forced_eos_token_id=config.eos_token_id, max_length=30)
    config.update(min_length=20, no_repeat_ngram_size=2, suppress_tokens=free[2:3])
    config.save_pretrained(folder)
    expected = model.generate(source)[0].tolist()
    result = LLM(folder, draft=draft, gamma=3, threads=1).generate(source[0].tolist())
    assert result.token_ids == expected[1:] != free[1:]


@pytest.mark.parametrize(
    ("kind", "vocabulary", "gated", "megabytes", "expected"),
    [
        ("t5", 32128, True, 590, ["self:int4", "google/flan-t5-small"]),
        ("t5", 32128, False, 250, ["self:int4", "google-t5/t5-small"]),
        ("t5", 32128, False, 85, ["self:int4"]),
        ("bart", 50264, False, 440, []),
        ("whisper", 51865, False, 280, ["openai/whisper-tiny"]),
        ("whisper", 51866, False, 1600, ["openai/whisper-tiny", "self:int4"]),
    ],
)
def test_auto_tries_the_drafts_that_pay(kind, vocabulary, gated, megabytes, expected):
    checkpoint = SimpleNamespace(
        kind="speech" if kind == "whisper" else "text-to-text",
        config=SimpleNamespace(model_type=kind, vocab_size=vocabulary, is_gated_act=gated),
        tokenizer=SimpleNamespace(has_chat_template=False),
    )
    target = SimpleNamespace(checkpoint=checkpoint, size=megabytes * 10**6, native_loader=True)
    copy = SimpleNamespace(bytes=0.3 * target.size)
    assert list(candidates(target, lambda name: copy)) == expected


@pytest.fixture(scope="module")
def bart(checkpoint):
    return LLM(checkpoint("bart"), threads=1)


def test_a_source_longer_than_the_encoder_takes_is_refused_and_never_cut(bart):
    assert bart.generate("a" * 256, max_tokens=1).stats.prompt_tokens == 256
    for size, count in ((257, "257"), (10**7, "more than 256")):
        with pytest.raises(ForedraftError, match=f"has {count} tokens.*encoder takes 256"):
            bart.generate("a" * size)


def test_a_blank_source_is_refused(bart):
    with pytest.raises(ForedraftError, match="empty"):
        bart.generate(" \n")


def test_text_is_refused_by_a_speech_model(checkpoint):
    llm = LLM(checkpoint("whisper"), threads=1)
    for call in (llm.generate, llm.stream, lambda t: llm.chat([{"role": "user", "content": t}])):
        with pytest.raises(ForedraftError, match=r"transcribes audio.*transcribe"):
            call("Hello")


def test_sources_never_leak_into_one_another(bart):
    prompts, options = ["one", "another", "one", "a third"], {"temperature": 1, "seed": 3}
    alone = []
    for prompt in prompts:
        bart.reset()
        alone.append(bart.generate(prompt, max_tokens=20, **options).token_ids)
    assert alone[0] != alone[1]
    assert [bart.generate(p, max_tokens=20, **options).token_ids for p in prompts] == alone
    assert [r.token_ids for r in bart.generate(prompts, max_tokens=20, **options)] == alone


def test_a_source_is_encoded_once_for_the_target_its_self_draft_and_a_repeat(bart, monkeypatch):
    bart.generate("warm", draft="self:int8", max_tokens=1)
    runs, run = [], NativeEncoder.run
    monkeypatch.setattr(NativeEncoder, "run", lambda *a, **k: runs.append(1) or run(*a, **k))
    for _ in range(2):
        assert bart.generate("Hello", draft="self:int8", gamma=3, max_tokens=9).stats.accepted
    assert len(runs) == 1
