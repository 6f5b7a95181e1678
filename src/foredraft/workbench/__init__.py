"""Tools that measure a model and its drafters."""
