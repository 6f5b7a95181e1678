import shutil

import pytest
import tiny

from foredraft.core.errors import InputError
from foredraft.hub.registry import open_checkpoint
from foredraft.hub.tokenizer import Tokenizer


def tokenizer_in(folder):
    return open_checkpoint(str(folder)).tokenizer


def encode(tokenizer, text, limit=100):
    return tokenizer.encode(text, limit, add_special_tokens=True)


def test_text_survives_the_round_trip_and_special_tokens_do_not(checkpoint):
    tokenizer, text = tokenizer_in(checkpoint()), "naïve , 日本 🙂 .\n"
    assert tokenizer.decode(encode(tokenizer, text + "<|end|>")) == text


@pytest.mark.parametrize("limit", [0, 100])
def test_overlong_text_is_refused_from_its_start_alone(checkpoint, limit):
    # Reading as far as the lone surrogate would raise.
    assert encode(tokenizer_in(checkpoint()), "a" * 10_000 + "\ud800", limit) is None


def test_long_text_of_few_tokens_is_encoded_whole():
    tokenizer, text = open_checkpoint("openai-community/gpt2").tokenizer, "-" * 64 * 9
    assert tokenizer.decode(encode(tokenizer, text, limit=10)) == text


def test_broken_unicode_is_refused_with_its_place(checkpoint):
    with pytest.raises(InputError, match="Unicode at character 3"):
        encode(tokenizer_in(checkpoint()), "ab\ud800")


def test_chat_template_ends_with_the_assistants_turn(checkpoint):
    messages = [{"role": "user", "content": "Hi"}]
    assert tokenizer_in(checkpoint(chat=True)).render(messages) == "<user>Hi\n<assistant>"
    with pytest.raises(InputError, match="no chat template"):
        tokenizer_in(checkpoint()).render(messages)


def test_template_that_refuses_a_conversation_is_quoted(checkpoint, tmp_path):
    shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(InputError, match="refused the conversation: Roles must alternate"):
        tokenizer_in(tmp_path).render([{"role": "user", "content": "Hi"}])


def test_agreement_is_whole_within_a_family_and_slight_outside_it(checkpoint):
    tokenizer = tokenizer_in(checkpoint())
    assert tokenizer.agreement(tokenizer_in(checkpoint("gpt2"))) == 1
    assert tokenizer.agreement(open_checkpoint("openai-community/gpt2").tokenizer) < 0.01


@pytest.mark.parametrize(("added", "shared"), [(0, True), (10, True), (20, False)])
def test_ids_are_shared_despite_a_few_added_tokens(added, shared):
    base, tuned = tiny.byte_tokenizer(), tiny.byte_tokenizer()
    tuned.add_tokens([f"<{n}>" for n in range(added)])
    assert Tokenizer(base, "base").shares_ids_with(Tokenizer(tuned, "tuned")) == shared
