import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import Queue

import pytest

from foredraft import LLM
from foredraft.api.llm import runner_of
from foredraft.core.contracts import PREFILL_CHUNK
from foredraft.options.checks import checked
from foredraft.requests.prompts import TokenizedPrompt
from foredraft.runtimes.native.encoder import NativeEncoder
from foredraft.runtimes.native.model import NativeModel

SHARED = list(range(100, 180))


def options_of(n):
    return {"max_tokens": 10 + n, "temperature": 0.9, "seed": n, "logprobs": 1}


def test_a_seeded_request_is_the_same_alone_and_among_others_cold_or_warm(target):
    prompts = [[*SHARED[: 5 * n], n] for n in range(17)]
    cold = LLM(target, draft="none", prefix_cache_mb=0, threads=1)
    alone = [cold.generate(prompt, **options_of(n)) for n, prompt in enumerate(prompts)]
    assert not any(result.stats.cached_tokens for result in alone)
    llm = LLM(target, draft=["lookup", "recycle", "self:int8"], threads=1)
    for _ in range(2):
        with ThreadPoolExecutor(17) as pool:
            crowd = list(pool.map(lambda n: llm.generate(prompts[n], **options_of(n)), range(17)))
        assert [(r.token_ids, r.logprobs) for r in crowd] == [
            (r.token_ids, r.logprobs) for r in alone
        ]
    assert [r.stats.cached_tokens for r in crowd] == [5 * n for n in range(17)]


def test_requests_join_and_leave_between_steps(target, passes):
    llm = LLM(target, draft="none", threads=1)
    long = llm.stream([1], max_tokens=20)
    next(long)
    llm.generate([2], max_tokens=3)
    list(long)
    assert [len(segments) for _, segments in passes] == [1, 2, 2, 2, *[1] * 16]


def test_no_more_than_max_batch_share_a_pass(target, passes):
    results = LLM(target, draft="none", max_batch=3).generate([[n] for n in range(7)], max_tokens=2)
    assert [len(segments) for _, segments in passes] == [3, 3, 3, 3, 1, 1]
    assert len(results) == 7


def test_a_stream_keeps_moving_while_a_long_prompt_is_read(target, passes):
    llm = LLM(target, draft="none", threads=1)
    stream = llm.stream([1], max_tokens=30)
    next(stream)
    llm.generate([2] * 240, max_tokens=1)
    assert [[len(s.tokens) for s in segments] for _, segments in passes[1:]] == [[1, 48]] * 5


def test_a_stream_that_is_not_read_pauses_and_blocks_nobody(target, passes):
    llm = LLM(target, draft="none", max_batch=1, threads=1)
    stream = llm.stream([1], max_tokens=200)
    first = next(stream)
    llm.generate([2], max_tokens=5)
    assert len(passes) == 1 + 32 + 5
    tokens = [piece.token_id for piece in (first, *stream)]
    assert tokens == llm.generate([1], max_tokens=200).token_ids


def test_prompts_that_arrive_together_read_their_shared_start_once(target):
    results = LLM(target, threads=1).generate([[*SHARED, n] for n in range(4)], max_tokens=5)
    assert [result.stats.cached_tokens for result in results] == [0, 80, 80, 80]


def test_a_conversation_keeps_its_cache_while_others_come_between(target):
    llm = LLM(target, threads=1)
    answer = llm.generate([*SHARED, 1], max_tokens=9).token_ids
    assert llm.generate([*SHARED[:20], 2], max_tokens=9).stats.cached_tokens == 20
    assert llm.generate([*SHARED, 1, *answer, 3], max_tokens=1).stats.cached_tokens == 89


def test_kept_prefixes_stay_within_their_budget_and_the_oldest_go(target):
    llm = LLM(target, draft="none", prefix_cache_mb=0.1, threads=1)
    for n in range(40):
        llm.generate([n] * 20, max_tokens=2)
        assert 0 < sum(entry.bytes for entry in runner_of(llm).prefix_cache.idle) <= 100_000
    cached = [llm.generate([n] * 20, max_tokens=1).stats.cached_tokens for n in (38, 0)]
    assert cached == [19, 0]


