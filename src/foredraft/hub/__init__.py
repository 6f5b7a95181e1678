"""A Hugging Face checkpoint: its files, configuration, tokenizer and tensors."""

import os

# Otherwise transformers warns on import that torch is missing, which is as it should be.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
