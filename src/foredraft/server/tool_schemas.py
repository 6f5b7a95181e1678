"""Finds the tool whose schema llguidance cannot follow, and loosens it unless it is strict."""

import copy
import time
from collections.abc import Sequence

from foredraft.core.errors import GrammarError
from foredraft.grammar.channel import WorkerEndedError
from foredraft.grammar.compiler import Compiler
from foredraft.grammar.schemas import Schema, compact_json, subschemas
from foredraft.server import limits
from foredraft.server.call_grammar import arguments_only
from foredraft.server.errors import Refusal, invalid
from foredraft.server.shapes import Function

# What a tool that is not strict can do without. Its types, properties and enums still hold.
_DETAILS = (
    *("pattern", "format", "multipleOf", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


def enforceable(functions: Sequence[Function], compiler: Compiler) -> list[Function]:
    trials = _Trials(compiler)
    found = []
    for function in functions:
        try:
            found.append(trials.enforceable(function))
        except GrammarError as error:
            raise refusal(function.name, error) from error
    return found


def refusal(tool: str, error: GrammarError) -> Refusal:
    return invalid("tools", error.about(f"The parameters of {tool}"))


class _Trials:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._deadline = time.monotonic() + limits.TOOL_TRIAL_SECONDS

    def enforceable(self, function: Function) -> Function:
        fault = self._fault_of(arguments_only(function))
        for loosen in () if function.strict else (self._drop_bad_pattern, _drop_details):
            if fault is None:
                break
            parameters = copy.deepcopy(function.parameters or {})
            for part in subschemas(parameters):
                loosen(part)
            function = function.model_copy(update={"parameters": parameters})
            fault = self._fault_of(arguments_only(function))
        if fault:
            raise GrammarError(fault)
        return function

    def _drop_bad_pattern(self, schema: Schema) -> None:
        if "pattern" in schema and self._fault_of(compact_json({"pattern": schema["pattern"]})):
            del schema["pattern"]

    def _fault_of(self, grammar: str) -> str | None:
        if time.monotonic() > self._deadline:
            raise invalid("tools", "Their schemas take too long to check. Simplify them.")
        try:
            self._compiler.check(grammar)
        except WorkerEndedError:
            raise  # Each further try could take as long.
        except GrammarError as error:
            return error.reason
        return None


def _drop_details(schema: Schema) -> None:
    for keyword in _DETAILS:
        schema.pop(keyword, None)
    if schema.pop("patternProperties", None):
        schema.pop("additionalProperties", None)