@pytest.mark.parametrize("sharing", [False, True])
def test_one_answer_drafts_for_another_only_if_that_is_allowed(target, sharing):
    llm = LLM(target, draft="lookup", gamma=4, share_drafts=sharing, threads=1)
    first, second = (llm.generate([1], max_tokens=41, repetition_penalty=100) for _ in range(2))
    assert first.token_ids == second.token_ids
    assert (first.stats.steps, second.stats.steps) == (41, 9 if sharing else 41)


@pytest.mark.parametrize("where", ["pass", "rule", "listener"])
def test_one_requests_failure_harms_no_other(target, llm, where):
    runner, events = runner_of(LLM(target, threads=1)), [Queue() for _ in range(3)]
    requests = [runner.request(TokenizedPrompt([n + 1]), {"max_tokens": 12}) for n in range(3)]
    listeners = [queue.put for queue in events]

    def fail(*_):
        raise RuntimeError("broken")

    if where == "pass":
        requests[1] = replace(requests[1], prompt=TokenizedPrompt([999]))
    elif where == "rule":
        requests[1] = runner.request(TokenizedPrompt([2], constraints=[fail]), {})
    else:
        listeners[1] = fail
    for request, listener in zip(requests, listeners, strict=True):
        runner.submit(request, listener)
    with runner.scheduler.serving():
        for n in (0, 2):
            while not (result := events[n].get(timeout=30)[-1].result):
                pass
            assert result.token_ids == llm.generate([n + 1], max_tokens=12).token_ids
    assert (runner.scheduler.running, runner.scheduler.waiting) == (0, 0)
    assert where == "listener" or isinstance(events[1].get_nowait(), Exception)


def test_a_cancelled_request_frees_its_cache_at_once(target):
    llm = LLM(target, prefix_cache_mb=0, threads=1)
    stream = llm.stream([1])
    next(stream)
    cache = weakref.ref(runner_of(llm).scheduler._started[0].running.entry.cache)
    gc.disable()
    try:
        stream.close()
        assert cache() is None
        model = weakref.ref(runner_of(llm).target)
        del llm, stream
        assert model() is None
    finally:
        gc.enable()


def test_callers_that_wait_are_served_by_the_background_thread(target, llm, monkeypatch):
    served, threads = LLM(target, threads=1), set()
    engine = runner_of(served).engine
    step = engine.step
    monkeypatch.setattr(
        engine, "step", lambda *a: (threads.add(threading.current_thread()), step(*a))
    )
    with runner_of(served).scheduler.serving():
        pieces = list(served.stream([1], max_tokens=100))
    assert pieces[-1].result.token_ids == llm.generate([1], max_tokens=100).token_ids
    assert [thread.name for thread in threads] == ["foredraft-engine"]


def started(llm, prompt, **options):
    """A request that has been submitted, and the pieces or errors that it has been given."""
    runner, events = runner_of(llm), []
    request = runner.request(runner.prompts.prompt(prompt, True), checked(options))
    return runner.submit(request, events.append), events


def steps_until(llm, done):
    """Takes steps, and counts them."""
    count = 0
    while not done():
        count += 1
        with runner_of(llm).scheduler.between_steps():
            runner_of(llm).scheduler.step()
    return count


@pytest.fixture(scope="module")
def roomy(checkpoint):
    return checkpoint("llama", chat=True, eos_token_id=None, max_position_embeddings=8192)


@pytest.mark.parametrize(("length", "most"), [(2, 1), (500, 4)])
def test_a_short_prompt_overtakes_long_ones(roomy, length, most):
    llm = LLM(roomy, draft="none", threads=1)
    long = [started(llm, [n] * 8000, max_tokens=1) for n in (1, 2)]
    steps_until(llm, lambda: long[0][0].running)
    _, events = started(llm, [3] * length, max_tokens=2)
    assert steps_until(llm, lambda: events) <= most
    assert long[0][0].running.entry.cache.length >= PREFILL_CHUNK * 1.5
    assert long[1][0].running is None


