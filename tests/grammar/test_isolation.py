"""No grammar takes the process down, keeps memory, or holds up another request."""

import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from grammar.hostile import CHAINED, CRASHING, GREEDY, LATE, has_ended, workers
from server.hosting import until

from foredraft import LLM, ForedraftError
from foredraft.api.llm import runner_of
from foredraft.grammar import compiler, constraints
from foredraft.grammar.channel import Channel

WORDS = {"type": "string", "minLength": 60, "maxLength": 60}
SMALL = compiler.WorkerLimits(60, 64 << 20)  # Only memory ends a worker, and soon.


@pytest.fixture
def own(target):
    """A model, and a function that gives the workers which it has started."""
    gc.collect()
    others = workers()
    return LLM(target, threads=1), lambda: workers() - others


@pytest.fixture
def compilations(monkeypatch):
    sent, send = [], Channel.send

    def spy(channel, **fields):
        sent.extend([fields["grammar"]] if "grammar" in fields else [])
        send(channel, **fields)

    monkeypatch.setattr(Channel, "send", spy)
    return sent


@pytest.mark.parametrize("schema", [CHAINED, CRASHING, GREEDY], ids=["chained", "crash", "greedy"])
def test_a_schema_that_crashes_llguidance_is_refused(llm, schema):
    with pytest.raises(ForedraftError, match="too complex") as refusal:
        llm.stream([1], response_format=schema)
    assert refusal.value.option == "response_format"
    assert llm.generate([1], response_format={"const": [1]}).text == "[1]"


@pytest.mark.parametrize(
    "limits", [SMALL, compiler.WorkerLimits(0.05, 1 << 40)], ids=["memory", "time"]
)
@pytest.mark.parametrize("method", [{"draft": "none"}, {"draft": "self:int8", "gamma": 7}])
def test_a_grammar_that_exceeds_a_limit_late_fails_at_the_same_token(
    llm, monkeypatch, limits, method
):
    monkeypatch.setattr(constraints, "MATCHING", limits)
    monkeypatch.setattr(constraints, "DRAFTING", limits)
    pieces = []
    with pytest.raises(ForedraftError, match="too complex"):
        pieces.extend(llm.stream([1], response_format=LATE, **method))
    assert len(pieces) == 21


def test_a_schema_is_compiled_once_for_concurrent_requests(own, compilations):
    llm, started = own
    schema = {"enum": [f"value {n}" for n in range(2000)]}
    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda _: llm.generate([[1]] * 4, response_format=schema), range(4))
        texts = [result.text for results in batches for result in results]
    assert len(compilations) == 1
    assert {json.loads(text) for text in texts} <= set(schema["enum"])
    until(lambda: len(started()) == 2)  # The tokenizer's, and the compiled grammar's.


def test_a_compile_error_is_cached_but_a_crash_only_for_a_while(own, compilations, monkeypatch):
    def refused_twice():
        for schema in 2 * [CRASHING, {"type": "sandwich"}]:
            with pytest.raises(ForedraftError, match=r"too complex|sandwich"):
                own[0].stream([1], response_format=schema)
        return len(compilations)

    assert refused_twice() == 2
    monkeypatch.setattr(compiler, "_CRASH_EXPIRY_SECONDS", -1)
    assert refused_twice() == 4


def test_only_the_latest_grammars_are_cached(own, compilations, monkeypatch):
    llm, started = own
    monkeypatch.setattr(compiler, "_MAX_CACHED_GRAMMARS", 2)
    for value in (1, 2, 1, 3, 1, 2):
        assert llm.generate([1], response_format={"const": value}).text == str(value)
    assert len(compilations) == 4
    until(lambda: len(started()) == 3)
    monkeypatch.setattr(compiler, "_MAX_CACHED_BYTES", 1000)
    assert llm.generate([1], response_format={"enum": [str(n) * 9 for n in range(9999)]}).text
    until(lambda: len(started()) == 1)


def test_the_workers_end_with_their_model(target):
    gc.collect()
    others, llm = workers(), LLM(target, threads=1)
    next(stream := llm.stream([1], response_format=WORDS))
    assert len(workers() - others) == 3
    del llm, stream
    until(lambda: not workers() - others)


def test_the_workers_end_with_a_program_that_is_killed(target):
    code = (
        "import sys; sys.modules['torch'] = None; import foredraft\n"
        "stream = foredraft.LLM(sys.argv[1]).stream([1], response_format={'type': 'string'})\n"
        "print(next(stream).text, flush=True); input()"
    )
    others, pipe = workers(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code, target], stdin=pipe, stdout=pipe) as program:
        assert program.stdout.readline() == b'"\n'
        its_own = workers() - others
        program.kill()
    assert len(its_own) == 3
    until(lambda: all(map(has_ended, its_own)))


def test_workers_that_are_killed_are_replaced(own):
    llm, started = own
    expected = llm.generate([1], response_format=WORDS, draft="none").token_ids
    until(lambda: len(started()) == 2)
    lasting = started()
    stream = llm.stream([1], response_format=WORDS, draft="lookup", gamma=2)
    pieces = [next(stream) for _ in range(9)]
    for worker in started() - lasting:
        worker.kill()
    assert [piece.token_id for piece in (*pieces, *stream)] == expected
    for worker in lasting:
        worker.kill()
    until(lambda: all(map(has_ended, lasting)))
    assert llm.generate([1], response_format=WORDS).token_ids == expected


@pytest.mark.parametrize(
    "method",
    [
        {"draft": "none"},
        {"draft": "self:int8", "gamma": 3, "temperature": 1},
        {"beams": 3, "draft": "lookup", "gamma": 2},
    ],
    ids=["plain", "drafted", "beams"],
)
def test_a_slow_grammar_worker_blocks_no_other_request(own, method):
    llm, started = own
    options = {"response_format": WORDS, "seed": 1, **method}
    expected = llm.generate([1], **options).token_ids
    until(lambda: len(started()) == 2)
    scheduler = runner_of(llm).scheduler
    stopped = started()
    with ThreadPoolExecutor(1) as pool:
        try:
            for worker in stopped:
                worker.suspend()
            slow = pool.submit(llm.generate, [1], **options)
            until(lambda: scheduler.running)
            assert len(llm.generate([2], max_tokens=30).token_ids) == 30
            assert not slow.done()
        finally:
            for worker in stopped:
                worker.resume()
    assert slow.result().token_ids == expected
