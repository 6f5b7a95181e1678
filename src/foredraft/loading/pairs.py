"""Whether one model can draft for another, and what must stand between them."""

from collections.abc import Callable

from foredraft.core.contracts import Model
from foredraft.core.errors import ModelError
from foredraft.hub.checkpoint import KINDS, Checkpoint
from foredraft.runtimes.renumbered import Renumbered
from foredraft.runtimes.retokenized import Retokenized

SAME_TOKENIZER = 0.95  # Tuned models add or rename a few special tokens.

Adapter = Callable[[Model, int], Model]  # Given the target's vocabulary size.


def adapter_for(draft: Checkpoint, target: Checkpoint) -> Adapter:
    """Makes the loaded draft read and score the target's tokens. Needs no weights."""
    refusal = f"{draft.name} cannot draft for {target.name}"
    cure = "Pick a smaller model of the same family, or let draft be auto."
    if draft.kind != target.kind:
        raise ModelError(
            f"{refusal}: it {KINDS[draft.kind]}, but the target {KINDS[target.kind]}. {cure}"
        )
    if not (_has_tokenizer(draft) and _has_tokenizer(target)):
        return lambda model, vocabulary: model  # At worst its guesses are wrong.
    ours, theirs = target.tokenizer, draft.tokenizer
    if (agreement := ours.agreement(theirs)) >= SAME_TOKENIZER:
        if moved := ours.moved_in(theirs):
            return lambda model, vocabulary: Renumbered(model, moved, vocabulary)
        return lambda model, vocabulary: model
    if target.kind != "text":
        raise ModelError(
            f"{refusal}: their tokenizers agree on only {agreement:.0%} of the token ids, and an "
            f"encoder-decoder's draft must read the same source and start tokens. {cure}"
        )
    return lambda model, vocabulary: Retokenized(model, theirs, ours, vocabulary)


def _has_tokenizer(checkpoint: Checkpoint) -> bool:
    """Only a loaded model may go without."""
    try:
        return checkpoint.tokenizer is not None
    except ModelError:
        if checkpoint.module is None:
            raise
        return False
