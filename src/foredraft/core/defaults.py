"""Defaults that the command line shows without importing the engine."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_SPEECH_MODEL = "openai/whisper-small"
