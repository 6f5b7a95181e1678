"""What `Tokenizer` uses of a transformers tokenizer, straight from the tokenizers library.

transformers takes longer to import, and to copy a vocabulary, than the vocabulary takes to build.
Here it only renders chat templates, in its sandbox, and saves.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers


class GgufTokenizer:
    def __init__(
        self, backend: Any, named: Mapping[str, str], chat_template: str | dict[str, str] | None
    ) -> None:
        """`named` has the text of `eos_token` and its like. They are matched as a whole."""
        self.backend_tokenizer, self.chat_template, self._named = backend, chat_template, named
        added = {each.content for each in self.added_tokens_decoder.values()}
        backend.add_special_tokens([text for text in named.values() if text not in added])
        ids = {role: backend.token_to_id(text) for role, text in named.items()}
        self.eos_token_id, self.all_special_ids = ids.get("eos_token"), list(ids.values())

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return dict(self.backend_tokenizer.get_added_tokens_decoder())

    def get_vocab(self) -> Any:
        return self.backend_tokenizer.get_vocab()

    def encode(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> Any:
        [encoding] = self.backend_tokenizer.encode_batch_fast(  # It releases the GIL.
            [text], add_special_tokens=add_special_tokens
        )
        return encoding.ids

    def decode(
        self,
        tokens: Sequence[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool = False,
    ) -> Any:
        return self.backend_tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def apply_chat_template(self, messages: Sequence[Any], **options: Any) -> Any:
        return self._without_vocabulary.apply_chat_template(messages, **options)

    def save_pretrained(self, folder: Path) -> None:
        self._in_transformers(self.backend_tokenizer).save_pretrained(folder)

    @cached_property
    def _without_vocabulary(self) -> Any:
        return self._in_transformers(tokenizers.Tokenizer(tokenizers.models.BPE()))

    def _in_transformers(self, backend: Any) -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=self.chat_template, **self._named
        )
