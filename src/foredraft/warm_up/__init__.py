"""Builds the n-gram table from the answers that a model gives to built-in prompts."""
