import pytest
from fakes import FakeModel, engine_for, finish, generate, knowing, reciting, start

PROMPT, END, OTHER_END = [1], 256, 255
DRAFTS = {
    "plain": None,
    "always wrong": (4, 0),
    "partly right": (4, 2),
    "perfect": (4, None),
    "far too long": (200, None),
}


@pytest.fixture(params=DRAFTS.values(), ids=DRAFTS)
def say(request):
    """Runs a model that recites some tokens, and checks that the pieces join to the result."""

    def run(tokens, count=100, **options):
        script = [*PROMPT, *tokens]
        engine = engine_for(FakeModel(reciting(script)))
        drafter = request.param and knowing(script, *request.param)
        started = start(engine, PROMPT, count, drafter, ends={END, OTHER_END}, **options)
        result, pieces = finish(engine, started), started.answer.pieces
        assert "".join(piece.text for piece in pieces) == result.text
        assert [piece.token_id for piece in pieces] == result.token_ids
        assert [piece.result for piece in pieces] == [*[None] * (len(pieces) - 1), result]
        assert result.stats.new_tokens == len(pieces)
        assert result.stats.accepted == sum(piece.origin == "guess" for piece in pieces)
        return result.text, result.token_ids, result.finish_reason

    return run


@pytest.mark.parametrize("end", [END, OTHER_END])
def test_nothing_follows_an_end_token(say, end):
    for length in range(8):
        text = b"abcdefg"[:length]
        assert say([*text, end, *b"more", END]) == (text.decode(), [*text, end], "stop")


def test_stop_string_inside_a_draft_or_across_two_ends_the_text(say):
    for length in range(8):
        text = b"abcdefg"[:length]
        said = say(text + b"STOP and more", stops=["never", "STOP"])
        assert said == (text.decode(), [*text, *b"STOP"], "stop")


def test_stop_string_inside_a_token_ends_the_text_before_it(say):
    words = ["", "", "one ", "two. Three", " four"]
    said = say([2, 3, 4], stops=[". "], decode=lambda ids: "".join(words[i] for i in ids))
    assert said == ("one two", [2, 3], "stop")


@pytest.mark.parametrize("count", [1, 2, 4, 5, 6, 7])
def test_max_tokens_is_never_passed(say, count):
    assert say(b"abcdefghij", count) == ("abcdefghij"[:count], [*b"abcdefghij"[:count]], "length")


@pytest.mark.parametrize(("count", "reason"), [(3, "length"), (4, "stop"), (5, "stop")])
def test_the_earlier_of_a_stop_and_the_limit_is_the_reason(say, count, reason):
    assert say([*b"abc", END], count)[::2] == ("abc", reason)
    assert say(b"abc!de", count, stops=["!"])[::2] == ("abc", reason)


def test_the_start_of_a_stop_string_is_flushed_at_the_end(say):
    assert say(b"a STOP", 5, stops=["STOP"])[::2] == ("a STO", "length")
    assert say([*b"a STO", END], stops=["STOP"])[::2] == ("a STO", "stop")


def test_characters_that_span_tokens_and_blocks_arrive_whole(say):
    assert say([*"né 世界 🌊🌊!".encode(), END])[0] == "né 世界 🌊🌊!"
    assert say("né 世界 🌊".encode(), stops=["界"])[0] == "né 世"


@pytest.mark.parametrize(
    ("right", "origins"),
    [
        (0, "plain correction correction correction correction plain"),
        (1, "plain guess correction guess correction plain"),
        (None, "plain guess guess bonus guess bonus"),
    ],
)
def test_each_piece_says_where_it_came_from(right, origins):
    engine = engine_for(FakeModel(reciting(b"0abcdef")))
    finish(engine, request := start(engine, PROMPT, 6, knowing(b"0abcdef", 2, right)))
    assert [piece.origin for piece in request.answer.pieces] == origins.split()


def test_the_prompt_holds_no_reason_to_stop():
    script = [END, *b"ST", *b"OP"]
    result = generate(FakeModel(reciting(script)), script[:3], 2, stops=["STOP"], ends={END})
    assert (result.text, result.finish_reason) == ("OP", "length")
