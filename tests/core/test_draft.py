from foredraft.core.draft import ROOT, Draft, Guess

# The branches 10 11 13, 10 14 and 12 15.
TREE = Draft([Guess(10), Guess(11, 0), Guess(12), Guess(13, 1), Guess(14, 0), Guess(15, 2, "x")])


def test_a_child_is_found_only_under_its_own_parent():
    assert TREE.children(ROOT) == [0, 2]
    assert (TREE.child(0, 14), TREE.child(2, 14), TREE.child(ROOT, 14)) == (4, None, None)


def test_a_branch_runs_from_the_root_to_its_node():
    assert (TREE.branch(ROOT), TREE.branch(3), TREE.branch(5)) == ([], [10, 11, 13], [12, 15])
    assert TREE.depths() == [1, 2, 1, 3, 2, 2]


def test_trimming_keeps_every_shallow_branch():
    trimmed = TREE.within(2)
    branches = [trimmed.branch(node) for node in range(len(trimmed.guesses))]
    assert branches == [[10], [10, 11], [12], [10, 14], [12, 15]]
    assert trimmed.guesses[-1].drafter == "x"
    assert (TREE.within(0), TREE.within(3)) == (Draft(), TREE)
