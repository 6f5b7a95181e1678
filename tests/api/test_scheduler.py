import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import Queue

import pytest

from foredraft import LLM
from foredraft.api.prompts import Encoded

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
        assert 0 < sum(slot.bytes for slot in llm._runner.slots.idle) <= 100_000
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
    runner, events = LLM(target, threads=1)._runner, [Queue() for _ in range(3)]
    orders = [runner.order(Encoded([n + 1]), {"max_tokens": 12}) for n in range(3)]
    listeners = [queue.put for queue in events]

    def fail(*_):
        raise RuntimeError("broken")

    if where == "pass":
        orders[1] = replace(orders[1], prompt=Encoded([999]))
    elif where == "rule":
        orders[1] = runner.order(Encoded([2], constraints=[fail]), {})
    else:
        listeners[1] = fail
    for order, listener in zip(orders, listeners, strict=True):
        runner.scheduler.submit(order, listener)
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
    cache = weakref.ref(llm._runner.scheduler._started[0].task.slot.cache)
    gc.disable()
    try:
        stream.close()
        assert cache() is None
        model = weakref.ref(llm._runner.engine.model)
        del llm, stream
        assert model() is None
    finally:
        gc.enable()


def test_callers_that_wait_are_served_by_the_background_thread(target, llm, monkeypatch):
    served, threads = LLM(target, threads=1), set()
    engine = served._runner.engine
    step = engine.step
    monkeypatch.setattr(
        engine, "step", lambda *a: (threads.add(threading.current_thread()), step(*a))
    )
    with served._runner.scheduler.serving():
        pieces = list(served.stream([1], max_tokens=100))
    assert pieces[-1].result.token_ids == llm.generate([1], max_tokens=100).token_ids
    assert [thread.name for thread in threads] == ["foredraft-engine"]
