"""Grammars, in llguidance's Lark, that hold a model to valid tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.grammar.schemas import with_exact_numbers
from foredraft.hub.chat import MARKER
from foredraft.server.call_format import CallFormat
from foredraft.server.shapes import Function

ANY_TEXT = "/(?s:.*)/"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def calls_only(form: CallFormat, functions: Sequence[Function], several: bool) -> str:
    return f"start: {_fixed(form, form.opening)} calls\n{_calls(form, functions, several)}"


def calls_or_json(
    form: CallFormat, functions: Sequence[Function], several: bool, schema: Mapping[str, Any]
) -> str:
    answer = _json(schema, item_separator=",", key_separator=":")
    opening = _fixed(form, form.opening.lstrip())
    return f"start: answer | {opening} calls\nanswer: {answer}\n{_calls(form, functions, several)}"


def calls_or_text(form: CallFormat, functions: Sequence[Function], several: bool) -> str:
    """Text is free until the model begins a call."""
    trigger, opening = form.trigger, form.opening.lstrip()
    if trigger is None:
        first = re.escape((opening + "{")[0])
        start = f"TEXT? | {_fixed(form, opening)} calls\nTEXT: /\\s*[^\\s{first}](?s:.*)/"
    elif trigger in form.tokens:  # Nor may the text spell the marker out of other tokens.
        spelt = "/(?s:.*)" + re.escape(trigger).replace("/", r"\/") + "(?s:.*)/"
        start = f"TEXT? ({_fixed(form, opening)} calls)?\nTEXT: {ANY_TEXT} & ~{spelt}"
    else:
        start = (
            f"TEXT? | lead {_fixed(form, opening.removeprefix(trigger))} calls\n"
            f"TEXT: {ANY_TEXT}\nlead[lazy]: TEXT {json.dumps(trigger)}"
        )
    return f"start: {start}\n{_calls(form, functions, several)}"


def arguments_only(function: Function) -> str:
    return f"start: {_arguments(function)}"


def _calls(form: CallFormat, functions: Sequence[Function], several: bool) -> str:
    more = f"({_fixed(form, form.separator)} call)*" if several and form.separator else ""
    choices = " | ".join(_call(form, function) for function in functions)
    return f"calls: call {more} {_fixed(form, form.closing)}\ncall: {choices}\n"


def _call(form: CallFormat, function: Function) -> str:
    head = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{form.key}": '
    return f'{json.dumps(head, ensure_ascii=False)} {_arguments(function)} "}}"'


def _arguments(function: Function) -> str:
    """Spaced as templates write them. Unless it is strict, unknown keywords are passed over."""
    schema = {"type": "object", **(function.parameters or _NO_ARGUMENTS)}
    return _json(schema, item_separator=", ", key_separator=": ", lenient=not function.strict)


def _json(schema: Mapping[str, Any], **style: Any) -> str:
    options = {"x-guidance": {"whitespace_flexible": False, **style}}
    return "%json " + json.dumps(with_exact_numbers(schema) | options)


def _fixed(form: CallFormat, text: str) -> str:
    return " ".join(
        f"<[{form.tokens[part]}]>" if part in form.tokens else json.dumps(part, ensure_ascii=False)
        for part in MARKER.split(text)
        if part
    )
