"""What `tools` and `tool_choice` ask of a chat."""

from dataclasses import dataclass

from foredraft.api.response_format import schema_of
from foredraft.core.errors import shown
from foredraft.server.call_format import CallFormat
from foredraft.server.call_grammar import calls_only, calls_or_json, calls_or_text
from foredraft.server.call_reader import CallReader
from foredraft.server.errors import invalid
from foredraft.server.models import Served
from foredraft.server.shapes import Chat, Function
from foredraft.server.wire import Json


@dataclass(frozen=True)
class Toolbox:
    offered: list[Json]  # For the template.
    form: CallFormat
    names: frozenset[str]
    grammar: str | None  # It takes the place of the response format.

    def reader(self) -> CallReader:
        return CallReader(self.form, self.names)


def toolbox(chat: Chat, model: Served, response_format: Json | None) -> Toolbox | None:
    """None if no tool may be called."""
    functions = _callable(chat)
    if not functions:
        return None
    form, several = call_format(model, "tools"), chat.parallel_tool_calls
    grammar = None
    if chat.tool_choice != "auto":
        grammar = calls_only(form, functions, several and chat.tool_choice == "required")
    elif not form.known:
        raise invalid(
            "tool_choice",
            "This model's chat template does not show how it writes a call, so one could go "
            "unseen. Set tool_choice to required, a function or none.",
        )
    elif response_format and (schema := schema_of(response_format)) is not None:
        if form.trigger is None:
            raise invalid(
                "response_format",
                "This model's tool calls cannot be told from an answer in JSON. Leave it out, or "
                "set tool_choice to none or required.",
            )
        grammar = calls_or_json(form, functions, several, schema)
    elif not several or any(function.strict for function in functions):
        grammar = calls_or_text(form, functions, several)
    names = frozenset(function.name for function in functions)
    return Toolbox([_offered(tool.function) for tool in chat.tools], form, names, grammar)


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
