"""Grammars, in llguidance's Lark, that constrain a model to valid tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.grammar.schemas import with_exact_numbers
from foredraft.hub.chat import MARKER
from foredraft.server.protocol import FunctionDefinition
from foredraft.server.tools.formats import ToolCallFormat

ANY_TEXT = "/(?s:.*)/"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def calls_only(
    call_format: ToolCallFormat, functions: Sequence[FunctionDefinition], parallel: bool
) -> str:
    opening = _literal(call_format, call_format.opening)
    return f"start: {opening} calls\n{_calls(call_format, functions, parallel)}"


def calls_or_json(
    call_format: ToolCallFormat,
    functions: Sequence[FunctionDefinition],
    parallel: bool,
    schema: Mapping[str, Any],
) -> str:
    answer = _json(schema, item_separator=",", key_separator=":")
    opening = _literal(call_format, call_format.opening.lstrip())
    calls = _calls(call_format, functions, parallel)
    return f"start: answer | {opening} calls\nanswer: {answer}\n{calls}"


def calls_or_text(
    call_format: ToolCallFormat, functions: Sequence[FunctionDefinition], parallel: bool
) -> str:
    """Text is free until the model begins a call."""
    trigger, opening = call_format.trigger, call_format.opening.lstrip()
    if trigger is None:
        first = re.escape((opening + "{")[0])
        start = f"TEXT? | {_literal(call_format, opening)} calls\nTEXT: /\\s*[^\\s{first}](?s:.*)/"
    elif trigger in call_format.tokens:  # Nor may the text spell the marker out of other tokens.
        spelt = "/(?s:.*)" + re.escape(trigger).replace("/", r"\/") + "(?s:.*)/"
        start = f"TEXT? ({_literal(call_format, opening)} calls)?\nTEXT: {ANY_TEXT} & ~{spelt}"
    else:
        start = (
            f"TEXT? | lead {_literal(call_format, opening.removeprefix(trigger))} calls\n"
            f"TEXT: {ANY_TEXT}\nlead[lazy]: TEXT {json.dumps(trigger)}"
        )
    return f"start: {start}\n{_calls(call_format, functions, parallel)}"


def arguments_only(function: FunctionDefinition) -> str:
    return f"start: {_arguments(function)}"


def _calls(
    call_format: ToolCallFormat, functions: Sequence[FunctionDefinition], parallel: bool
) -> str:
    separator = call_format.separator if parallel else None
    more = f"({_literal(call_format, separator)} call)*" if separator else ""
    choices = " | ".join(_call(call_format, function) for function in functions)
    return f"calls: call {more} {_literal(call_format, call_format.closing)}\ncall: {choices}\n"


def _call(call_format: ToolCallFormat, function: FunctionDefinition) -> str:
    head = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{call_format.key}": '
    return f'{json.dumps(head, ensure_ascii=False)} {_arguments(function)} "}}"'


def _arguments(function: FunctionDefinition) -> str:
    """Spaced as templates write them. Unless it is strict, unknown keywords are ignored."""
    schema = {"type": "object", **(function.parameters or _NO_ARGUMENTS)}
    return _json(schema, item_separator=", ", key_separator=": ", lenient=not function.strict)


def _json(schema: Mapping[str, Any], **style: Any) -> str:
    options = {"x-guidance": {"whitespace_flexible": False, **style}}
    return "%json " + json.dumps(with_exact_numbers(schema) | options)


def _literal(call_format: ToolCallFormat, text: str) -> str:
    return " ".join(
        f"<[{call_format.tokens[part]}]>"
        if part in call_format.tokens
        else json.dumps(part, ensure_ascii=False)
        for part in MARKER.split(text)
        if part
    )
