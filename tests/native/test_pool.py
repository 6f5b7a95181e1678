import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from native.parts import KERNELS, chain, prefill, runtime, same_bits, text, transformer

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


@pytest.mark.parametrize("threads", [2, 3, 2 * os.cpu_count() + 1])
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
