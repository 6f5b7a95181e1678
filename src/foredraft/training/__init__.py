"""Trains a draft towards its target. See docs/distill.md."""
