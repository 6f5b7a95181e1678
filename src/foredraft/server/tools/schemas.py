"""Finds the tool whose schema llguidance cannot compile, and loosens it unless it is strict."""

import copy
import time
from collections.abc import Sequence

from foredraft.core.errors import GrammarError
from foredraft.grammar.channel import WorkerEndedError
from foredraft.grammar.compiler import Compiler
from foredraft.grammar.schemas import Schema, compact_json, subschemas
from foredraft.server import limits
from foredraft.server.errors import APIError, bad_request
from foredraft.server.protocol import FunctionDefinition
from foredraft.server.tools.grammars import arguments_only

# May be dropped from a tool that is not strict. Its types, properties and enums are still enforced.
_OPTIONAL_KEYWORDS = (
    *("pattern", "format", "multipleOf", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


def enforceable(
    functions: Sequence[FunctionDefinition], compiler: Compiler
) -> list[FunctionDefinition]:
    checker = _SchemaChecker(compiler)
    found = []
    for function in functions:
        try:
            found.append(checker.enforceable(function))
        except GrammarError as error:
            raise tool_error(function.name, error) from error
    return found


def tool_error(tool: str, error: GrammarError) -> APIError:
    return bad_request("tools", error.about(f"The parameters of {tool}"))


class _SchemaChecker:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._deadline = time.monotonic() + limits.TOOL_CHECK_SECONDS

    def enforceable(self, function: FunctionDefinition) -> FunctionDefinition:
        reason = self._compile_error(arguments_only(function))
        for loosen in () if function.strict else (self._drop_bad_pattern, _drop_optional_keywords):
            if reason is None:
                break
            parameters = copy.deepcopy(function.parameters or {})
            for part in subschemas(parameters):
                loosen(part)
            function = function.model_copy(update={"parameters": parameters})
            reason = self._compile_error(arguments_only(function))
        if reason:
            raise GrammarError(reason)
        return function

    def _drop_bad_pattern(self, schema: Schema) -> None:
        pattern = {"pattern": schema.get("pattern")}
        if "pattern" in schema and self._compile_error(compact_json(pattern)):
            del schema["pattern"]

    def _compile_error(self, grammar: str) -> str | None:
        if time.monotonic() > self._deadline:
            raise bad_request("tools", "Their schemas take too long to check. Simplify them.")
        try:
            self._compiler.check(grammar)
        except WorkerEndedError:
            raise  # Each further try could take as long.
        except GrammarError as error:
            return error.reason
        return None


def _drop_optional_keywords(schema: Schema) -> None:
    for keyword in _OPTIONAL_KEYWORDS:
        schema.pop(keyword, None)
    if schema.pop("patternProperties", None):
        schema.pop("additionalProperties", None)
