"""The CPU runtime: Python describes a model, and the C++ core runs it."""
