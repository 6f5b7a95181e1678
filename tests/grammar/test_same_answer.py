"""Under a grammar, too, speculation gives what plain decoding gives."""

import json
from itertools import cycle

import pytest
from grammar.hostile import HOSTNAME
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft import ForedraftError
from foredraft.api.llm import runner_of
from foredraft.core.pausing import NotReadyError
from foredraft.grammar import constraints
from foredraft.grammar.channel import Channel
from foredraft.grammar.compiler import WorkerLimits
from foredraft.grammar.constraints import Grammar
from foredraft.grammar.schemas import compact_json
from foredraft.options.checks import checked
from foredraft.requests.prompts import TokenizedPrompt

METHODS = [{}, {"draft": "self:int8", "gamma": 8}, {"draft": ["lookup", "recycle"], "gamma": 16}]
LETTERS = dict.fromkeys(range(64, 90), 20)


def outcome(llm, **options):
    tokens = []
    try:
        tokens.extend(piece.token_id for piece in llm.stream([1], **options))
    except ForedraftError as error:
        return tokens, str(error)
    return tokens, None


@pytest.mark.parametrize(("length", "fails"), [(100, False), (200, True)])
def test_draft_tokens_never_use_up_the_targets_matcher(llm, length, fails):
    options = {"response_format": HOSTNAME, "max_tokens": length, "logit_bias": LETTERS}
    plain = tokens, error = outcome(llm, draft="none", **options)
    assert (len(tokens) >= 100, error is not None) == (True, fails)
    for method in METHODS[1:2] if fails else METHODS:
        assert outcome(llm, **method, **options) == plain


def test_one_answer_never_uses_up_anothers_matcher(llm):
    """A request's answers share a worker, whose lexer stays broken after its first error."""
    options = {"response_format": HOSTNAME, "logit_bias": LETTERS, "draft": "none"}
    runner, grammar = runner_of(llm), Grammar(compact_json(HOSTNAME))
    long, short = (
        runner.stream(
            runner.request(
                TokenizedPrompt([1]), checked({**options, "max_tokens": length}), grammar=grammar
            )
        )
        for length in (200, 20)
    )
    with pytest.raises(ForedraftError, match="too many expressions"):
        list(long)
    assert [piece.token_id for piece in short] == outcome(llm, max_tokens=20, **options)[0]


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_rule_that_looks_past_a_rejection_answers_too(llm, rule):
    options = {"response_format": HOSTNAME, "max_tokens": 100, "logit_bias": LETTERS}
    drafting = {"draft": "self:int4", "gamma": 12, "verify": rule}
    assert outcome(llm, **drafting, **options) == outcome(llm, draft="none", **options)


def test_the_answer_needs_no_matcher_for_drafts(llm, monkeypatch):
    options = {"response_format": {"type": "string", "pattern": "^([a-z]{1,40} ?){1,60}$"}}
    options |= {"max_tokens": 60, "logit_bias": LETTERS}
    plain = outcome(llm, draft="none", **options)
    monkeypatch.setattr(constraints, "DRAFTING", WorkerLimits(1e-6, 0))
    assert outcome(llm, draft="self:int8", gamma=4, **options) == plain


@settings(max_examples=12)
@given(
    st.lists(st.booleans(), min_size=1, max_size=9),
    st.sampled_from(["match", "rejection", "block", "lenient", "threshold", "beams"]),
)
def test_having_to_wait_for_a_mask_changes_no_token(llm, delays, rule):
    options = {"response_format": {"type": "string", "minLength": 30}, "max_tokens": 20}
    options |= {"beams": 3} if rule == "beams" else {"verify": rule, "temperature": 1}
    options |= {"draft": "self:int4", "gamma": 4, "seed": len(delays)}
    expected, mask = llm.generate([1], **options), constraints.TargetConstraint._mask
    late, asked = cycle(delays), set()

    def delayed(self, tokens):
        if tuple(tokens) not in asked and not asked.add(tuple(tokens)) and next(late):
            raise NotReadyError
        return mask(self, tokens)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constraints.TargetConstraint, "_mask", delayed)
        result = llm.generate([1], **options)
    assert result.token_ids == expected.token_ids
    assert result.stats.steps == expected.stats.steps


def test_beams_are_not_crowded_out_by_tokens_that_the_grammar_forbids(llm):
    """After "b" only token 0 is allowed, which is "!". It leads nowhere good."""
    long = "b!the quick brown fox jumps over the lazy dog"
    options = {"response_format": {"enum": [long, "ac"]}, "beams": 2, "length_penalty": 0}
    assert json.loads(llm.generate([1], logit_bias={0: 20}, **options).text) == "ac"


def test_beams_that_parted_long_ago_need_one_mask_each_a_step(llm, monkeypatch):
    texts = [f"{first} is the start of a long sentence." * 4 for first in "abcdefgh"]
    sent, send = [], Channel.send
    monkeypatch.setattr(Channel, "send", lambda *a, **k: sent.append(1) or send(*a, **k))
    result = llm.generate([1], response_format={"enum": texts}, beams=8, draft="none")
    assert json.loads(result.text) in texts
    assert len(sent) <= 8 * len(result.token_ids)


@pytest.mark.parametrize("rule", ["rejection", "lenient"])
def test_a_seed_holds_when_drafts_affect_the_tokens_and_a_step_does_not_wait(
    llm, monkeypatch, rule
):
    options = {"response_format": {"type": "string", "pattern": "^[a-z]{30}$"}, "verify": rule}
    options |= {"draft": "self:int4", "gamma": 4, "seed": 3, "temperature": 1}
    expected = llm.generate([1], **options).token_ids
    monkeypatch.setattr("foredraft.engine.loop._PATIENCE_ALONE", 0)
    assert llm.generate([1], **options).token_ids == expected


@pytest.mark.parametrize("stop", [",", "1", "]", ["[", "2]"]])
def test_a_stop_string_does_not_cut_the_json(llm, stop):
    result = llm.generate([1], response_format={"const": [1, 2]}, stop=stop)
    assert (result.text, result.finish_reason) == ("[1,2]", "stop")
