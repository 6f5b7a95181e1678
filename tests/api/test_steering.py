"""Penalties, biases, schemas, predictions and log-probabilities, under speculation."""

import json
from collections import Counter

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft import LLM, ForedraftError
from foredraft.drafters.lookup import foreseen

GUESSING = {"draft": ["self:int8", "lookup"], "gamma": 4}
SCHEMA = {
    "type": "object",
    "properties": {
        "temperament": {"enum": ["calm and collected", "wild"]},
        "legs": {"type": "integer", "minimum": 0, "maximum": 99},
        "nickname": {"type": "string", "maxLength": 5},
    },
    "required": ["temperament", "legs", "nickname"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def oracle(target):
    model = transformers.AutoModelForCausalLM.from_pretrained(target)
    return lambda text: model(torch.tensor([text])).logits[0, -1].detach()


def test_penalties_and_biases_hold_on_every_accepted_token(llm, oracle):
    text, amounts = [1, 2, 1], {5: 6.0, 9: 5.5, 1: 4.0}
    for _ in range(30):
        scores = oracle(text)
        for token, amount in amounts.items():
            scores[token] += amount
        for token, count in Counter(text[3:]).items():
            scores[token] -= 0.5 + 0.3 * count
        text.append(int(scores.argmax()))
    options = {"logit_bias": amounts, "presence_penalty": 0.5, "frequency_penalty": 0.3}
    result = llm.generate(text[:3], max_tokens=30, **options, **GUESSING)
    assert result.token_ids == text[3:]
    assert result.stats.accepted > 10


def test_log_probabilities_are_the_targets_one_for_each_token(llm, oracle):
    result = llm.generate([1, 2], max_tokens=12, temperature=1.5, seed=0, logprobs=3, **GUESSING)
    assert result.stats.accepted
    for at, (token, found) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
        expected = oracle([1, 2, *result.token_ids[:at]]).log_softmax(0)
        values, tokens = expected.topk(3)
        assert found.logprob == pytest.approx(float(expected[token]), abs=1e-3)
        assert dict(found.alternatives) == pytest.approx(
            dict(zip(tokens.tolist(), values.tolist(), strict=True)), abs=1e-3
        )


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([{}, GUESSING, {"draft": "lookup", "gamma": 9}]))
def test_a_schema_gives_compact_json_with_any_drafter(llm, seed, method):
    options = {"response_format": SCHEMA, "temperature": 1, "seed": seed}
    plain, result = (
        llm.generate([1], draft="none", **options),
        llm.generate([1], **method, **options),
    )
    assert (result.token_ids, result.finish_reason) == (plain.token_ids, "stop")
    record = json.loads(result.text)
    assert list(record) == SCHEMA["required"]
    assert result.text.startswith(
        f'{{"temperament":"{record["temperament"]}","legs":{record["legs"]},'
    )


@pytest.mark.parametrize(
    "method", [{"beams": 3}, {"verify": "block", "temperature": 1, **GUESSING}, {"verify": "bild"}]
)
def test_a_schema_holds_under_every_method(llm, method):
    text = llm.generate([1], response_format=SCHEMA, seed=0, **method).text
    assert list(json.loads(text)) == SCHEMA["required"]


def test_a_schema_starts_after_a_forced_first_token(checkpoint):
    llm = LLM(checkpoint("bart", forced_bos_token_id=tiny.END, eos_token_id=255), threads=1)
    yes = {"response_format": {"enum": [1, 2]}, "max_tokens": 2}
    texts = [llm.generate([5], logit_bias={token: 50}, **yes).text for token in (16, 17)]
    assert texts == ["1", "2"]


def test_forced_tokens_are_drafted_without_a_model(llm):
    stats = llm.generate([1], response_format=SCHEMA, draft="lookup", gamma=16).stats
    forced = stats.drafters["grammar"]
    assert forced.accepted > 25
    assert stats.steps < stats.new_tokens / 2


def test_a_real_model_writes_the_schemas_json_as_it_would_plainly():
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
    wrapped = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}
    plain = llm.generate("Describe a cat.", response_format=wrapped, draft="none")
    result = llm.generate("Describe a cat.", response_format=SCHEMA, gamma=6)
    assert result.token_ids == plain.token_ids
    assert list(json.loads(result.text)) == SCHEMA["required"]
    assert result.stats.drafters["grammar"].accepted > 4


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": "json"}, "must be a JSON schema"),
        ({"response_format": {"type": "json_schema"}}, "must be a JSON schema"),
        ({"response_format": {"type": "animal"}}, "cannot be followed"),
        ({"response_format": {"$ref": "#/nowhere"}}, "cannot be followed"),
        ({"response_format": {"const": float("nan")}}, "is not JSON"),
        ({"response_format": nested(100_000)}, "deeper than 64"),
        ({"logit_bias": {257: 1}}, "from 0 to 256"),
        ({"logit_bias": {"5": 1}}, "must map token ids"),
        ({"logit_bias": {5: 101}}, "from -100 to 100"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"presence_penalty": 3}, "from -2 to 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_named(llm, options, message):
    with pytest.raises(ForedraftError, match=message) as caught:
        llm.stream([1], **options)
    assert [caught.value.option] == list(options)


@pytest.mark.parametrize("draft", ["none", "auto", "self:int8"])
def test_a_prediction_is_always_tried_and_counted_beside_any_drafter(llm, draft):
    options = {"max_tokens": 40, "logit_bias": dict.fromkeys(range(64, 90), 30)}
    text = llm.generate([1], **options).text
    stats = llm.generate([1], prediction=text + "?!", draft=draft, **options).stats
    assert (stats.accepted_prediction_tokens, stats.rejected_prediction_tokens) == (40, 2)
    assert stats.steps <= 8


@pytest.mark.parametrize(
    ("answer", "count"),
    [("abcdefgh", 8), ("abcXefgh", 7), ("Xbcdefgh", 7), ("hgfedcba", 0), ("a", 1), ("abcd" * 9, 4)],
)
def test_only_runs_of_a_prediction_count_as_accepted(answer, count):
    assert foreseen(list(b"abcdefgh"), list(answer.encode())) == count
