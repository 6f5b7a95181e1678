"""The official client against a running server. The library, decoding plainly, is the oracle."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from server.hosting import HELLO, hosted, ids, text_of, until
from transformers import AutoModelForCausalLM

from foredraft import LLM
from foredraft.core.defaults import DEFAULT_MODEL
from foredraft.server.models import ServedModel

TRACE = {"trace": True}
SAMPLED = {"temperature": 0.9, "seed": 7}


def test_a_chat_is_the_librarys_in_openais_format(host, oracle):
    reply, wanted = host.chat(), oracle.chat(HELLO, max_tokens=24)
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (wanted.text, "length")
    assert (reply.model, choice.message.role) == ("tiny", "assistant")
    usage, prompt = reply.usage, wanted.stats.prompt_tokens
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 24)
    assert usage.total_tokens == prompt + 24


def test_a_stream_has_a_role_then_the_text_then_the_usage(host):
    chunks = list(host.chat(stream=True, stream_options={"include_usage": True}, **SAMPLED))
    whole = host.chat(**SAMPLED)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    *content, counted = chunks
    assert content[0].choices[0].delta.role == "assistant"
    assert text_of(content) == whole.choices[0].message.content
    assert [c.choices[0].finish_reason for c in content] == [None] * (len(content) - 1) + ["length"]
    assert (counted.choices, counted.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1
    assert all(chunk.choices for chunk in host.chat(stream=True))


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"max_tokens": 1}, {"max_tokens": 1}),
        ({"max_tokens": None, "max_completion_tokens": 5}, {"max_tokens": 5}),
        ({"temperature": 1.5, "seed": -1}, {"temperature": 1.5, "seed": 2**64 - 1}),
        ({**SAMPLED, "top_p": 0.3}, {**SAMPLED, "top_p": 0.3}),
        ({**SAMPLED, "extra_body": {"top_k": 3}}, {**SAMPLED, "top_k": 3}),
        ({"presence_penalty": -2}, {"presence_penalty": -2}),
        ({"frequency_penalty": -2}, {"frequency_penalty": -2}),
        ({"logit_bias": {"64": 100}}, {"logit_bias": {64: 100}}),
    ],
)
def test_a_field_does_what_the_librarys_option_does(host, oracle, fields, options):
    text = host.chat(**fields).choices[0].message.content
    assert text == oracle.chat(HELLO, **{"max_tokens": 24, **options}).text
    assert text != oracle.chat(HELLO, max_tokens=24).text


def test_a_top_p_of_zero_is_greedy(host):
    assert host.chat(**SAMPLED, top_p=0).choices == host.chat().choices


def test_the_text_ends_before_a_stop_string(host):
    text = host.chat(max_tokens=60).choices[0].message.content
    stop = next(letter for letter in text[5:] if letter.isalnum())
    for given in (stop, ["never", stop]):
        (choice,) = host.chat(max_tokens=60, stop=given).choices
        assert (choice.message.content, choice.finish_reason) == (text.split(stop)[0], "stop")
    assert text_of(host.chat(max_tokens=60, stop=stop, stream=True)) == text.split(stop)[0]


def test_n_answers_differ_and_repeat_with_their_seed(host):
    reply, one = host.chat(n=3, **SAMPLED), host.chat(**SAMPLED)
    texts = [choice.message.content for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len(set(texts)) == 3
    assert texts[0] == one.choices[0].message.content
    chunks = list(host.chat(n=3, stream=True, **SAMPLED))
    assert [text_of(chunks, index) for index in range(3)] == texts
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        one.usage.prompt_tokens,
        72,
    )


def test_parts_are_lines_and_a_developer_is_the_system(host, oracle):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    sent = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    meant = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "One\ntwo"}]
    reply = host.chat(sent)
    assert reply.choices[0].message.content == oracle.chat(meant, max_tokens=24).text
    assert host.chat([*sent, reply.choices[0].message.model_dump(), *HELLO]).choices


def test_completions_continue_texts_or_tokens(host, oracle):
    def wanted(prompt):
        return oracle.generate(prompt, raw=True, max_tokens=24).text

    for prompt in ("Once", [1, 2, 3]):
        reply = host.complete(prompt)
        Completion.model_validate(reply.to_dict(), strict=True)
        assert reply.choices[0].text == wanted(prompt)
        assert "".join(c.choices[0].text for c in host.complete(prompt, stream=True)) == wanted(
            prompt
        )
    reply = host.complete(["ab", "cde"], n=2)
    assert [choice.text for choice in reply.choices] == [wanted("ab")] * 2 + [wanted("cde")] * 2
    assert reply.usage.prompt_tokens == 5


def test_log_probabilities_are_those_of_transformers(host, endless):
    prompt = [5, 6, 7, 5, 6, 7, 5]
    (choice,) = host.complete(prompt, logprobs=2, extra_body=TRACE).choices
    tokens, given = ids(choice), choice.logprobs
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(endless)
        scores = model(torch.tensor([prompt + tokens])).logits[0, 6:-1].log_softmax(-1)
    assert given.token_logprobs == pytest.approx(scores[range(24), tokens].tolist(), abs=1e-3)
    for top, row in zip(given.top_logprobs, scores, strict=True):
        assert sorted(top.values())[::-1] == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)
    assert (given.text_offset[0], sorted(given.text_offset)) == (0, given.text_offset)


def test_a_chats_log_probabilities_spell_its_text(host):
    fields = {"logprobs": True, "top_logprobs": 3, **SAMPLED}
    (choice,) = host.chat(**fields).choices
    scored = choice.logprobs.content
    spelt = b"".join(bytes(token.bytes) for token in scored)
    assert spelt.decode(errors="replace") == choice.message.content
    assert [len(token.top_logprobs) for token in scored] == [3] * 24
    chunks = list(host.chat(stream=True, **fields))[1:]
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.content] == scored
    assert host.chat().choices[0].logprobs is None


class Meal(pydantic.BaseModel):
    dish: Literal["soup", "salad"]
    urgent: bool


def test_an_answer_follows_a_schema_compactly_and_forced_tokens_are_drafted(checkpoint):
    with hosted(ServedModel("tiny", LLM(checkpoint("llama", chat=True), threads=1))) as host:
        reply = host.client.chat.completions.parse(
            model="tiny", messages=HELLO, response_format=Meal, extra_body=TRACE, **SAMPLED
        )
        loose = host.chat(response_format={"type": "json_object"}, logit_bias={"92": 100})
    (choice,) = reply.choices
    assert choice.message.content == choice.message.parsed.model_dump_json()
    assert choice.trace["stats"]["tokens_per_step"] > 2
    assert json.loads(loose.choices[0].message.content) == {}


def test_a_prediction_is_counted_and_changes_nothing(host):
    letters = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 100), "max_tokens": 60}
    text = host.chat(**letters).choices[0].message.content

    def counts(predicted):
        reply = host.chat(prediction={"type": "content", "content": predicted}, **letters)
        assert reply.choices[0].message.content == text
        details = reply.usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    right, edited = counts(text), counts([{"type": "text", "text": f"{text[:30]}!?!{text[30:]}"}])
    assert right == (60, 0)
    assert sum(edited) == 63
    assert 3 <= edited[1] < 10


def test_speculation_can_be_turned_off_for_a_request(host):
    (fast,) = host.chat(max_tokens=99, extra_body=TRACE).choices
    (plain,) = host.chat(max_tokens=99, extra_body={**TRACE, "speculate": False}).choices
    assert ids(fast) == ids(plain)
    assert fast.trace["stats"]["drafted"] > 0 == plain.trace["stats"]["drafted"]


def test_a_seed_gives_the_same_tokens_alone_and_among_16_cold_and_reused(
    endless, oracle, pass_allowed
):
    def asked(number):
        return [{"role": "user", "content": f"{number} is a long enough opening. " * 6}]

    def answer(host, number):
        reply = host.chat(asked(number), max_tokens=40, extra_body=TRACE, **SAMPLED)
        return ids(reply.choices[0]), reply.usage.prompt_tokens_details.cached_tokens > 100

    def among_others(host):
        pass_allowed.clear()
        with ThreadPoolExecutor(17) as pool:
            answers = [pool.submit(answer, host, number) for number in range(17)]
            until(lambda: host.metric("waiting") + host.metric("running") >= 17)
            pass_allowed.set()
        return [each.result() for each in answers]

    pass_allowed.set()
    wanted = [oracle.chat(asked(n), max_tokens=40, **SAMPLED).token_ids for n in range(18)]
    with hosted(ServedModel("tiny", LLM(endless, threads=1))) as host:
        assert [answer(host, 17) for _ in range(2)] == [(wanted[17], False), (wanted[17], True)]
        for reused in (False, True):
            assert among_others(host) == [(tokens, reused) for tokens in wanted[:17]]


def test_the_operators_options_are_defaults(endless, oracle):
    with hosted(ServedModel("tiny", LLM(endless, threads=1), {"max_tokens": 3, **SAMPLED})) as host:
        default, longer = host.chat(max_tokens=None), host.chat(max_tokens=9)
    assert default.usage.completion_tokens == 3
    assert longer.choices[0].message.content == oracle.chat(HELLO, max_tokens=9, **SAMPLED).text


def test_the_manuals_example_runs(endless, oracle, capsys):
    manual = (Path(__file__).parents[2] / "docs/server.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.S)
    with hosted(ServedModel(DEFAULT_MODEL, LLM(endless, threads=1), {"max_tokens": 9})) as host:
        exec(example.replace("http://127.0.0.1:8000", host.url), {})
    wanted = oracle.generate("Why is the sky blue?", max_tokens=9).text
    assert capsys.readouterr().out == wanted + "\n"


def test_the_model_is_listed(host):
    assert [model.id for model in host.client.models.list()] == ["tiny"]
    assert host.client.models.retrieve("tiny").object == "model"
    with pytest.raises(openai.NotFoundError):
        host.client.models.retrieve("openai-community/gpt2")
    assert host.send("GET", "/health")[:2] == (200, {"status": "ok"})


def test_metrics_agree_with_the_requests_own_stats(host):
    def read():
        counters = ("generated_tokens", "steps", "guesses", "accepted_guesses", "depth_accepted")
        times = ("time_to_first_token", "time_per_token")
        return [
            *(host.metric(f"{name}_total") for name in counters),
            *(host.metric(f"{name}_seconds_count") for name in times),
            *(host.metric(f"depth_{name}_total", depth="1") for name in ("accepted", "tried")),
            host.metric("drafts_total"),
        ]

    before = read()
    stats = host.chat(max_tokens=300, extra_body=TRACE).choices[0].trace["stats"]
    *added, accepted, tried, drafts = (new - old for new, old in zip(read(), before, strict=True))
    assert stats["accepted"] > 0
    assert added == [300, stats["steps"], stats["drafted"], *[stats["accepted"]] * 2, 1, 299]
    assert accepted / tried == pytest.approx(stats["acceptance_by_depth"][0])
    assert drafts == tried
