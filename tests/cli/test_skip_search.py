import json

import pytest
from typer.testing import CliRunner

from foredraft import ForedraftError, cli
from foredraft.workbench.skip_search import SkipSearch, SkipSetTiming


def invoke(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def search(checkpoint, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text(f"One\n{'x' * 999}\nTwo\n")
    model = ("--model", checkpoint(num_hidden_layers=4, eos_token_id=None), "--threads", 1)
    return model, ("skip-search", *model, "--prompts", prompts, "--out", tmp_path / "skips.json")


def test_the_file_that_it_writes_drafts(search, tmp_path, monkeypatch):
    model, command = search
    timings, seen = SkipSearch.timings, []

    def twelve(self, deadline):
        for timing, _ in zip(timings(self, deadline), range(12), strict=False):
            seen.append(timing)
            yield timing

    monkeypatch.setattr(SkipSearch, "timings", twelve)
    run = invoke(*command, "--max-tokens", 6)
    assert "Skipping" in run.stderr
    assert len({tuple(timing.skipped) for timing in seen}) > 4
    best = max(seen, key=lambda timing: timing.tokens_per_second)
    assert json.loads((tmp_path / "skips.json").read_text())["skip"] == best.skipped
    answer = invoke("generate", "Hi", *model, "--max-tokens", 9, "--json", *run.stdout.split())
    assert json.loads(answer.stdout)["stats"]["drafted"]


def test_an_interrupted_search_keeps_its_best(search, tmp_path, monkeypatch):
    def timings(self, deadline):
        yield from (
            SkipSetTiming([1], 5.0, 1.0),
            SkipSetTiming([2], 9.0, 1.0),
            SkipSetTiming([3], 7.0, 1.0),
        )
        raise KeyboardInterrupt

    monkeypatch.setattr(SkipSearch, "timings", timings)
    assert invoke(*search[1]).exit_code == 130
    assert json.loads((tmp_path / "skips.json").read_text())["skip"] == [2]


def test_a_search_ends_with_its_time(search):
    assert "No set was measured in time" in invoke(*search[1], "--minutes", 1e-9).stderr


def test_a_bad_path_is_found_before_the_model_is(tmp_path):
    for out, message in ((tmp_path, "exists"), (tmp_path / "no/where.json", "cannot be written")):
        with pytest.raises(ForedraftError, match=message):
            invoke("skip-search", "--model", "/missing", "--out", out)
