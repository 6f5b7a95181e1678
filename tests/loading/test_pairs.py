"""Any draft gives the target's own tokens, or says exactly why it cannot draft."""

import json
import shutil
import sys

import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from foredraft import LLM, ForedraftError
from foredraft.hub.registry import open_checkpoint
from foredraft.loading.runtimes import RuntimeOptions, Runtimes

PROMPT = "the rain in the plain stays in the plain, naïvely 雨雨雨"
METHODS = [{}, {"gamma": 3}, {"gamma": 4, "temperature": 0.7, "seed": 5}]


def assert_drafts_exactly(llm, draft, count=60, prompt=PROMPT):
    """Returns the figures of a greedy run with three guesses a step."""
    runs = [llm.generate(prompt, max_tokens=count, draft=draft, **method) for method in METHODS]
    for method, result in zip(METHODS, runs, strict=True):
        plain = llm.generate(prompt, max_tokens=count, draft="none", **method)
        assert result.token_ids == plain.token_ids
    assert runs[1].stats.drafted
    sampled = llm.generate(prompt, max_tokens=9, draft=draft, verify="rejection", **METHODS[2])
    assert sampled.stats.drafted
    return runs[1].stats


@pytest.mark.parametrize(("ours", "theirs"), [(257, 320), (320, 257)])
def test_embedding_tables_may_be_padded_differently(checkpoint, ours, theirs):
    llm = LLM(checkpoint(vocab_size=ours, eos_token_id=None), threads=1)
    assert_drafts_exactly(llm, checkpoint(vocab_size=theirs, seed=1))


def test_generation_goes_on_past_the_drafts_context(llm, checkpoint):
    stats = assert_drafts_exactly(llm, checkpoint("gpt2", n_positions=100), count=90)
    assert stats.new_tokens == 90


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_rollback_stays_correct_past_a_sliding_window(checkpoint, kind):
    llm = LLM(checkpoint(kind, eos_token_id=None), threads=1)
    stats = assert_drafts_exactly(llm, "self:int4")
    assert 0 < stats.accepted < stats.drafted


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_draft_of_another_width_runs_its_own_encoder(checkpoint, kind):
    llm = LLM(checkpoint(kind, eos_token_id=None), threads=1)
    assert_drafts_exactly(llm, checkpoint(kind, d_model=24, seed=1), count=20)


def test_a_draft_whose_encoder_is_too_short_for_the_source_is_left_out(checkpoint):
    llm = LLM(checkpoint("bart", eos_token_id=None), threads=1)
    short = checkpoint("bart", max_position_embeddings=32)
    result = llm.generate(PROMPT, max_tokens=20, draft=short, gamma=3)
    assert result.token_ids == llm.generate(PROMPT, max_tokens=20, draft="none").token_ids


@pytest.mark.parametrize(("ours", "theirs"), [("native", "torch"), ("torch", "native")])
def test_a_draft_may_run_on_another_runtime(target, ours, theirs):
    llm = LLM(target, runtime=ours, draft_runtime=theirs, threads=1)
    assert assert_drafts_exactly(llm, target, count=24).alpha > 0.8


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        ("llama", "t5", "it reads a text with an encoder"),
        ("bart", "whisper", "it transcribes audio"),
    ],
)
def test_a_draft_of_another_kind_is_refused_with_the_reason(checkpoint, ours, theirs, reason):
    with pytest.raises(ForedraftError, match=f"cannot draft for .*{reason}.*same family"):
        LLM(checkpoint(ours), draft=checkpoint(theirs), threads=1)


