"""Checkpoints: their configs, tokenizers and tensors, and downloads from the Hub."""

import os

# Otherwise transformers warns on import that torch is missing, which is normal here.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
