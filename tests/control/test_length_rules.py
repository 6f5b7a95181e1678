import pytest

from foredraft.control.length_rules import AdaptiveExit


def test_the_exit_threshold_moves_as_in_the_paper():
    length_rule = AdaptiveExit()
    assert (length_rule.min_token_probability, length_rule.max_length) == (0.6, 12)
    steps = [
        ((2, 4), 0.601),  # A = 0.5
        ((4, 4), 0.602),  # 0.75
        ((4, 4), 0.603),  # 0.875
        ((4, 4), 0.602),  # 0.9375
        ((12, 12), 0.602),  # All K were accepted.
        ((0, 0), 0.602),
        ((0, 3), 0.603),
    ]
    for outcome, threshold in steps:
        length_rule.update(*outcome)
        assert length_rule.min_token_probability == pytest.approx(threshold)