def renumbered(folder, destination, new_ids):
    """The same model, whose tokens go by other ids."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    old_ids = sorted(range(len(new_ids)), key=new_ids.__getitem__)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[: len(old_ids)] = table.weight.data[old_ids]
    shutil.copytree(folder, destination)
    model.save_pretrained(destination)
    tokenizer = json.loads((path := destination / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {s: new_ids[i] for s, i in tokenizer["model"]["vocab"].items()}
    path.write_text(json.dumps(tokenizer))
    return destination


def test_a_draft_that_numbers_a_few_tokens_differently_still_drafts_them(llm, target, tmp_path):
    said = list(dict.fromkeys(llm.generate(PROMPT, max_tokens=6).token_ids))
    swaps = dict(zip(said, said[1:] + said[:1], strict=True))
    draft = renumbered(target, tmp_path / "draft", [swaps.get(i, i) for i in range(256)])
    assert assert_drafts_exactly(llm, draft, count=24).alpha > 0.85


def with_words(folder, destination):
    """Its tokenizer is replaced by one that has whole words, and marks spaces as Llama's does."""
    inner = Tokenizer(models.BPE(unk_token="<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.train_from_iterator([PROMPT, tiny.__doc__], trainers.BpeTrainer(special_tokens=["<unk>"]))
    shutil.copytree(folder, destination, ignore=shutil.ignore_patterns("tokenizer*"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(destination)
    return destination


@pytest.mark.parametrize("context", [256, 24])
def test_a_draft_with_another_tokenizer_works_through_text(llm, checkpoint, tmp_path, context):
    draft = with_words(checkpoint("gpt2", n_positions=context), tmp_path / "draft")
    assert_drafts_exactly(llm, draft, count=100)


def test_an_encoder_decoder_with_another_tokenizer_says_why_not(checkpoint, tmp_path):
    with pytest.raises(ForedraftError, match="tokenizers agree on only"):
        LLM(checkpoint("t5"), draft=with_words(checkpoint("t5"), tmp_path / "draft"), threads=1)


def test_real_gpt2_drafts_for_smollm2():
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", draft="openai-community/gpt2")
    options = {"max_tokens": 40, "raw": True}
    prompt = "The days of the week are Monday, Tuesday, Wednesday,"
    result = llm.generate(prompt, gamma=3, **options)
    assert result.token_ids == llm.generate(prompt, draft="none", **options).token_ids
    assert result.stats.alpha > 0.5


def test_what_the_native_runtime_lacks_goes_to_torch_with_the_reason(checkpoint, caplog):
    folder = checkpoint(hidden_act="mish")
    result = LLM(folder, threads=1).generate([1, 2, 3], max_tokens=9)
    assert (
        "'mish', which the native runtime does not implement. It will run on torch" in caplog.text
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=9)
    assert result.token_ids == ids[0, 3:].tolist()
    with pytest.raises(ForedraftError, match=r"'mish'.*Set runtime to auto or torch"):
        LLM(folder, runtime="native")
    with pytest.raises(ForedraftError, match=r"'mish'.*Remove the weights option"):
        LLM(folder, weights="int8")


def test_a_missing_extra_is_named_with_its_install_command(checkpoint, monkeypatch):
    found = open_checkpoint(str(checkpoint(hidden_act="mish")))
    assert found.config
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ForedraftError, match=r"'mish'.*pip install 'foredraft\[torch\]'"):
        Runtimes().spec(found, RuntimeOptions())


def test_loaded_models_serve_as_target_and_draft(target, llm):
    model, draft = (transformers.AutoModelForCausalLM.from_pretrained(target) for _ in range(2))
    expected = llm.generate(PROMPT, max_tokens=20).token_ids
    result = LLM(model, draft=draft, gamma=3).generate(PROMPT, max_tokens=20)
    assert (result.token_ids, result.stats.alpha) == (expected, 1)
    assert list(json.loads(json.dumps(result.to_dict()))["stats"]["drafters"]) == [
        f"{target} (loaded)"
    ]
    model.name_or_path = ""
    with pytest.raises(ForedraftError, match="Pass it as tokenizer"):
        LLM(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    assert LLM(model, tokenizer=tokenizer).generate(PROMPT, max_tokens=20).token_ids == expected


def test_remote_code_runs_only_when_asked(target, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder, mark = shutil.copytree(target, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": code})
    )
    for options in ({"model": folder}, {"model": target, "draft": folder}):
        with pytest.raises(ForedraftError, match=r"code of its own.*trust_remote_code"):
            LLM(**options)
    assert not mark.exists()
    assert LLM(folder, trust_remote_code=True).generate("Hello", max_tokens=3).token_ids
    assert mark.exists()
