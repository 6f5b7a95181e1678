"""Whatever a generation config says, and with any drafter, the tokens are those of transformers."""

import json
import shutil

import pytest
import tiny
import torch
import transformers

from foredraft import LLM, ForedraftError

PROMPT = "the cat sat on the mat, and the cat sat on the hat"


def theirs(folder, kind, prompt, **options):
    model = tiny.HEADS.get(kind, transformers.AutoModelForCausalLM).from_pretrained(folder)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(prompt)])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
    return output[1:] if kind in tiny.HEADS else output[ids.shape[1] :]


def rules_against(said):
    """Each bites on a model that would otherwise say this."""
    return {
        "forced": {"forced_bos_token_id": 7, "forced_eos_token_id": tiny.END},
        "suppressed": {"suppress_tokens": said[:3]},
        "suppressed at first": {"begin_suppress_tokens": said[:1]},
        "suppressed after a forced start": {
            "forced_bos_token_id": said[0],
            "begin_suppress_tokens": said[:2],
        },
        "min_length": {"eos_token_id": said[1], "min_length": len(PROMPT) + 9},
        "min_new_tokens": {"eos_token_id": said[1], "min_new_tokens": 9},
        "no repeats": {"no_repeat_ngram_size": 1},
        "no repeated pairs": {"no_repeat_ngram_size": 2, "sequence_bias": [[[65], 50.0]]},
        "no quotes": {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[83], 500.0]]},
        "bad words": {"bad_words_ids": [said[1:3], [said[3]], [tiny.END]]},
        "penalty": {"repetition_penalty": 50.0},
    }


@pytest.mark.parametrize("kind", ["bart", "llama"])
@pytest.mark.parametrize("rule", rules_against([0] * 4))
def test_a_rule_of_the_generation_config_holds_on_every_token(checkpoint, tmp_path, kind, rule):
    folder = shutil.copytree(checkpoint(kind), tmp_path / "model")
    free = theirs(folder, kind, PROMPT, max_new_tokens=30)
    written = json.loads((path := folder / "generation_config.json").read_text())
    written.pop("_from_model_config", None)
    path.write_text(json.dumps(written | rules_against(free)[rule]))
    expected = theirs(folder, kind, PROMPT, max_new_tokens=30)

    llm = LLM(folder, threads=1)
    for method in ({"draft": "none"}, {}, {"draft": "self:int8", "gamma": 5}):
        assert llm.generate(PROMPT, max_tokens=30, **method).token_ids == expected
    assert expected != free or (kind, rule) == ("llama", "penalty")


def test_an_encoder_decoder_stops_at_its_written_length_unless_told(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("bart"), tmp_path / "model")
    written = {"max_length": 9, "min_length": 99, "forced_eos_token_id": tiny.END}
    (folder / "generation_config.json").write_text(json.dumps(written))
    llm = LLM(folder, threads=1)
    result = llm.generate(PROMPT)
    assert (len(result.token_ids), result.token_ids[-1]) == (8, tiny.END)
    assert result.finish_reason == "length"
    assert len(llm.generate(PROMPT, max_tokens=20).token_ids) == 20


def test_options_override_the_written_rules(checkpoint):
    folder, options = checkpoint("t5"), {"no_repeat_ngram_size": 2}
    expected = theirs(folder, "t5", PROMPT, max_new_tokens=20, min_new_tokens=20, **options)
    llm = LLM(folder, threads=1)
    assert llm.generate(PROMPT, max_tokens=20, min_tokens=20, **options).token_ids == expected
    assert llm.generate(PROMPT, max_tokens=20).token_ids != expected


def test_a_config_that_forbids_every_token_is_named(configured):
    with pytest.raises(ForedraftError, match="forbids every token"):
        configured(suppress_tokens=list(range(tiny.VOCABULARY))).generate("Hello")
