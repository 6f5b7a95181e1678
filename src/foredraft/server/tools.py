"""What `tools` and `tool_choice` ask of a chat."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from foredraft.core.errors import GrammarError, shown
from foredraft.grammar.compiler import Compiler
from foredraft.grammar.constraints import Grammar
from foredraft.grammar.schemas import compact_json
from foredraft.options.response_format import schema_of
from foredraft.server import tool_schemas
from foredraft.server.call_format import CallFormat
from foredraft.server.call_grammar import calls_only, calls_or_json, calls_or_text
from foredraft.server.call_guard import CallGuard
from foredraft.server.call_reader import CallReader
from foredraft.server.call_syntax import CallSyntax
from foredraft.server.errors import invalid
from foredraft.server.models import Served
from foredraft.server.shapes import Chat, Function
from foredraft.server.wire import Json


@dataclass(frozen=True)
class Toolbox:
    offered: list[Json]  # For the template.
    form: CallFormat
    functions: list[Function]  # Those that may be called.
    forced: bool
    # Writes the grammar for some functions, which takes the place of the response format's.
    write_grammar: Callable[[Sequence[Function]], str] | None
    answer_schema: Json | None = None  # For an answer that is no call.

    @property
    def names(self) -> frozenset[str]:
        return frozenset(function.name for function in self.functions)

    def reader(self) -> CallReader:
        return CallReader(self.form, self.names)

    def guard(self) -> CallGuard:
        return CallGuard(CallSyntax(self.form, self.names), self.forced)

    def grammar(self, compiler: Compiler) -> Grammar | None:
        if (write := self.write_grammar) is None:
            return None
        with suppress(GrammarError):
            (grammar := Grammar(write(self.functions))).compile(compiler)
            return grammar
        if self.answer_schema is not None:
            compiler.compile(compact_json(self.answer_schema))
        functions = tool_schemas.enforceable(self.functions, compiler)
        try:
            (grammar := Grammar(write(functions))).compile(compiler)
        except GrammarError as error:
            raise invalid("tools", error.about("Their schemas together")) from error
        return grammar

    def blame(self, error: GrammarError, text: str) -> Exception:
        """For a grammar that failed after this much of an answer."""
        called = [name for name in re.findall(r'\{"name": "([^"]+)"', text) if name in self.names]
        if called or self.answer_schema is None:
            return tool_schemas.refusal(called[-1] if called else "a tool", error)
        return error


def toolbox(chat: Chat, model: Served, response_format: Json | None) -> Toolbox | None:
    """None if no tool may be called."""
    functions = _callable(chat)
    if not functions:
        return None
    form, several = call_format(model, "tools"), chat.parallel_tool_calls
    forced = chat.tool_choice != "auto"
    box = partial(
        Toolbox, [_offered(tool.function) for tool in chat.tools], form, functions, forced
    )
    if forced:
        return box(partial(calls_only, form, several=several and chat.tool_choice == "required"))
    if not form.known:
        raise invalid(
            "tool_choice",
            "This model's chat template does not show how it writes a call, so one could go "
            "unseen. Set tool_choice to required, a function or none.",
        )
    if response_format and (schema := schema_of(response_format)) is not None:
        if form.trigger is None:
            raise invalid(
                "response_format",
                "This model's tool calls cannot be told from an answer in JSON. Leave it out, or "
                "set tool_choice to none or required.",
            )
        return box(partial(calls_or_json, form, several=several, schema=schema), dict(schema))
    if not several or any(function.strict for function in functions):
        return box(partial(calls_or_text, form, several=several))
    return box(None)


def call_format(model: Served, field: str) -> CallFormat:
    if model.call_format is None:
        lack = "does not write calls as JSON" if model.tokenizer.takes_tools else "has no tools"
        message = f"The chat template of {model.name} {lack}. Leave them out, or use another model."
        raise invalid(field, message, "unsupported_parameter")
    return model.call_format


def _callable(chat: Chat) -> list[Function]:
    functions = {tool.function.name: tool.function for tool in chat.tools}
    if len(functions) < len(chat.tools):
        raise invalid("tools", "Two have the same name. Give each its own.")
    match chat.tool_choice:
        case "none":
            return []
        case "auto" | "required" if functions or chat.tool_choice == "auto":
            return list(functions.values())
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return [functions[name]]
    raise invalid(
        "tool_choice",
        f"tool_choice cannot be {shown(chat.tool_choice)}. Use none or auto or, with tools, "
        'required or {"type": "function", "function": {"name": ...}} with the name of one.',
    )


def _offered(function: Function) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description or ""}
    return {"type": "function", "function": {**described, "parameters": parameters}}
