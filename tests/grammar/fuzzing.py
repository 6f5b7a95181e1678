"""Random JSON values and schemas, valid and invalid."""

from hypothesis import strategies as st

EDGES = [2**31, 2**53, 2**53 + 1, 2**60, 2**63 - 1, 2**63, 2**64, 10**19, 10**22 + 1, 10**400]
numbers = (
    st.integers(-5, 20)
    | st.sampled_from([*EDGES, *(-each for each in EDGES)])
    | st.integers(-(2**64), 2**64)
    | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    st.none() | st.booleans() | numbers | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)
_ATOMS = ["a", "[a-z]", ".", r"\d", "(b|cd)", "(?=a)", r"\1", r"\b", "(", "[", "é", r"\p{L}", "$"]
_COUNTS = ["", "", "?", "*", "+", "{3}", "{2,50}", "{9999}"]
patterns = st.lists(st.tuples(st.sampled_from(_ATOMS), st.sampled_from(_COUNTS)), max_size=4).map(
    lambda parts: "^" + "".join(atom + count for atom, count in parts) + "$"
)
_TYPES = st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"])
_NAMES = st.sampled_from(["a", "b", "enum", "const", "$ref", 'q"', "é"])


def _keywords(inner):
    named, listed = st.dictionaries(_NAMES, inner, max_size=3), st.lists(inner, max_size=3)
    valid = {
        "type": _TYPES | st.lists(_TYPES, max_size=2, unique=True),
        **dict.fromkeys(["properties", "$defs"], named),
        **dict.fromkeys(["items", "additionalProperties", "not"], inner),
        **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], listed),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], numbers),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "multipleOf"], numbers),
        **dict.fromkeys(["const", "default", "x-guidance"], values),
        "enum": st.lists(values, max_size=3),
        "pattern": patterns,
        "patternProperties": st.dictionaries(patterns, inner, max_size=1),
        "required": st.lists(_NAMES, max_size=2, unique=True),
        "format": st.sampled_from(["date", "uuid", "email", "other"]),
        "$ref": st.sampled_from(["#", "#/$defs/a", "#/properties/b", "#/anyOf/0", "#a", "a.json"]),
    }
    pairs = st.one_of(*(st.tuples(st.just(key), value) for key, value in valid.items()))
    invalid = st.tuples(st.sampled_from(list(valid)), values)
    return st.lists(pairs | invalid, max_size=4).map(dict)


schemas = st.recursive(_keywords(st.booleans()), _keywords, max_leaves=5)
