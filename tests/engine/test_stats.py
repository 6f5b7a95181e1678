import pytest
from fakes import FakeModel, engine_for, finish, generate, knowing, reciting, scripted, start

from foredraft.core.draft import Draft, Guess
from foredraft.engine.stats import Totals

END = 256
SCRIPT = list(range(1, 100))


def stats_of(drafter, count=50, ends=(), **options):
    model = FakeModel(reciting(SCRIPT), **options)
    return generate(model, SCRIPT[:2], count, drafter, ends=ends).stats


def test_draft_tokens_after_a_rejected_one_count_as_drafted():
    # Five steps give two tokens each from four draft tokens, and the sixth ends at its first.
    stats = stats_of(knowing(SCRIPT, 4, right=1), ends={SCRIPT[13]})
    assert (stats.new_tokens, stats.steps, stats.drafted, stats.accepted) == (12, 7, 21, 6)
    assert (stats.acceptance_rate, stats.alpha) == (6 / 21, 6 / 11)
    assert (stats.acceptance_by_depth, stats.tokens_per_step) == ([1, 0], 12 / 7)


def test_draft_tokens_past_the_stop_do_not_count():
    stats = stats_of(knowing(SCRIPT, 40), ends={SCRIPT[5]})
    assert (stats.new_tokens, stats.drafted, stats.accepted) == (4, 3, 3)
    assert (stats.acceptance_rate, stats.alpha, stats.acceptance_by_depth) == (1, 1, [1, 1, 1])


def test_draft_tokens_past_the_length_limit_do_not_count():
    stats = stats_of(knowing(SCRIPT, 40), count=10)
    assert (stats.new_tokens, stats.steps, stats.drafted, stats.accepted) == (10, 2, 8, 8)


def test_each_drafter_is_credited_with_its_own_draft_tokens():
    def tree(text):
        return Draft([Guess(0, drafter="poor"), Guess(SCRIPT[len(text)], drafter="good")])

    stats = stats_of(scripted(tree), count=7)
    counts = {name: (each.drafted, each.accepted) for name, each in stats.drafters.items()}
    assert counts == {"poor": (3, 0), "good": (3, 3)}
    assert (stats.acceptance_rate, stats.alpha) == (0.5, 1)


def test_speed_counts_tokens_after_the_first():
    stats = stats_of(knowing(SCRIPT, 4), count=21, cost=lambda rows: 3 if rows == 2 else 0.5)
    assert (stats.prompt_tokens, stats.prefill_seconds, stats.decode_seconds) == (2, 3, 2)
    assert stats.tokens_per_second == pytest.approx(10)


def test_one_plain_token_has_no_rates():
    stats = stats_of(None, count=1)
    assert (stats.tokens_per_step, stats.tokens_per_second, stats.acceptance_rate) == (1, 0, 0)
    assert (stats.alpha, stats.acceptance_by_depth, stats.drafters) == (0, [], {})


def totals_of(drafter, count):
    engine = engine_for(FakeModel(reciting(SCRIPT)))
    stats = finish(engine, request := start(engine, SCRIPT[:2], count, drafter)).stats
    return stats, Totals.of(stats, request.answer.pieces)


def test_the_totals_of_one_request_give_its_stats_back():
    stats, totals = totals_of(knowing(SCRIPT, 4, right=2), 50)
    assert totals.stats() == stats


def test_rates_over_requests_are_weighted_by_their_counts():
    _, half = totals_of(knowing(SCRIPT, 2, right=1), 10)  # Four steps accept one of two.
    _, whole = totals_of(knowing(SCRIPT, 3), 5)  # One step accepts three of three.
    both = (half + whole).stats()
    assert (both.new_tokens, both.steps, both.drafted, both.accepted) == (15, 8, 11, 7)
    assert (both.alpha, both.acceptance_by_depth) == (7 / 11, [1, 1 / 5, 1])
    assert both.drafters["script"].accepted == 7
    assert both.tokens_per_second == 13 / (half.decode_seconds + whole.decode_seconds)
