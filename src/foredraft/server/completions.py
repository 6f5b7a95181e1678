"""From a request to the engine's orders. Tokenizing and grammars are slow: call it in a thread."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from foredraft.core.errors import shown
from foredraft.core.pausing import NotReadyError, waiting_at_most
from foredraft.options.checks import checked
from foredraft.requests.prompts import TokenizedPrompt
from foredraft.requests.request import Request, grammar_of
from foredraft.server import limits
from foredraft.server.bodies import parsed, sound_json
from foredraft.server.errors import Refusal, blaming, invalid
from foredraft.server.models import Served, chosen
from foredraft.server.shapes import Chat, Completion, Generation, Message, text_of
from foredraft.server.tools import Toolbox, call_format, toolbox
from foredraft.server.wire import Json

_AS_THEY_ARE = (
    *("max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "response_format"),
)
_FORMATS = ("text", "json_object", "json_schema")


@dataclass(frozen=True)
class CompletionRequest:
    """A request that has been checked and tokenized. Its grammar is still to be compiled."""

    asked: Generation
    model: Served
    prompts: list[TokenizedPrompt]
    options: Json
    tools: Toolbox | None = None

    def orders_at_once(self) -> list[Request] | None:
        """None if a grammar would have to be compiled first."""
        with waiting_at_most(0), suppress(NotReadyError):
            return self.orders()
        return None

    def orders(self) -> list[Request]:
        """The n answers of the first prompt, then those of the next."""
        runner, tools = self.model.runner, self.tools
        with blaming("messages" if isinstance(self.asked, Chat) else "prompt"):
            if tools:
                ends = runner.generation_config.end_tokens(self.prompts[0])
                grammar = tools.grammar(runner.models.compiler(ends))
            else:
                grammar = grammar_of(self.options)
            orders = [
                runner.request(prompt, self.options, choice, grammar)
                for prompt in self.prompts
                for choice in range(self.asked.n)
            ]
        return [
            replace(order, stop_guard=tools.guard()) if tools and order.settings.stop else order
            for order in orders
        ]


def chat_job(body: bytes, models: Sequence[Served]) -> CompletionRequest:
    chat = parsed(body, Chat)
    model = chosen(models, chat.model, speech=False)
    options = _options(chat, model)
    if chat.logprobs:
        options |= _option("logprobs", chat.top_logprobs or 0, "top_logprobs")
    elif chat.top_logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
    tools = toolbox(chat, model, options.get("response_format"))
    if tools and tools.forced:
        options.pop("response_format", None)
    messages = [_message(message, at, model) for at, message in enumerate(chat.messages)]
    with blaming("messages"):
        prompt = model.runner.prompts.conversation(messages, tools.offered if tools else None)
    return CompletionRequest(chat, model, [prompt], options, tools)


def completion_job(body: bytes, models: Sequence[Served]) -> CompletionRequest:
    asked = parsed(body, Completion)
    model = chosen(models, asked.model, speech=False)
    options = _options(asked, model) | _option("logprobs", asked.logprobs)
    given = asked.prompt
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    if len(prompts) * asked.n > limits.ANSWERS:
        raise invalid("prompt", f"Prompts times n may be at most {limits.ANSWERS}. Send fewer.")
    encoded = []
    for at, prompt in enumerate(prompts):
        with blaming(f"prompt[{at}]" if several else "prompt"):
            encoded.append(model.runner.prompts.prompt(prompt, raw=True))
    return CompletionRequest(asked, model, encoded, options)


def _options(asked: Generation, model: Served) -> Json:
    """Only these reach the engine. None of them names a model or a file."""
    given = {name: getattr(asked, name) for name in _AS_THEY_ARE}
    if type(asked.seed) is int and -(2**63) <= asked.seed < 0:  # OpenAI's seeds have a sign.
        given["seed"] += 2**64
    if type(asked.top_p) in (int, float) and asked.top_p == 0:  # Only the likeliest token.
        given["top_p"] = 1e-9
    if asked.logit_bias:
        given["logit_bias"] = {_token(key): bias for key, bias in asked.logit_bias.items()}
    if (form := asked.response_format) is not None and form.get("type") not in _FORMATS:
        raise invalid("response_format", f"Its type must be one of: {', '.join(_FORMATS)}.")
    if asked.prediction:
        given["prediction"] = text_of(asked.prediction.content)
    if not asked.speculate:
        given["gamma"] = 0
    options = dict(model.defaults)
    for name, value in given.items():
        options |= _option(name, value)
    return options | _option("max_tokens", asked.max_completion_tokens, "max_completion_tokens")


def _option(name: str, value: Any, field: str | None = None) -> Json:
    with blaming(field or name, {name: field or name}):
        return checked({name: value})


def _token(key: str) -> int:
    if not key.isdecimal() or len(key) > 9:
        raise invalid("logit_bias", f"Its keys must be token ids, not {shown(key)}.")
    return int(key)


def _message(message: Message, at: int, model: Served) -> Json:
    """As chat templates take it."""
    if message.content is None and message.role != "assistant":
        raise invalid(f"messages[{at}].content", f"A message of the {message.role} needs it.")
    turn = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    turn["role"] = "system" if message.role == "developer" else message.role
    turn["content"] = text_of(message.content)
    if message.tool_calls:
        calls = [call.model_dump() for call in message.tool_calls]
        for function in (call["function"] for call in calls):
            function["arguments"] = _arguments(function["arguments"])
        form = call_format(model, f"messages[{at}].tool_calls")
        if form.templated:
            turn["tool_calls"] = calls
        else:
            turn["content"] += form.written(calls)
    return turn


def _arguments(text: str) -> Json:
    """Of an earlier call. A client cannot mend what a model wrote, and templates want an object."""
    with suppress(Refusal):
        if isinstance(arguments := sound_json(text or "{}"), dict):
            return arguments
    return {"malformed_arguments": text}
