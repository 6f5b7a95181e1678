"""Turns an HTTP body into engine requests. Tokenizing and compiling block, so use a thread."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from foredraft.core.errors import shown
from foredraft.core.pausing import NotReadyError, waiting_at_most
from foredraft.grammar.constraints import Grammar
from foredraft.options.checks import checked
from foredraft.requests.prompts import TokenizedPrompt
from foredraft.requests.request import Request, grammar_of
from foredraft.server import limits
from foredraft.server.errors import APIError, attributed_to, bad_request
from foredraft.server.models import ServedModel, select_model
from foredraft.server.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
    Message,
    text_of,
)
from foredraft.server.serialization import Json
from foredraft.server.tools.config import ToolConfig, require_call_format, tool_config
from foredraft.server.validation import parse_body, parse_json

_PASSED_THROUGH = (
    *("max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "response_format"),
)
_FORMATS = ("text", "json_object", "json_schema")


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has been checked and tokenized. Its grammar is still to be compiled."""

    body: GenerationRequest
    model: ServedModel
    prompts: list[TokenizedPrompt]
    options: Json
    tools: ToolConfig | None = None

    def requests_if_ready(self) -> list[Request] | None:
        """None if a grammar would have to be compiled first."""
        with waiting_at_most(0), suppress(NotReadyError):
            return self.requests()
        return None

    def requests(self) -> list[Request]:
        """The engine's: n for the first prompt, then n for the next."""
        runner, tools = self.model.runner, self.tools
        field = "messages" if isinstance(self.body, ChatCompletionRequest) else "prompt"
        with attributed_to(field):
            if tools:
                ends = runner.generation_config.end_tokens(self.prompts[0])
                grammar = tools.grammar(runner.models.compiler(ends))
            else:
                grammar = self._response_grammar
            requests = [
                runner.request(prompt, self.options, choice, grammar)
                for prompt in self.prompts
                for choice in range(self.body.n)
            ]
        return [
            replace(request, stop_guard=tools.stop_guard())
            if tools and request.settings.stop
            else request
            for request in requests
        ]

    @cached_property
    def _response_grammar(self) -> Grammar | None:
        return grammar_of(self.options)


def prepare_chat(raw: bytes, models: Sequence[ServedModel]) -> PreparedRequest:
    chat = parse_body(raw, ChatCompletionRequest)
    model = select_model(models, chat.model, speech=False)
    options = _options(chat, model)
    if chat.logprobs:
        options |= _option("logprobs", chat.top_logprobs or 0, "top_logprobs")
    elif chat.top_logprobs:
        raise bad_request("top_logprobs", "top_logprobs needs logprobs to be true.")
    tools = tool_config(chat, model, options.get("response_format"))
    if tools and tools.forced:
        options.pop("response_format", None)
    messages = [_message(message, at, model) for at, message in enumerate(chat.messages)]
    with attributed_to("messages"):
        prompt = model.runner.prompts.conversation(messages, tools.definitions if tools else None)
    return PreparedRequest(chat, model, [prompt], options, tools)


def prepare_completion(raw: bytes, models: Sequence[ServedModel]) -> PreparedRequest:
    body = parse_body(raw, CompletionRequest)
    model = select_model(models, body.model, speech=False)
    options = _options(body, model) | _option("logprobs", body.logprobs)
    given = body.prompt
    batched = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if batched else [given]
    if len(prompts) * body.n > limits.SEQUENCES:
        raise bad_request(
            "prompt", f"Prompts times n may be at most {limits.SEQUENCES}. Send fewer."
        )
    tokenized = []
    for at, prompt in enumerate(prompts):
        with attributed_to(f"prompt[{at}]" if batched else "prompt"):
            tokenized.append(model.runner.prompts.prompt(prompt, raw=True))
    return PreparedRequest(body, model, tokenized, options)


def _options(body: GenerationRequest, model: ServedModel) -> Json:
    """Only these reach the engine. None of them names a model or a file."""
    given = {name: getattr(body, name) for name in _PASSED_THROUGH}
    if type(body.seed) is int and -(2**63) <= body.seed < 0:  # OpenAI's seeds have a sign.
        given["seed"] += 2**64
    if type(body.top_p) in (int, float) and body.top_p == 0:  # Only the likeliest token.
        given["top_p"] = 1e-9
    if body.logit_bias:
        given["logit_bias"] = {_token(key): bias for key, bias in body.logit_bias.items()}
    if body.response_format is not None and body.response_format.get("type") not in _FORMATS:
        raise bad_request("response_format", f"Its type must be one of: {', '.join(_FORMATS)}.")
    if body.prediction:
        given["prediction"] = text_of(body.prediction.content)
    if not body.speculate:
        given["gamma"] = 0
    options = dict(model.defaults)
    for name, value in given.items():
        options |= _option(name, value)
    return options | _option("max_tokens", body.max_completion_tokens, "max_completion_tokens")


def _option(name: str, value: Any, field: str | None = None) -> Json:
    with attributed_to(field or name, {name: field or name}):
        return checked({name: value})


def _token(key: str) -> int:
    if not key.isdecimal() or len(key) > 9:
        raise bad_request("logit_bias", f"Its keys must be token ids, not {shown(key)}.")
    return int(key)


def _message(message: Message, at: int, model: ServedModel) -> Json:
    """In the form that chat templates take."""
    if message.content is None and message.role != "assistant":
        raise bad_request(f"messages[{at}].content", f"A {message.role} message needs content.")
    turn = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    turn["role"] = "system" if message.role == "developer" else message.role
    turn["content"] = text_of(message.content)
    if message.tool_calls:
        calls = [call.model_dump() for call in message.tool_calls]
        for function in (call["function"] for call in calls):
            function["arguments"] = _arguments(function["arguments"])
        call_format = require_call_format(model, f"messages[{at}].tool_calls")
        if call_format.templated:
            turn["tool_calls"] = calls
        else:
            turn["content"] += call_format.render(calls)
    return turn


def _arguments(text: str) -> Json:
    """Of an earlier call. Templates need an object, even if the model wrote malformed JSON."""
    with suppress(APIError):
        if isinstance(arguments := parse_json(text or "{}"), dict):
            return arguments
    return {"malformed_arguments": text}
