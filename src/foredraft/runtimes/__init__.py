"""Implementations of the Model contract."""
