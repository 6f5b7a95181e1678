"""Sources of guesses, and the two ways to make a draft from them: a tree or a chain."""
