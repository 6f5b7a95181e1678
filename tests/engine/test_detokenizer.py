from itertools import pairwise

import pytest
from fakes import decode_bytes
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from foredraft.engine.detokenizer import Detokenizer

WORDS = {300: "▁Hello", 301: "▁world", 302: "▁", 303: "!"}
LLAMA_2 = decoders.Sequence(
    [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=1),
    ]
)


def decode_llama_2(tokens):
    return LLAMA_2.decode([WORDS.get(token, f"<0x{token:02X}>") for token in tokens])


def pieces_of(tokens, decode=decode_bytes, stops=(), context=()):
    transcript, pieces = Detokenizer(decode, stops, context), []
    for token in tokens:
        if not transcript.stopped:
            pieces.append(transcript.add(token))
    return [*pieces, transcript.finish()]


@given(st.text("aé世🌊 ", max_size=12), st.sets(st.integers(1, 40)))
def test_no_piece_holds_a_broken_character_however_tokens_cut_the_bytes(text, cuts):
    data = text.encode()
    tokens = [data[a:b] for a, b in pairwise([0, *sorted(cuts), 48])]
    pieces = pieces_of(
        range(len(tokens)), lambda ids: b"".join(tokens[i] for i in ids).decode(errors="replace")
    )
    assert ("".join(pieces), pieces[-1]) == (text, "")


@given(st.binary(max_size=20))
def test_invalid_bytes_read_as_they_do_when_decoded_at_once(data):
    assert "".join(pieces_of(data)) == data.decode(errors="replace")


@given(st.text("abé", max_size=14), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(hits)[1]] if hits else text
    assert "".join(pieces_of(text.encode(), stops=stops)) == expected


def test_text_is_held_only_while_it_may_begin_a_stop_string():
    assert pieces_of(b"aSTaS", stops=["STOP"]) == ["a", "", "", "STa", "", "S"]


def test_a_leading_space_is_kept_when_a_text_is_continued():
    tokens = [301, 302, 302, 301, 303]
    assert "".join(pieces_of(tokens, decode_llama_2)) == "world   world!"
    assert "".join(pieces_of(tokens, decode_llama_2, context=[300])) == " world   world!"


@pytest.mark.parametrize("decode", [decode_bytes, decode_llama_2])
def test_a_context_that_starts_inside_a_character_does_not_spoil_the_text(decode):
    context = list("世界世界".encode())[-8:]
    assert "".join(pieces_of("海🌊".encode(), decode, context=context)) == "海🌊"


def test_a_context_that_ends_inside_a_character_swallows_nothing():
    assert "".join(pieces_of(b"\xa9ab", context=b"n\xc3")) == "\ufffdab"


def test_work_for_a_token_does_not_grow_with_the_text():
    sizes = []
    pieces_of("a世".encode() * 500, lambda ids: sizes.append(len(ids)) or decode_bytes(ids))
    assert max(sizes) <= 8
