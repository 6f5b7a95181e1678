import math
import shutil

import numpy as np
import pytest

from foredraft import LLM, ForedraftError

BAD_VALUES = {
    "max_tokens": [0, -1, 1.5, True, "3"],
    "min_tokens": [-1, 0.5],
    "no_repeat_ngram_size": [-1, "3"],
    "temperature": [-0.1, math.nan, math.inf, "hot"],
    "top_k": [-1, 0.5],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 2, math.nan],
    "repetition_penalty": [0, -1, math.inf, math.nan],
    "seed": [-1, 2**64, 0.5],
    "gamma": [-1, 10**6, "many", 2.0, np.arange(3)],
    "stop": ["", [1], ["a"] * 1000, "a" * 10**6, b"a"],
    "prediction": [[1, 2], "a" * 10**6],
    "draft": [3, [None], ["lookup"] * 100],
    "subdraft": [3],
    "verify": ["lenient!", ["match"]],
}


def tokens(llm, **options):
    return llm.generate("Hello", **{"max_tokens": 24, **options}).token_ids


@pytest.mark.parametrize("name", BAD_VALUES)
def test_an_option_out_of_range_is_named_in_a_short_message(llm, name):
    for value in BAD_VALUES[name]:
        for call in (llm.generate, llm.stream):
            with pytest.raises(ForedraftError, match=name) as refusal:
                call("Hello", **{name: value})
            assert len(str(refusal.value)) < 200


def test_an_unknown_option_lists_the_valid_ones(llm):
    with pytest.raises(ForedraftError, match=r"max_new_tokens.*max_tokens"):
        tokens(llm, max_new_tokens=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "int3.*stored, int8, int4"),
        ({"verify": "trust"}, "trust.*match, rejection"),
        ({"runtime": "tpu"}, "tpu.*auto, native"),
        ({"threads": 0}, "threads must be"),
        ({"gamma": -1}, "gamma must be"),
        ({"model": None}, "Hub id, a path"),
    ],
)
def test_a_bad_setting_is_refused_before_the_model_is_looked_for(tmp_path, options, message):
    with pytest.raises(ForedraftError, match=message):
        LLM(**{"model": tmp_path / "missing", **options})


def test_numpy_numbers_and_none_are_understood(llm):
    given = {"temperature": np.float32(0.5), "seed": np.uint64(2**64 - 1), "top_k": None}
    assert tokens(llm, **given) == tokens(llm, temperature=0.5, seed=2**64 - 1)


def test_a_request_without_a_seed_draws_one(llm):
    assert tokens(llm, temperature=5) != tokens(llm, temperature=5)


def test_sampling_follows_the_generation_config(llm, configured):
    written = {"temperature": 1.7, "top_k": 30, "top_p": 0.8, "repetition_penalty": 1.5}
    sampled = configured(do_sample=True, **written)
    assert tokens(sampled, seed=1) == tokens(llm, seed=1, **written)
    assert tokens(sampled, seed=1, top_k=0) == tokens(llm, seed=1, **{**written, "top_k": 0})
    assert tokens(sampled, temperature=0) == tokens(llm, repetition_penalty=1.5)


def test_there_is_no_implicit_top_k(llm, configured):
    generated = tokens(configured(do_sample=True), seed=1)
    assert generated == tokens(llm, seed=1, temperature=1, top_k=0)
    assert generated != tokens(llm, seed=1, temperature=1, top_k=50)


def test_without_do_sample_only_a_temperature_turns_sampling_on(llm, configured):
    greedy = configured(temperature=2.0, top_k=5)
    assert tokens(greedy) == tokens(llm, temperature=0)
    assert tokens(greedy, temperature=3, seed=1) == tokens(llm, temperature=3, top_k=5, seed=1)


def test_a_filter_that_greedy_decoding_ignores_is_warned_about_once(configured, caplog):
    greedy = configured(top_k=5)
    expected = tokens(greedy, top_p=0.9, temperature=0)
    assert tokens(greedy) == expected
    assert not caplog.messages
    assert tokens(greedy, top_p=0.9) == tokens(greedy, top_p=0.9) == expected
    (message,) = caplog.messages
    assert "top_p" in message
    assert "temperature" in message


def test_any_end_token_of_the_generation_config_ends_the_answer(llm, configured):
    generated = tokens(llm)
    result = configured(eos_token_id=[generated[9], generated[5]]).generate(
        "Hello", draft="self:int8", gamma=8
    )
    assert (result.token_ids, result.finish_reason) == (
        generated[: generated.index(generated[5]) + 1],
        "stop",
    )


def test_the_model_config_supplies_a_missing_end_token(checkpoint, llm, tmp_path):
    generated = tokens(llm)[:3]
    folder = shutil.copytree(
        checkpoint("llama", chat=True, eos_token_id=generated[-1]), tmp_path / "m"
    )
    (folder / "generation_config.json").write_text("{}")
    result = LLM(folder, threads=1).generate("Hello")
    assert (result.token_ids, result.finish_reason) == (generated, "stop")


def test_stop_strings_of_the_generation_config_hold_until_overridden(llm, configured):
    text = llm.generate("Hello", max_tokens=24).text
    stop = next(character for character in text if character.isascii())
    stopping = configured(stop_strings=[stop])
    assert stopping.generate("Hello").text == text[: text.index(stop)]
    assert tokens(stopping, stop=[]) == tokens(llm)


def test_settings_that_are_not_applied_are_warned_about(configured, caplog):
    configured(num_beams=1, typical_p=0.5)
    assert "typical_p" in caplog.text
    assert "num_beams" not in caplog.text


@pytest.mark.parametrize(
    "written",
    [{"top_p": 7}, {"eos_token_id": "</s>"}, {"suppress_tokens": [-1]}, {"min_length": "5"}],
    ids=str,
)
def test_a_damaged_generation_config_is_named(configured, written):
    with pytest.raises(ForedraftError, match=f"generation config.*{next(iter(written))}"):
        configured(**written)
