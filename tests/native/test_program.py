import gc
import threading
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from native.parts import (
    CACHE_FORMATS,
    KERNELS,
    QUANTIZED,
    VOCABULARY,
    agreeing,
    chain,
    error,
    every_format,
    every_kernel_set,
    prefill,
    runtime,
    same_bits,
    text,
    transformer,
)

from foredraft import _native
from foredraft._native import Format


@cache
def program_for(kernels=KERNELS[0], format=Format.f32):
    return transformer(runtime(kernels), format)


@every_format
def test_vector_kernel_sets_agree_to_the_bit_and_are_close_to_portable(format):
    cache_format = Format.f16 if format in QUANTIZED else Format.f32
    logits = {name: prefill(program_for(name, format), text(70), cache_format) for name in KERNELS}
    for name in agreeing(format):
        assert same_bits(logits[name], logits[agreeing(format)[0]]), name
        # A last bit can tip the rounding of a quantized input.
        assert error(logits[name], logits["portable"]) < (0.02 if format in QUANTIZED else 1e-5)


@every_kernel_set
@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
@pytest.mark.parametrize(("start", "nodes"), [(0, 9), (59, 12), (64, 5), (40, 70)])
def test_node_has_the_bits_of_its_text_and_so_has_what_follows_a_gather(
    kernels, cache_format, start, nodes
):
    program, prompt, draft = program_for(kernels), text(start), text(nodes, seed=1)
    random = np.random.default_rng(start)
    parents = [int(random.integers(max(node - 4, -1), node)) for node in range(nodes)]
    slots = program.new_cache(cache_format)
    if prompt:
        program.forward([chain(slots, prompt, outputs=0)], [])
    logits = program.forward([(slots, start, parents, draft, nodes)], [])

    path = [nodes - 1]
    while parents[path[0]] >= 0:
        path.insert(0, parents[path[0]])
    slots.gather(start, [start + node for node in path])
    after = program.forward([chain(slots, [7], start + len(path))], [])
    expected = prefill(program, [*prompt, *(draft[node] for node in path), 7], cache_format)
    assert same_bits(np.vstack([logits[path], after]), expected[start:])


@every_kernel_set
def test_only_the_last_tokens_asked_for_get_logits(kernels):
    program, texts, outputs = program_for(kernels), [text(5), text(70, 1), text(9, 2)], [0, 2, 9]
    segments = [
        chain(program.new_cache(Format.f32), tokens, outputs=count)
        for tokens, count in zip(texts, outputs, strict=True)
    ]
    expected = np.vstack([prefill(program, texts[1])[-2:], prefill(program, texts[2])])
    assert same_bits(program.forward(segments, []), expected)
    assert program.forward(segments[:1], []).shape == (0, VOCABULARY)


