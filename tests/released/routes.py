"""A request for each released route, which together use every released field."""

import json

import httpx2
import tiny
from server.hosting import HELLO, hosted
from server.test_tools import CLOCK, NAMED, TAGGED, WEATHER, tokenizer_of
from speech.sounds import babble, write

from foredraft import LLM
from foredraft.server.models import ServedModel

SHARED = {
    **{"model": "tiny", "n": 2, "max_tokens": 9, "max_completion_tokens": 8, "seed": -1},
    **{"temperature": 0.5, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "min_tokens": 8},
    **{"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1},
    **{"stop": ["never"], "logit_bias": {"64": 100}, "response_format": {"type": "text"}},
    **{"prediction": {"type": "content", "content": "aaaaaaaa"}, "speculate": True, "trace": True},
    **{"user": "u", "metadata": {}, "store": False, "service_tier": "auto"},
    **{"safety_identifier": "s", "prompt_cache_key": "k", "prompt_cache_retention": "24h"},
}
STREAMED = {"stream": True, "stream_options": {"include_usage": True, "include_obfuscation": False}}
CALL = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
CHAT = {
    **SHARED,
    **{"logprobs": True, "top_logprobs": 1},
    **{"modalities": ["text"], "reasoning_effort": "none", "verbosity": "medium"},
    "messages": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "name": "me", "content": [{"type": "text", "text": "Time?"}]},
        {"role": "assistant", "tool_calls": [CALL], "annotations": []},
        {"role": "tool", "tool_call_id": "1", "content": "Noon"},
    ],
}
TOOLS = {
    "messages": HELLO,
    "tools": [CLOCK, {**WEATHER, "function": {**WEATHER["function"], "strict": True}}],
    **{"tool_choice": NAMED, "parallel_tool_calls": False},
}
TEXT = {**SHARED, "prompt": ["Hi", [1, 2]], "logprobs": 0, "best_of": 1, "echo": False}
SPEECH = {"model": "whisper-1", "language": "en", "temperature": 0, "seed": 1, "speculate": "false"}
POSTS = {
    "chat": ("/v1/chat/completions", CHAT),
    "chat, streamed": ("/v1/chat/completions", CHAT | STREAMED),
    "tools": ("/v1/chat/completions", TOOLS),
    "tools, streamed": ("/v1/chat/completions", TOOLS | STREAMED),
    "completion": ("/v1/completions", TEXT),
    "completion, streamed": ("/v1/completions", TEXT | STREAMED),
    "refusal": ("/v1/completions", {"prompt": "Hi", "temperature": -1}),
}
UPLOADS = {
    "transcription": ("/v1/audio/transcriptions", SPEECH),
    "transcription, streamed": ("/v1/audio/transcriptions", SPEECH | {"stream": "true"}),
    "translation": ("/v1/audio/translations", SPEECH | {"response_format": "verbose_json"}),
}
GETS = ("/", "/page.css", "/page.js", "/health", "/metrics", "/v1/models", "/v1/models/tiny")


def replies(folder, whisper):
    """The status and body of each."""
    tokenizer_of(TAGGED).save_pretrained(tiny.save(folder, max_position_embeddings=1024))
    sound = write(folder / "sound.wav", babble(1)).read_bytes()
    models = (
        ServedModel("tiny", LLM(folder, threads=1)),
        ServedModel("whisper", LLM(whisper, threads=1)),
    )
    with (
        hosted(*models) as host,
        httpx2.Client(base_url=host.url, trust_env=False, timeout=60) as client,
    ):
        found = {name: client.post(path, json=body) for name, (path, body) in POSTS.items()}
        for name, (path, form) in UPLOADS.items():
            found[name] = client.post(path, data=form, files={"file": sound})
        found |= {path: client.get(path) for path in GETS}
        metrics = {sample.name: 0 for sample in host.samples() if "foredraft" in sample.name}
    bodies = {name: (reply.status_code, _body(reply)) for name, reply in found.items()}
    return bodies | {"/metrics": (found["/metrics"].status_code, metrics)}


def _body(reply):
    if reply.headers["Content-Type"].startswith("text/event-stream"):
        return [json.loads(line[6:]) for line in reply.text.split("\n") if line[:7] == "data: {"]
    return reply.json() if reply.headers["Content-Type"] == "application/json" else reply.text
