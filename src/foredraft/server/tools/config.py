"""Resolves a chat request's `tools` and `tool_choice`."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from foredraft.core.errors import GrammarError, shown
from foredraft.grammar.compiler import Compiler
from foredraft.grammar.constraints import Grammar
from foredraft.grammar.schemas import compact_json
from foredraft.options.response_format import schema_of
from foredraft.server.errors import bad_request
from foredraft.server.models import ServedModel
from foredraft.server.protocol import ChatCompletionRequest, FunctionDefinition
from foredraft.server.serialization import Json
from foredraft.server.tools.formats import ToolCallFormat
from foredraft.server.tools.grammars import calls_only, calls_or_json, calls_or_text
from foredraft.server.tools.parser import ToolCallParser
from foredraft.server.tools.schemas import enforceable, tool_error
from foredraft.server.tools.stop_guard import ToolCallStopGuard
from foredraft.server.tools.syntax import ToolCallSyntax


@dataclass(frozen=True)
class ToolConfig:
    definitions: list[Json]  # For the chat template.
    call_format: ToolCallFormat
    functions: list[FunctionDefinition]  # Those that may be called.
    forced: bool
    # Writes the grammar for some functions, which takes the place of the response format's.
    build_grammar: Callable[[Sequence[FunctionDefinition]], str] | None
    answer_schema: Json | None = None  # For an answer that is not a call.

    @property
    def names(self) -> frozenset[str]:
        return frozenset(function.name for function in self.functions)

    def parser(self) -> ToolCallParser:
        return ToolCallParser(self.call_format, self.names)

    def stop_guard(self) -> ToolCallStopGuard:
        return ToolCallStopGuard(ToolCallSyntax(self.call_format, self.names), self.forced)

    def grammar(self, compiler: Compiler) -> Grammar | None:
        """Loosens the schemas of tools that are not strict, if they do not compile."""
        if (build := self.build_grammar) is None:
            return None
        with suppress(GrammarError):
            self._exact_grammar.compile(compiler)
            return self._exact_grammar
        if self.answer_schema is not None:
            compiler.compile(compact_json(self.answer_schema))
        functions = enforceable(self.functions, compiler)
        try:
            (grammar := Grammar(build(functions))).compile(compiler)
        except GrammarError as error:
            raise bad_request("tools", error.about("Their schemas together")) from error
        return grammar

    @cached_property
    def _exact_grammar(self) -> Grammar:
        assert self.build_grammar is not None
        return Grammar(self.build_grammar(self.functions))

    def attribute_error(self, error: GrammarError, text: str) -> Exception:
        """Names the tool at fault, for a grammar that failed after `text` was generated."""
        called = [name for name in re.findall(r'\{"name": "([^"]+)"', text) if name in self.names]
        if called or self.answer_schema is None:
            return tool_error(called[-1] if called else "a tool", error)
        return error


def tool_config(
    chat: ChatCompletionRequest, model: ServedModel, response_format: Json | None
) -> ToolConfig | None:
    """None if no tool may be called."""
    functions = _callable(chat)
    if not functions:
        return None
    call_format, parallel = require_call_format(model, "tools"), chat.parallel_tool_calls
    forced = chat.tool_choice != "auto"
    configured = partial(
        ToolConfig,
        [_definition(tool.function) for tool in chat.tools],
        call_format,
        functions,
        forced,
    )
    if forced:
        return configured(
            partial(calls_only, call_format, parallel=parallel and chat.tool_choice == "required")
        )
    if not call_format.known:
        raise bad_request(
            "tool_choice",
            "This model's chat template does not show how it writes a call, so a call could be "
            "missed. Set tool_choice to required, a function or none.",
        )
    if response_format and (schema := schema_of(response_format)) is not None:
        if call_format.trigger is None:
            raise bad_request(
                "response_format",
                "This model's tool calls cannot be told from an answer in JSON. Remove it, or "
                "set tool_choice to none or required.",
            )
        return configured(
            partial(calls_or_json, call_format, parallel=parallel, schema=schema), dict(schema)
        )
    if not parallel or any(function.strict for function in functions):
        return configured(partial(calls_or_text, call_format, parallel=parallel))
    return configured(None)


def require_call_format(model: ServedModel, field: str) -> ToolCallFormat:
    if model.call_format is None:
        lack = "does not write calls as JSON" if model.tokenizer.takes_tools else "has no tools"
        message = (
            f"The chat template of {model.name} {lack}. Remove the tools, or use another model."
        )
        raise bad_request(field, message, "unsupported_parameter")
    return model.call_format


def _callable(chat: ChatCompletionRequest) -> list[FunctionDefinition]:
    functions = {tool.function.name: tool.function for tool in chat.tools}
    if len(functions) < len(chat.tools):
        raise bad_request("tools", "Two tools have the same name. Rename one.")
    match chat.tool_choice:
        case "none":
            return []
        case "auto" | "required" if functions or chat.tool_choice == "auto":
            return list(functions.values())
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return [functions[name]]
    raise bad_request(
        "tool_choice",
        f"tool_choice cannot be {shown(chat.tool_choice)}. Use none or auto or, with tools, "
        'required or {"type": "function", "function": {"name": ...}} with the name of one.',
    )


def _definition(function: FunctionDefinition) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description or ""}
    return {"type": "function", "function": {**described, "parameters": parameters}}