@given(st.sampled_from(KERNELS), st.sampled_from(Format), st.sets(st.integers(0, 6), min_size=1))
def test_trimmed_head_scores_its_panels_alike_and_rules_out_the_rest(kernels, format, panels):
    program = program_for(kernels, format)
    whole = prefill(program, text(3))
    trimmed = program.forward([chain(program.new_cache(Format.f32), text(3))], sorted(panels))
    scored = ~np.isneginf(trimmed[0])
    scored_panels = set((np.flatnonzero(scored) // _native.LANES).tolist())
    assert panels <= scored_panels
    assert len(scored_panels - panels) <= len(panels) % 2  # Panels are multiplied in pairs.
    assert same_bits(trimmed[:, scored], whole[:, scored])
    assert np.isneginf(trimmed[:, ~scored]).all()


@every_format
def test_taps_cover_every_token_and_change_no_logit(format):
    program, texts = program_for(format=format), [text(70), text(5, 1)]

    def run(texts, outputs, taps):
        segments = [chain(program.new_cache(Format.f32), each, outputs=outputs) for each in texts]
        return program.forward_hidden(segments, [], taps)

    logits, hidden = run(texts, 1, [4, 0, 4])
    assert same_bits(logits, run(texts, 1, [])[0])
    for tap, found in zip([4, 0, 4], hidden, strict=True):
        assert same_bits(found, np.vstack([run([each], None, [tap])[1][0] for each in texts]))


def test_tap_of_a_bypassed_value_gives_the_earlier_one():
    program = transformer(runtime(), streams=(streams := []))
    shorter = program.bypassing([(streams[2], streams[1])])
    _, hidden = shorter.forward_hidden([chain(program.new_cache(Format.f32), text(9))], [], [1, 2])
    assert same_bits(*hidden)


@every_format
def test_any_number_of_threads_gives_a_format_the_same_bits(format):
    alone = prefill(transformer(runtime(threads=1), format), text(70))
    assert same_bits(prefill(transformer(runtime(threads=3), format), text(70)), alone)


def test_cache_grows_and_shrinks_by_pages():
    program = program_for()
    slots = program.new_cache(Format.f32)
    assert slots.capacity == 0
    program.forward([chain(slots, text(129))], [])
    assert slots.capacity == 3 * _native.PAGE_SLOTS
    slots.release_after(65)
    assert slots.capacity == 2 * _native.PAGE_SLOTS
    found = program.forward([chain(slots, text(129)[65:], 65)], [])
    assert same_bits(found, prefill(program, text(129))[65:])


@pytest.mark.parametrize("slots", [0, 5, 64, 129])
def test_prefix_of_a_cache_continues_alike_and_leaves_the_original_alone(slots):
    program, tokens = program_for(), text(129)
    original = program.new_cache(Format.f32)
    program.forward([chain(original, tokens)], [])
    copy = original.prefix(slots)
    assert copy.bytes == -(-slots // _native.PAGE_SLOTS) * original.page_bytes
    for own, start in [(copy, slots), (original, 129)]:
        found = program.forward([chain(own, [7, 8], start)], [])
        assert same_bits(found, prefill(program, [*tokens[:start], 7, 8])[start:])


@pytest.mark.parametrize("skipped", [(0, 1), (2, 3), (4, 5), (0, 1, 2, 3)])
def test_bypassing_layers_gives_a_shorter_model_that_takes_the_same_caches(skipped):
    """All the layers have the same weights, so it does not matter which are left."""
    whole = transformer(runtime(), layers=3, streams=(streams := []))
    shorter = whole.bypassing([(streams[i + 1], streams[i]) for i in skipped])
    cache = whole.new_cache(Format.f32)
    del whole
    expected = prefill(transformer(runtime(), layers=3 - len(skipped) // 2), text(9))
    assert same_bits(shorter.forward([chain(cache, text(9))], []), expected)


def test_bypassing_refuses_a_shortcut_that_leads_nowhere():
    program = transformer(runtime(), layers=1, streams=(streams := []))
    first, second, last = streams
    for shortcut in [(first, second), (first, first), (second, -1), (second, 0), (last + 9, first)]:
        with pytest.raises(ValueError, match="shortcut"):
            program.bypassing([shortcut])


def test_narrow_caches_are_smaller_and_close_to_float32():
    wide, half, byte = (program_for().new_cache(format).page_bytes for format in CACHE_FORMATS)
    assert wide == 2 * half
    assert half / 2 < byte < 0.6 * half  # A key or value of 18 has a scale too.
    exact, *narrow = (prefill(program_for(), text(70), format) for format in CACHE_FORMATS)
    assert 0 < error(narrow[0], exact) < 1e-3 < error(narrow[1], exact) < 0.02


def test_program_keeps_its_runtime_and_weights_alive():
    program = transformer(_native.Runtime(KERNELS[0], 2))
    gc.collect()
    assert same_bits(prefill(program, text(20)), prefill(program_for(), text(20)))


def test_logits_outlive_the_next_pass_and_the_program():
    program = transformer(runtime())
    logits = prefill(program, text(4))
    prefill(program, text(90, seed=1))
    del program
    assert same_bits(logits, prefill(program_for(), text(4)))


def test_interrupted_pass_raises_and_leaves_the_kv_cache_as_it_was():
    own = _native.Runtime(KERNELS[0], 2)
    program, prompt = transformer(own, Format.f32), text(9)
    slots = program.new_cache(Format.f32)
    program.forward([chain(slots, prompt, outputs=0)], [])

    def pass_until_interrupted():
        while True:
            program.forward([chain(slots, text(60, seed=1), len(prompt))], [])

    interrupter = threading.Timer(0.01, setattr, (own, "interrupted", True))
    interrupter.start()
    with pytest.raises(InterruptedError):
        pass_until_interrupted()
    interrupter.join()
    with pytest.raises(InterruptedError):
        program.forward_hidden([chain(slots, [7], len(prompt))], [], [])

    own.interrupted = False
    after = program.forward([chain(slots, [7], len(prompt))], [])
    assert same_bits(after, prefill(program, [*prompt, 7])[-1:])
