"""A draft with another tokenizer, made to look like one that has the target's.

The draft reads the same text in its own tokens. Each of its likeliest next tokens is then text
again, and counts for the target's token that such a text would begin with. Trees, sampling and the
rules need to know none of this.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from foredraft.core.contracts import PREFILL_CHUNK, Cache, EncoderInput, Model, Segment, chain
from foredraft.core.draft import Logits
from foredraft.core.scores import top_k
from foredraft.hub.tokenizer import Tokenizer
from foredraft.runtimes.slots import SlotCache

_WIDTH = 24  # Of the draft's next tokens, those that are translated.
_LONGEST_WORD = 16  # Tokens. A script without spaces is cut into words this long.

Opinion = list[tuple[int, float]]  # The draft's next tokens and their probabilities.


class RetokenizedCache(SlotCache):
    """The target's tokens, over a cache that holds the draft's as far as some word's start.

    The last word stays out of it, since its next letters may change how all of it is tokenized.
    """

    def __init__(self, inner: Cache) -> None:
        super().__init__()
        self.inner = inner
        self.marks = [(0, 0)]  # Where words start: the length here, and the inner length there.
        self.forget_step()

    def forget_step(self) -> None:
        self.inner.commit([])
        self.tail: int | None = None  # Where the text that is not in the inner cache starts.
        self.backlog: list[int] = []  # Whole words, which lead this step's inner branches.
        self.nodes: dict[tuple[int, ...], int] = {}  # Inner pending nodes, by their branches.
        self.opinions: dict[tuple[int, ...], Opinion] = {}

    def branch(self, node: int) -> list[int]:
        tokens = []
        while node != -1:
            tokens.append(self.pending_tokens[node])
            node = self.pending_parents[node]
        return tokens[::-1]

    def _gather(self, first: int, sources: list[int]) -> None:
        if self.tail is not None:
            if self.backlog:
                ends = range(1, len(self.backlog) + 1)
                self.inner.commit([self.nodes[tuple(self.backlog[:end])] for end in ends])
            self.marks.append((self.tail, self.inner.length))
        self.forget_step()

    def _release(self, first: int) -> None:
        while self.marks[-1][0] > first:
            self.marks.pop()
        self.inner.truncate(self.marks[-1][1])
        self.forget_step()


class Retokenized:
    def __init__(self, model: Model, own: Tokenizer, target: Tokenizer, vocabulary: int) -> None:
        self.vocabulary, self.context = vocabulary, 1 << 24  # It reads the end of a longer text.
        self.weight_bytes = model.weight_bytes
        self.shape = model.shape
        self._model, self._own, self._target = model, own, target
        self._own_pieces, self._target_pieces = own.pieces(), target.pieces()[:vocabulary]
        self._target_ids = {piece: i for i, piece in enumerate(self._target_pieces) if piece}
        self._ends = own.end_token, target.end_token

    def open(self, source: EncoderInput | None = None) -> RetokenizedCache:
        return RetokenizedCache(self._model.open())

    def forward(self, segments: Sequence[Segment], groups: Sequence[int] = ()) -> Logits:
        logits = np.full((sum(s.outputs for s in segments), self.vocabulary), -np.inf, np.float32)
        rows = iter(logits)
        for segment in segments:
            cache = segment.cache
            assert isinstance(cache, RetokenizedCache)
            cache.add(segment)
            if not segment.outputs:
                self._read(cache, cache.tokens + cache.branch(cache.pending - 1), backlog=0)
                continue
            if cache.tail is None:
                self._read(cache, cache.tokens, backlog=_LONGEST_WORD)
            start = cache.tokens[cache.tail :]
            nodes = range(cache.pending - segment.outputs, cache.pending)
            branches = [
                (*cache.backlog, *self._encode(start + cache.branch(node))) for node in nodes
            ]
            self._score(cache, branches)
            for branch, row in zip(branches, rows, strict=False):
                self._translate(cache, branch, row)
        return logits

    def _read(self, cache: RetokenizedCache, text: list[int], backlog: int) -> None:
        """Take in the text's whole words. A few are left to ride along with the next pass."""
        done = cache.marks[-1][0]
        starts = range(len(text) - 1, max(done, len(text) - _LONGEST_WORD) - 1, -1)
        tail = next((at for at in starts if self._starts_word(text[at])), None)
        if tail is None:
            tail = len(text) - 1 if len(text) - done > _LONGEST_WORD else done
        tokens, inner = self._encode(text[done:tail]), cache.inner
        if inner.length + len(tokens) > (room := self._model.context * 3 // 4):
            tokens = (inner.tokens + tokens)[-(room // 2) :]
            inner.truncate(0)
            cache.marks = [(0, 0)]
        while len(tokens) > backlog:
            part, tokens = tokens[:PREFILL_CHUNK], tokens[PREFILL_CHUNK:]
            self._model.forward([chain(inner, part, 0)])
            inner.commit(range(len(part)))
        cache.tail, cache.backlog = tail, tokens

    def _starts_word(self, token: int) -> bool:
        piece = self._target_pieces[token] if token < len(self._target_pieces) else ""
        return piece[:1] == " " and not piece.isspace()

    def _encode(self, tokens: list[int]) -> list[int]:
        text = self._target.spelling(tokens)
        found = self._own.encode(text, len(text), add_special_tokens=False) or []
        return [token for token in found if token < self._model.vocabulary]

    def _score(self, cache: RetokenizedCache, branches: list[tuple[int, ...]]) -> None:
        """Get the draft's opinion after each branch and before its last token, in one pass."""
        room = self._model.context - cache.inner.length
        wanted = [*(b[:room] for b in branches), tuple(cache.backlog)]
        fresh = list(
            dict.fromkeys(
                prefix
                for branch in wanted
                for end in range(1, len(branch) + 1)
                if (prefix := branch[:end]) not in cache.nodes
            )
        )
        if self.shape != "tree" and not _is_chain([*cache.nodes, *fresh]):
            cache.inner.commit([])
            cache.nodes = {}
            longest = max(wanted, key=len)
            fresh = [longest[:end] for end in range(1, len(longest) + 1)]
        if not fresh:
            return
        for prefix in fresh:
            cache.nodes[prefix] = len(cache.nodes)
        asked = [prefix for prefix in fresh if len(prefix) > len(cache.backlog)]
        parents = [cache.nodes.get(prefix[:-1], -1) for prefix in fresh]
        tokens = [prefix[-1] for prefix in fresh]
        logits = self._model.forward([Segment(cache.inner, tokens, parents, len(asked))])
        for prefix, best, weights in zip(asked, *top_k(logits, _WIDTH), strict=True):
            cache.opinions[prefix] = list(zip(best, weights, strict=True))

    def _translate(self, cache: RetokenizedCache, branch: tuple[int, ...], row: Logits) -> None:
        chances: dict[int, float] = defaultdict(float)
        for text, chance in self._continuations(cache, branch):
            if (token := self._first_token(text)) is not None and chance > 0:
                chances[token] += chance
        for token, chance in chances.items():
            row[token] = math.log(chance)

    def _continuations(
        self, cache: RetokenizedCache, branch: tuple[int, ...]
    ) -> Iterator[tuple[str | None, float]]:
        """Texts that may come next; None is the end.

        The target may have stopped inside one of the draft's tokens. So longer tokens that begin
        like the last one compete with it, and offer the rest of themselves.
        """
        finished = 1.0
        if branch and (last := self._piece(branch[-1])):
            before = cache.opinions.get(branch[:-1], [])
            longer = [
                (piece[len(last) :], chance)
                for token, chance in before
                if (piece := self._piece(token)) and piece != last and piece.startswith(last)
            ]
            yield from longer
            if longer:
                finished = dict(before).get(branch[-1], before[-1][1])
        for token, chance in cache.opinions.get(branch, []):
            yield self._piece(token), finished * chance

    def _piece(self, token: int) -> str | None:
        if token == self._ends[0]:
            return None
        return self._own_pieces[token] if token < len(self._own_pieces) else ""

    def _first_token(self, text: str | None) -> int | None:
        if text is None:
            return self._ends[1]
        starts = (text[:end] for end in range(len(text), 0, -1))
        return next((self._target_ids[s] for s in starts if s in self._target_ids), None)


def _is_chain(prefixes: list[tuple[int, ...]]) -> bool:
    return all(len(prefix) == length for length, prefix in enumerate(prefixes, 1))
