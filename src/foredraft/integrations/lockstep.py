"""transformers' sampling loop as a sequence group for the engine.

Logits processors and stopping criteria may keep state, or tie a row to its place in the batch. So
they are called as transformers calls them: once a position, in order, on the whole batch, and never
for a rejected draft token. A step goes on for as long as every row's draft holds its token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from foredraft.core.batching import PassInput
from foredraft.core.contracts import Cache, HiddenStateReader, PassOutput
from foredraft.core.draft import ROOT, Budget, Draft, Guess, Verdict
from foredraft.drafters.passes import BatchedDrafter, Drafting
from foredraft.engine.sequence import commit, layers_for, segment_for
from foredraft.integrations.call import Call
from foredraft.runtimes.torch.scores import as_logits


@dataclass(eq=False)
class BatchRow:
    text: list[int]  # Without its padding. The drafter reads it too.
    cache: Cache
    drafter: BatchedDrafter | None
    proposed: Draft = field(default_factory=Draft)
    draft: Draft = field(default_factory=Draft)  # What the pass verifies of that.
    reach: int = 0  # The depth of its last proposal.

    @property
    def readers(self) -> Sequence[HiddenStateReader]:
        return self.drafter.readers if self.drafter else ()


class Lockstep:
    def __init__(self, call: Call, rows: Sequence[BatchRow], max_length: int) -> None:
        config = call.config
        self.sequences = call.input_ids
        detailed = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if detailed and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if detailed and config.output_logits else None
        self.decoding = self.finished = False
        self._call, self._rows, self._max_length = call, rows, max_length
        self._unfinished = call.input_ids.new_ones(len(rows), dtype=torch.bool)
        self._writing = list(rows)  # The rest are given padding, which needs no draft.
        pads = any(hasattr(criterion, "eos_token_id") for criterion in call.criteria)
        self._pad = int(config._pad_token_tensor) if pads else None

    def due(self, budget: int) -> int:
        """It has the engine to itself, so its prefill is one pass, as in transformers."""
        return sum(len(row.text) - row.cache.length for row in self._rows)

    def draft(self, tokens: int, budget: Callable[[int], Budget]) -> Drafting[PassInput]:
        depth = self._max_length - self.sequences.shape[1] - 1 if self.decoding else 0
        for row in self._rows:
            row.proposed = Draft()
        if depth > 0:
            depth = yield from self._propose(budget(depth))
        for row in self._rows:
            row.draft = row.proposed.within(depth)
            if self._pad is not None and row not in self._writing:
                row.draft = Draft([Guess(self._pad, node - 1) for node in range(depth)])
        segments = [
            segment_for(row.cache, row.text, len(row.text) - row.cache.length, row.draft)
            for row in self._rows
        ]
        return PassInput(
            segments, layers=layers_for([r for row in self._rows for r in row.readers])
        )

    def verify(self, output: PassOutput, clock: Callable[[], float]) -> int:
        scored, rows = torch.as_tensor(output.logits), self._rows
        sizes = [1 + len(row.draft.guesses) for row in rows]
        roots = [sum(sizes[:index]) for index in range(len(rows))]
        paths: list[list[int]] = [[] for _ in rows]
        nodes: Sequence[int] = [ROOT] * len(rows)
        writing = self._writing
        while True:
            tokens = self._draw(scored[[r + 1 + n for r, n in zip(roots, nodes, strict=True)]])
            children = [r.draft.child(n, t) for r, n, t in zip(rows, nodes, tokens, strict=True)]
            nodes = [child for child in children if child is not None]
            if self.finished or len(nodes) < len(rows):
                break
            for path, node in zip(paths, nodes, strict=True):
                path.append(node)

        first = 0
        for row, path, token, root, size in zip(rows, paths, tokens, roots, sizes, strict=True):
            fed = len(row.text) - row.cache.length
            kept = [*range(fed), *(fed + node for node in path)]
            commit(row.cache, kept, output, row.readers, first)
            first += fed + size - 1
            if row in writing:
                _observe(row, path, token, scored[root : root + size])
            row.text += [*(row.draft.guesses[node].token for node in path), token]
        self.decoding = True
        return len(rows) * (len(paths[0]) + 1)

    def _propose(self, budget: Budget) -> Drafting[int]:
        """Gives the depth that every row has draft tokens for, since a step gains no more."""
        # A depth gains only if every row's token is accepted, and it widens every row of the pass.
        share, width = 1 / len(self._writing), len(self._rows)
        budget = replace(budget, floors=[floor**share for floor in budget.floors[::width]])
        for row in sorted(self._writing, key=lambda row: row.reach):
            if not row.drafter or not budget.depth:
                return 0
            row.proposed = yield from row.drafter.propose(budget)
            row.cache.commit([])  # Drops what a self-draft left pending.
            row.reach = max(row.proposed.depths(), default=0)
            budget = replace(budget, depth=min(budget.depth, row.reach))
        return budget.depth

    def _draw(self, logits: Tensor) -> list[int]:
        """One position for the whole batch, from [rows, vocabulary]."""
        call = self._call
        logits = logits.to(self.sequences.device)
        scores = call.processors(self.sequences, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if call.config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), num_samples=1).squeeze(1)
        else:
            tokens = scores.argmax(-1)
        if self._pad is not None:
            tokens = tokens.where(self._unfinished, self._pad)
        self.sequences = torch.cat([self.sequences, tokens[:, None]], dim=-1)
        self._unfinished = self._unfinished & ~call.criteria(self.sequences, self.scores)
        if call.streamer is not None:
            call.streamer.put(tokens.cpu())
        drawn, unfinished = torch.stack([tokens, self._unfinished]).tolist()
        self.finished = not any(unfinished)
        if self._pad is not None:
            self._writing = [row for row, on in zip(self._rows, unfinished, strict=True) if on]
        return list(drawn)


def _observe(row: BatchRow, path: list[int], token: int, logits: Tensor) -> None:
    """A drafter observes all that it proposed. Draft tokens that were cut get flat logits."""
    if not row.drafter:
        return
    if row.draft is not row.proposed:
        depth = max(row.draft.depths(), default=0)
        kept = [node for node, at in enumerate(row.proposed.depths()) if at <= depth]
        whole = logits.new_zeros(1 + len(row.proposed.guesses), logits.shape[1])
        whole[[0, *(node + 1 for node in kept)]] = logits
        path, logits = [kept[node] for node in path], whole
    row.drafter.observe(row.proposed, Verdict(path, token), as_logits(logits))
