"""Predicts what each candidate draft would gain, from one answer of the target to each prompt."""
