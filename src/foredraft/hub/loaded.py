"""A model that transformers has loaded already, in the place of a checkpoint."""

from functools import cached_property
from typing import Any, Protocol, runtime_checkable

from foredraft.core.errors import InputError, ModelError
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.tokenizer import Tokenizer


@runtime_checkable
class Module(Protocol):
    """What a transformers model has, named without importing torch."""

    def forward(self, *inputs: Any, **named: Any) -> Any: ...

    def can_generate(self) -> bool: ...


class LoadedCheckpoint(Checkpoint):
    def __init__(self, module: Any, tokenizer: Any = None) -> None:
        self.module, self.trust_remote_code = module, False
        self.name = module.name_or_path or type(module).__name__
        self._given = tokenizer
        if not module.can_generate():
            raise InputError(
                f"A {type(module).__name__} cannot generate. Load the model with its head, as "
                "AutoModelForCausalLM or AutoModelForSeq2SeqLM does."
            )
        if tokenizer is not None and not hasattr(tokenizer, "get_vocab"):
            raise InputError("tokenizer must be a transformers tokenizer, as AutoTokenizer gives.")

    @cached_property
    def _origin(self) -> Checkpoint:
        """Where it came from, for the files that a model object does not hold."""
        if not self.module.name_or_path:
            raise ModelError(
                f"This {self.name} came from no folder or Hub id, so its tokenizer cannot be "
                "found. Pass it as tokenizer."
            )
        return Checkpoint(self.name)

    @cached_property
    def _written_config(self) -> dict[str, Any]:
        return dict(self.module.config.to_dict())

    @cached_property
    def _whole_config(self) -> Any:
        return self.module.config

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        written = self.module.generation_config.to_diff_dict()
        return {key: value for key, value in written.items() if value is not None}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._origin.tokenizer if self._given is None else Tokenizer(self._given, self.name)

    @cached_property
    def extractor(self) -> Any:
        return self._origin.extractor
