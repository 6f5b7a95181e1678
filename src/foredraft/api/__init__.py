"""The front door: `LLM` and `decode`."""
