import pytest
import tiny
import transformers

from foredraft import LLM, ForedraftError


def tokens(llm, prompt, **options):
    return llm.generate(prompt, max_tokens=12, **options).token_ids


def test_a_prompt_is_a_user_turn_unless_it_is_raw(llm):
    turn = llm.chat([{"role": "user", "content": "Hi"}], max_tokens=12).token_ids
    assert tokens(llm, "Hi") == tokens(llm, "<user>Hi\n<assistant>", raw=True) == turn
    assert tokens(llm, "Hi", raw=True) == tokens(llm, tiny.byte_tokenizer().encode("Hi")) != turn


def test_a_model_without_a_template_continues_the_text(checkpoint):
    llm = LLM(checkpoint("gpt2"), threads=1)
    assert llm.generate("Hi", max_tokens=1).stats.prompt_tokens == 2
    with pytest.raises(ForedraftError, match="no chat template"):
        llm.chat([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([[]], "empty"),
        (["fine", ""], "empty"),
        ("a" * 300, r"has 3\d\d tokens.*holds 256.*Shorten"),
        ([1] * 256, "has 256 tokens.*holds 256.*Shorten"),
        ([1, 257], "257 is not a token id.*0 to 256"),
        ([-1], "-1 is not a token id"),
        ([2**70], "not a token id"),
        ([1.0], "not a token id"),
        ([True], "not a token id"),
        (None, "a string or a list of token ids"),
        (b"bytes", "a string or a list of token ids"),
        ("half a \ud83c pair", "not valid Unicode"),
        ([{"role": "user", "content": "Hi"}], "Pass them to chat"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_prompt_is_refused_with_the_reason(llm, prompt, message, raw):
    with pytest.raises(ForedraftError, match=message) as refusal:
        llm.generate(prompt, raw=raw)
    assert len(str(refusal.value)) < 200


def test_a_stream_takes_one_prompt(llm):
    with pytest.raises(ForedraftError, match="Pass a list to generate"):
        llm.stream(["one", "another"])


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hi", "a list of messages"),
        (["Hi"], "needs a"),
        ([{"content": "Hi"}], "needs a"),
        ([{"role": "user", "content": None}], "needs a"),
        ([], "empty"),
        ([{"role": "user", "content": " \n"}], "empty"),
    ],
)
def test_a_bad_conversation_is_refused_with_the_reason(llm, messages, message):
    with pytest.raises(ForedraftError, match=message):
        llm.chat(messages)


@pytest.mark.parametrize("raw", [False, True])
def test_a_huge_prompt_is_refused_from_its_start_alone(llm, monkeypatch, raw):
    sizes, encode = [], transformers.PreTrainedTokenizerFast.encode

    def spy(tokenizer, text, **options):
        sizes.append(len(text))
        assert sum(sizes) < 100_000
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "encode", spy)
    with pytest.raises(ForedraftError, match="more than 256 tokens"):
        llm.generate("word " * 20_000_000, raw=raw)
    assert sizes
