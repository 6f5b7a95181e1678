import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from native.parts import (
    KERNELS,
    chain,
    matrix,
    normal,
    prefill,
    runtime,
    same_bits,
    text,
    transformer,
)

from foredraft import _native
from foredraft._native import Format

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads thread states from /proc")


def expected(tokens):
    return prefill(transformer(runtime(threads=1)), tokens)


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def states(threads):
    """Each thread's state, and how often it has left a core."""
    lines = (Path(f"/proc/self/task/{id}/status").read_text().splitlines() for id in threads)
    return [[line for line in each if "State:" in line or "ctxt_" in line] for each in lines]


def eventually(holds):
    for _ in range(1000):
        if holds():
            return True
        time.sleep(0.02)
    return False


def fall_asleep(threads):
    def stay_asleep():
        before = states(threads)
        time.sleep(0.02)
        return states(threads) == before and all("sleeping" in state[0] for state in before)

    return eventually(stay_asleep)


@pytest.mark.parametrize("threads", [2, 3, 2 * os.cpu_count() + 1, 70])
def test_any_number_of_threads_gives_the_same_bits(threads):
    program = transformer(_native.Runtime(KERNELS[0], threads))
    assert same_bits(prefill(program, text(140)), expected(text(140)))


@on_linux
def test_idle_workers_sleep_and_wake_for_the_next_pass():
    before = thread_ids()
    program = transformer(_native.Runtime(KERNELS[0], 3))
    workers = sorted(thread_ids() - before)
    assert len(workers) == 2
    for _ in range(2):
        assert fall_asleep(workers)
        assert same_bits(prefill(program, text(70)), expected(text(70)))


@on_linux
def test_workers_end_with_their_runtime():
    before = thread_ids()
    own = _native.Runtime(KERNELS[0], 4)
    workers = thread_ids() - before
    assert len(workers) == 3
    del own
    assert eventually(lambda: not workers & thread_ids())


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_can_use_and_drop_a_model_whose_workers_stayed_behind():
    before = thread_ids()
    programs = [transformer(_native.Runtime(KERNELS[0], 3))]
    logits = prefill(programs[0], text(70))
    assert fall_asleep(sorted(thread_ids() - before))

    def in_child():
        assert same_bits(prefill(programs.pop(), text(70)), logits)

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert same_bits(prefill(programs[0], text(70)), logits)


def test_callers_on_several_threads_do_not_disturb_each_other():
    programs = [transformer(runtime()), transformer(runtime())]

    def decode(seed):
        program, tokens = programs[seed % 2], text(70, seed)
        slots = program.new_cache(Format.f32)
        for position, token in enumerate(tokens):
            logits = program.forward([(slots, position, [-1, -1], [0, token], 1)], [])
            slots.gather(position, [position + 1])
        return logits

    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(decode, range(4)))
    for seed, logits in enumerate(found):
        assert same_bits(logits, expected(text(70, seed))[-1:])


def test_cache_released_by_another_thread_is_never_read_after():
    program = transformer(runtime())
    slots, logits = program.new_cache(Format.f32), expected(text(70))
    with ThreadPoolExecutor(1) as other:
        passes = [other.submit(program.forward, [chain(slots, text(70))], []) for _ in range(10)]
        while not passes[-1].done():
            slots.release_after(0)
    assert all(same_bits(each.result(), logits) for each in passes)


@on_linux
def test_workers_keep_to_their_cpus_and_impossible_ones_are_ignored():
    before, allowed = thread_ids(), os.sched_getaffinity(0)
    own = _native.Runtime(KERNELS[0], 3)
    for cpus in [max(allowed)], [], [1023], [-1], [1 << 20]:
        own.place(cpus, [])
    assert [os.sched_getaffinity(int(id)) for id in thread_ids() - before] == [{max(allowed)}] * 2
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize("nodes", [[0], [0, 1], [900], [-1, 1 << 20]])
def test_weights_load_whether_or_not_their_numa_nodes_exist(nodes):
    own, values = _native.Runtime(KERNELS[0], 1), normal(300, 300)
    own.place([], nodes)
    rows = _native.embed_tokens(matrix(own, Format.f32, values)[0])
    assert same_bits(_native.evaluate(own, rows, [0, 299], []), values[[0, 299]])


def test_pool_that_lends_a_core_still_computes_and_ends():
    _native.lend_core(True)
    try:
        logits = prefill(transformer(_native.Runtime(KERNELS[0], 2)), text(70))
    finally:
        _native.lend_core(False)
    assert same_bits(logits, expected(text(70)))


def test_recording_times_each_task_and_changes_no_bits():
    own = _native.Runtime(KERNELS[0], 1)
    program = transformer(own)
    assert own.record(16) == []
    logits = prefill(program, text(70))
    *regions, rest = own.record(0)
    assert len(regions[-1]) >= 3
    assert len(rest) == 1
    assert min(map(min, regions)) >= 0
    assert same_bits(logits, prefill(program, text(70)))
    assert own.record(0) == []
