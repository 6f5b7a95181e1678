"""A real Whisper for the tests."""

from functools import cache

from foredraft import LLM
from foredraft.api.llm import runner_of

TINY = "openai/whisper-tiny"


@cache
def load(name=TINY, **options):
    """Its encoder, which takes most of the time, runs once for each distinct window of audio."""
    llm, encoded = LLM(name, threads=1, **options), {}
    model = runner_of(llm).target
    opening = model.opening

    def cached_opening(source):
        if (key := source.samples.tobytes()) not in encoded:
            encoded[key] = yield from opening(source)
        return encoded[key].prefix(0)

    model.opening = cached_opening
    return llm
