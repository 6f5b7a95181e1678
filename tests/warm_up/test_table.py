import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from foredraft.api.llm import runner_of
from foredraft.warm_up.building import building

PROMPT = "A question that no built-in prompt asks"


def size(llm):
    return len(runner_of(llm).table.latest())


def drafters(llm, **options):
    return set(llm.generate(PROMPT, max_tokens=12, gamma=2, **options).stats.drafters)


@pytest.fixture
def warm(load):
    llm = load()
    llm.warm_up()
    return llm


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("gamma", ["auto", 3])
def test_the_table_changes_no_token(warm, temperature, gamma):
    options = {"max_tokens": 60, "temperature": temperature, "seed": 4}
    drafted = warm.generate(PROMPT, gamma=gamma, **options)
    assert "ngram" in drafted.stats.drafters
    assert drafted.token_ids == warm.generate(PROMPT, draft="none", **options).token_ids


def test_a_real_model_takes_fewer_steps_after_warming_up(load, monkeypatch):
    monkeypatch.setattr("foredraft.warm_up.building.TABLE_TOKENS", 1200)
    llm = load("HuggingFaceTB/SmolLM2-135M-Instruct", weights="int8", prefix_cache_mb=0)

    def steps():
        prompts = ["What is a glacier?", "How do I clean a window?", "Why do onions sting?"]
        return sum(each.stats.steps for each in llm.generate(prompts, max_tokens=32, gamma=2))

    cold = steps()
    llm.warm_up()
    assert steps() < cold


def test_a_later_run_reads_the_table_and_builds_nothing(warm, load, passes):
    later = load()
    later.warm_up()
    assert not passes
    assert size(later) == size(warm) >= 600
    assert "ngram" in drafters(later)


def test_the_table_follows_the_weights_and_not_their_folder(
    warm, load, target, checkpoint, tmp_path
):
    assert size(load(shutil.copytree(target, tmp_path / "moved"))) == size(warm)
    assert size(load(checkpoint("llama", chat=True, eos_token_id=None, seed=1))) == 0


def test_nothing_of_a_request_gets_into_the_table(load, folder):
    tables = []
    for prompt in (None, "My password is swordfish"):
        llm = load(share_drafts=True)
        if prompt:
            llm.generate(prompt, max_tokens=30)
        llm.warm_up()
        llm.generate(prompt or PROMPT, max_tokens=30)
        tables.append(runner_of(load()).table.latest())
        shutil.rmtree(folder)
    for name in ("contexts", "successors", "probabilities"):
        np.testing.assert_array_equal(*(getattr(table, name) for table in tables))


def test_a_build_that_was_stopped_goes_on_with_other_prompts(load):
    with closing(building(runner_of(load()))) as passes:
        begun = sum(islice(passes, 25))
    later = load()
    before = runner_of(later).table.latest()
    assert 0 < len(before) == begun < 600
    later.warm_up()
    assert 600 <= size(later) < 600 + 12
    assert runner_of(later).table.latest().prompts > before.prompts > 0


def out_of_range(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | {"successors": arrays["successors"] + 257})


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(b""),
        lambda path: np.savez(path, contexts=np.zeros(3)),
        out_of_range,
    ],
)
def test_a_damaged_table_is_ignored_and_then_rebuilt(warm, load, folder, damage):
    [path] = folder.glob("ngrams-v1-*")
    damage(path)
    later = load()
    assert "ngram" not in drafters(later)
    later.warm_up()
    assert size(load()) >= 600


def test_an_unwritable_folder_keeps_the_table_in_memory_and_warns_once(load, folder, caplog):
    folder.write_text("A file lies in its place.")
    llm = load()
    llm.warm_up()
    assert "ngram" in drafters(llm)
    assert caplog.text.count("FOREDRAFT_CACHE") == 1


def test_two_builders_leave_one_whole_table(load, folder):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda llm: llm.warm_up(), [load(), load()]))
    assert len(list(folder.iterdir())) == 1
    assert size(load()) >= 600


@pytest.mark.parametrize(
    "options", [{"draft": "lookup"}, {"verify": "rejection", "temperature": 1, "seed": 1}]
)
def test_it_stays_out_where_it_is_not_asked_for_or_could_change_a_seeds_tokens(warm, options):
    assert "ngram" not in drafters(warm, **options)


@pytest.mark.parametrize("options", [{"kind": "gpt2"}, {"max_position_embeddings": 40}])
def test_a_model_without_a_chat_template_or_with_a_short_context_warms_up(
    load, checkpoint, options
):
    llm = load(checkpoint(**options))
    llm.warm_up()
    assert size(llm) >= 600


def test_a_model_that_no_prompt_fits_gets_no_table(load, checkpoint, folder):
    llm = load(checkpoint(chat=True, max_position_embeddings=4))
    llm.warm_up()
    assert not folder.exists()


@pytest.mark.parametrize(("kind", "said"), [("llama", "table has 6"), ("t5", "no use")])
def test_the_command_says_what_it_built(invoke, checkpoint, kind, said):
    status, out, err = invoke("warm-up", "--model", checkpoint(kind), "--threads", 1)
    assert (status, out) == (0, "")
    assert said in err