def test_a_chats_next_turn_is_as_short_as_its_new_tokens(roomy):
    llm = LLM(roomy, draft="none", threads=1)
    llm.generate([5] * 2000, max_tokens=1)
    long, _ = started(llm, [1] * 3000, max_tokens=1)
    steps_until(llm, lambda: long.running)
    _, events = started(llm, [5] * 2000 + [6] * 9, max_tokens=2)
    assert steps_until(llm, lambda: events) == 1


def test_short_prompts_that_never_end_do_not_starve_a_long_one(roomy):
    llm = LLM(roomy, draft="none", prefix_cache_mb=0, threads=1)
    _, events = started(llm, [1] * 10 * PREFILL_CHUNK, max_tokens=1)
    assert steps_until(llm, lambda: events or not started(llm, [2] * 300, max_tokens=1)) <= 20


@pytest.mark.parametrize(
    "options", [{"gamma": 3}, {"gamma": 2, "beams": 2}], ids=["chain", "beams"]
)
def test_a_draft_models_long_prefill_takes_turns_with_other_requests(roomy, passes, options):
    llm = LLM(roomy, draft=roomy, threads=1)
    expected = llm.generate([1] * 1500, max_tokens=6, **{**options, "gamma": 0}).token_ids
    passes.clear()
    started(llm, [2], draft="none")
    result = llm.generate([1] * 1500, max_tokens=6, **options)
    target = runner_of(llm).target
    request = "".join(
        "t" if model is target else "D" * (len(s[0].tokens) > 99) for model, s in passes
    )
    assert (request.count("D"), "DD" in request) == (6, False)
    assert (result.token_ids, result.stats.accepted > 0) == (expected, True)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_others_go_on_beside_a_long_source_and_its_client_can_leave(checkpoint, monkeypatch, kind):
    monkeypatch.setattr("foredraft.runtimes.native.encoder.SLICE_SECONDS", 0)
    folder = checkpoint(kind, eos_token_id=None, max_position_embeddings=4000)
    llm, source = LLM(folder, draft="none", threads=1), [n % 200 for n in range(3000)]
    long, heard = started(llm, source, max_tokens=2)
    assert len(llm.generate([3, 4], max_tokens=5).token_ids) == 5
    assert (long.starting is not None, heard) == (True, [])
    work = weakref.ref(long.starting)
    long.cancel()
    assert (work(), runner_of(llm).scheduler.running) == (None, 0)


def test_answers_to_one_long_source_wait_for_one_encoding(checkpoint, monkeypatch):
    monkeypatch.setattr("foredraft.runtimes.native.encoder.SLICE_SECONDS", 0)
    runs, run = [], NativeEncoder.run
    monkeypatch.setattr(NativeEncoder, "run", lambda *a, **k: runs.append(1) or run(*a, **k))
    results = LLM(checkpoint("t5"), draft="none").generate([[7] * 99] * 3, max_tokens=9)
    assert len(runs) == len({tuple(result.token_ids) for result in results}) == 1


def test_a_batched_pass_that_fails_is_logged_without_its_message(target, monkeypatch, caplog):
    forward = NativeModel.forward

    def alone_only(model, segments):
        if len(segments) > 1:
            raise RuntimeError(f"a {'secret'}")
        return forward(model, segments)

    monkeypatch.setattr(NativeModel, "forward", alone_only)
    assert len(LLM(target, draft="none").generate([[1], [2]], max_tokens=1)) == 2
    assert "2 requests" in caplog.text
    assert "RuntimeError" in caplog.text
    assert "a secret" not in caplog.text


def test_a_failure_to_admit_a_request_fails_that_one_alone(target, monkeypatch):
    def exhausted():
        raise OSError("Too many open files")

    llm = LLM(target, draft="none", threads=1)
    monkeypatch.setattr("foredraft.engine.admission.free_memory", exhausted)
    (_, first), (_, second) = (started(llm, [n], max_tokens=2) for n in (1, 2))
    assert steps_until(llm, lambda: len(first) == 2) == 2
    assert [type(event) for event in second] == [OSError]
