"""The request bodies of OpenAI's API. A field that is not listed here is refused."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from foredraft.server import limits

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Option = Any  # Checked in options/checks.py, like the same option from Python.


class OpenAIBaseModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)
    ignored: ClassVar[tuple[str, ...]] = ()  # Fields that cannot change the answer.
    no_op_values: ClassVar[dict[str, Any]] = {}  # Unsupported fields, and the value allowed.

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.ignored and value != cls.no_op_values.get(name)
        }


class TextPart(OpenAIBaseModel):
    ignored = ("cache_control",)
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Content = Annotated[Items[TextPart], BeforeValidator(_as_parts)]


class FunctionCall(OpenAIBaseModel):
    ignored = ("parsed_arguments",)
    name: str
    arguments: str


class ToolCall(OpenAIBaseModel):
    ignored = ("index",)
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(OpenAIBaseModel):
    ignored = ("annotations", "parsed", "cache_control")  # Clients send back what they were given.
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None


class FunctionDefinition(OpenAIBaseModel):
    name: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(OpenAIBaseModel):
    type: Literal["function"]
    function: FunctionDefinition


class PredictedOutput(OpenAIBaseModel):
    type: Literal["content"]
    content: Content


class StreamOptions(OpenAIBaseModel):
    ignored = ("include_obfuscation",)
    include_usage: bool = False


class GenerationRequest(OpenAIBaseModel):
    ignored = (
        *("user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention"),
    )
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=limits.SEQUENCES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Option = None
    max_completion_tokens: Option = None
    temperature: Option = None
    top_p: Option = None
    seed: Option = None
    stop: Option = None
    presence_penalty: Option = None
    frequency_penalty: Option = None
    logit_bias: dict[str, Option] | None = None
    response_format: dict[str, Any] | None = None
    prediction: PredictedOutput | None = None
    # Extensions to OpenAI's API.
    top_k: Option = None
    min_p: Option = None
    min_tokens: Option = None
    repetition_penalty: Option = None
    speculate: bool = True
    trace: bool = False


class ChatCompletionRequest(GenerationRequest):
    no_op_values: ClassVar = {
        "modalities": ["text"],
        "reasoning_effort": "none",
        "verbosity": "medium",
    }
    messages: Annotated[Items[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Option = None
    tools: Annotated[Items[Tool], Field(max_length=limits.TOOLS)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True


class CompletionRequest(GenerationRequest):
    no_op_values: ClassVar = {"best_of": 1, "echo": False, "suffix": ""}
    prompt: Any
    logprobs: Option = None


class TranscriptionRequest(OpenAIBaseModel):
    """The fields of a form, which all come as text."""

    model_config = ConfigDict(strict=False, allow_inf_nan=False)
    ignored = ("user",)
    no_op_values: ClassVar = {"prompt": "", "language": "", "chunking_strategy": "auto"}
    model: str | None = None
    language: str | None = None
    temperature: float | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: Literal["segment"] | None = None
    stream: bool = False
    seed: int | None = None
    speculate: bool = True


def text_of(content: list[TextPart] | None) -> str:
    return "\n".join(part.text for part in content or ())
