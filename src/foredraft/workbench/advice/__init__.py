"""Predicts what each candidate drafter would gain, from one target answer to each prompt."""
