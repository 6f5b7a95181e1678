"""Whether one model can draft for another, and the adapter that their tokenizers need."""

from collections.abc import Callable

from foredraft.core.contracts import Model
from foredraft.core.errors import ModelError
from foredraft.hub.checkpoint import KINDS, Checkpoint
from foredraft.runtimes.renumbered import Renumbered
from foredraft.runtimes.retokenized import Retokenized

Adapter = Callable[[Model, int], Model]  # Given the target's vocabulary size.


def adapter_for(draft: Checkpoint, target: Checkpoint) -> Adapter:
    """Makes the loaded draft read and score the target's tokens. Needs no weights."""
    refusal = f"{draft.name} cannot draft for {target.name}"
    cure = "Pick a smaller model of the same family, or set draft to auto."
    if draft.kind != target.kind:
        raise ModelError(
            f"{refusal}: it {KINDS[draft.kind]}, but the target {KINDS[target.kind]}. {cure}"
        )
    if not (_has_tokenizer(draft) and _has_tokenizer(target)):
        return lambda model, vocabulary: model  # At worst its draft tokens are rejected.
    ours, theirs = target.tokenizer, draft.tokenizer
    if ours.shares_ids_with(theirs):
        if moved := ours.moved_in(theirs):
            return lambda model, vocabulary: Renumbered(model, moved, vocabulary)
        return lambda model, vocabulary: model
    if target.kind != "text":
        raise ModelError(
            f"{refusal}: their tokenizers agree on only {ours.agreement(theirs):.0%} of the token "
            f"ids, and an encoder-decoder's draft needs the same input and start tokens. {cure}"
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
