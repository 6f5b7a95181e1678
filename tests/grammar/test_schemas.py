import json
import operator
from decimal import Decimal

import jsonschema
import pytest
from grammar.fuzzing import numbers, schemas
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foredraft import ForedraftError
from foredraft.grammar.schemas import with_exact_numbers

ODD = 1234567890123456789  # No float holds it.
DIGITS = {digit: 15 + digit for digit in range(10)}  # Their tokens.


def answer(llm, schema, **options):
    """None if the schema is refused."""
    try:
        return llm.generate([1], response_format=schema, **{"max_tokens": 60, **options})
    except ForedraftError as error:
        message = str(error)
    assert len(message) < 400
    assert not any(part in message for part in ("\n", "<state>", "verbose", 'x-guidance"'))
    return None


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [ODD]},
        {"const": {"ids": [1, -ODD]}},
        {"properties": {"const": {"anyOf": [{"const": ODD}]}}},
        {"$ref": "#/elsewhere/0", "elsewhere": [{"const": ODD}]},
        {"$ref": "#id", "$defs": {"a": {"$anchor": "id", "const": ODD}}},
    ],
    ids=json.dumps,
)
def test_a_constant_that_would_be_rounded_is_refused(llm, schema):
    with pytest.raises(ForedraftError, match=f"{ODD} cannot be written exactly.*as a string"):
        llm.stream([1], response_format=schema)


@pytest.mark.parametrize(
    "schema",
    [
        *({"const": value} for value in (2**53, 2**60, 2**63 - 1, 10**19, 1e22, str(ODD))),
        {"type": "integer", "minimum": 0, "maximum": 2**63 - 1},
        {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
        {"type": "integer", "minimum": 2**60, "maximum": 2**60},
        {"type": "string", "enum": ["a", ODD]},
        {"type": "null", "default": ODD, "examples": [{"const": ODD}]},
        {"type": "null", "$defs": {"unused": {"const": ODD}}},
    ],
    ids=json.dumps,
)
def test_a_large_number_that_does_no_harm_passes(llm, schema):
    jsonschema.validate(json.loads(answer(llm, schema).text), schema)


@given(numbers)
@example(8377553351398855.0)
@example(123456789.12345679)
@example(1 / 3)
def test_a_constant_is_refused_only_if_llguidance_would_write_another(llm, number):
    def written():
        result = answer(llm, {"const": number}, max_tokens=250)
        return result and (result.finish_reason == "length" or type(number)(result.text))

    if (found := written()) is None:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("foredraft.grammar.schemas._exact", lambda value, done: value)
            found = written()
        assert found is True or found != number
    else:
        assert found is True or found == number


@pytest.mark.parametrize("sign", [1, -1])
def test_a_range_beyond_64_bits_is_refused(llm, sign):
    low, high = sorted([sign * (2**63 + 1), sign * (2**63 + 5)])
    with pytest.raises(ForedraftError, match="no integer of 64 bits"):
        llm.stream([1], response_format={"type": "integer", "minimum": low, "maximum": high})


def test_references_into_constants_are_each_followed_once():
    references = [{"$ref": "#" + "/const" * depth} for depth in range(1, 51)]
    schema = {}
    for _ in references:
        schema = {"const": schema, "anyOf": references}
    assert with_exact_numbers(schema) == schema


@settings(max_examples=15)
@given(st.integers(2**53, 10**18 - 10**4), st.booleans(), st.sampled_from(["integer", "number"]))
@example(2**59, True, "integer")
def test_a_bound_is_never_rounded_outwards(llm, low, exclusive, kind):
    names = ("exclusiveMinimum", "exclusiveMaximum") if exclusive else ("minimum", "maximum")
    schema = {"type": kind, names[0]: low, names[1]: (high := low + 1000)}
    below = operator.lt if exclusive else operator.le
    for sign in (1, -1):  # For the largest number that the grammar allows, and the smallest.
        bias = {token: 50 + sign * 5 * digit for digit, token in DIGITS.items()} | {256: 100}
        written = Decimal(answer(llm, schema, logit_bias=bias).text)
        assert below(low, written)
        assert below(written, high)


@given(schemas, st.integers(0, 99))
def test_any_schema_is_followed_or_refused_whoever_drafts(llm, schema, seed):
    options = {"temperature": 1, "seed": seed}
    plain = answer(llm, schema, draft="none", **options)
    drafted = answer(llm, schema, draft=["self:int8", "lookup"], gamma=4, **options)
    assert (plain and plain.token_ids) == (drafted and drafted.token_ids)
    if plain and plain.finish_reason == "stop":
        json.loads(plain.text)
