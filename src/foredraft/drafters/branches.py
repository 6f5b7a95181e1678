"""Keeps the branches of a search in a model's KV caches."""

from collections.abc import Callable, Sequence

from foredraft.core.contracts import Cache, Copyable, Segment, chain
from foredraft.drafters.context import Node


class SharedBranches:
    """As the pending nodes of one cache, so that they share whatever they have in common."""

    def __init__(self, cache: Cache, root: Node) -> None:
        """The root is the last committed token."""
        self._cache = cache
        self._index = {root: -1}
        self._prune_at = 16  # Dead nodes cost nothing in a pass, so they are dropped only in bulk.

    def segments(self, nodes: Sequence[Node]) -> list[Segment]:
        """For new nodes, parents first, with one output for each. Missing ancestors go before."""
        missing: dict[Node, None] = {}
        given = set(nodes)
        for node in nodes:
            while node.parent and node.parent not in self._index and node.parent not in given:
                missing[node := node.parent] = None
        added = [*sorted(missing, key=lambda node: node.depth), *nodes]
        self._index.update({node: self._cache.pending + i for i, node in enumerate(added)})
        parents = [self._index[node.parent] for node in added if node.parent]
        return [Segment(self._cache, [node.token for node in added], parents, len(nodes))]

    def prune(self, beams: Sequence[Node]) -> None:
        """Commit what the beams share, and drop what leads neither to them nor on from them."""
        if len(self._index) < self._prune_at:
            return
        alive, level = set(), set(beams)
        while len(level) > 1 or not level <= self._index.keys():
            alive |= level
            level = {node.parent for node in level if node.parent}
        path = [fork := level.pop()]
        while self._index[path[-1]] != -1 and (parent := path[-1].parent):
            path.append(parent)
        below = set(beams)
        for node in self._index:
            if node.parent in below:
                below.add(node)
        kept = [n for n in self._index if n is not fork and (n in alive or n in below)]
        self._cache.commit([self._index[n] for n in path[-2::-1]], [self._index[n] for n in kept])
        self._index = {node: i for i, node in enumerate([fork, *kept], start=-1)}
        self._prune_at = 2 * len(kept) + 16

    def for_self_draft(self) -> "SharedBranches":
        """A self-draft adds its own nodes after these, until `drop_self_draft`."""
        copy = SharedBranches(self._cache, next(iter(self._index)))
        copy._index = dict(self._index)
        return copy

    def drop_self_draft(self) -> None:
        self._cache.commit([], range(len(self._index) - 1))


class SeparateBranches:
    """A cache for each branch, for a model that cannot verify a tree."""

    def __init__(self, cache: Cache, root: Node, reopen: Callable[[], Cache]) -> None:
        self._caches, self._reopen = {root: cache}, reopen

    def segments(self, nodes: Sequence[Node]) -> list[Segment]:
        """For children of the last call's nodes."""
        before, self._caches, segments = self._caches, {}, []
        for cache in before.values():
            cache.commit(range(cache.pending))
        for node in nodes:
            assert node.parent
            cache, tokens = before[node.parent], [node.token]
            if any(cache is taken for taken in self._caches.values()):
                if isinstance(cache, Copyable):
                    cache = cache.prefix(cache.length)
                else:
                    cache, tokens = self._reopen(), [*cache.tokens, node.token]
            self._caches[node] = cache
            segments.append(chain(cache, tokens, 1))
        return segments

    def prune(self, beams: Sequence[Node]) -> None:
        """A cache goes when its branch has no child."""
