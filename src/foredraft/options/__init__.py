"""Checks what callers pass, once, before any model is loaded."""
