"""Every pass extends cached prefixes by small trees. Prefill and plain decoding are such trees."""

from collections.abc import Sequence

from foredraft.control.controller import Controller
from foredraft.core.contracts import PREFILL_ROWS, Model, Segment
from foredraft.core.draft import Draft, Logits
from foredraft.engine.request import Request


class Engine:
    def __init__(self, model: Model, controller: Controller) -> None:
        self.model = model
        self.controller = controller

    def step(self, requests: Sequence[Request]) -> None:
        """Advance unfinished requests with one pass of the target."""
        clock = self.controller.clock
        started = clock()
        feeds = _share_rows(requests)
        rows = sum(len(feed) for feed in feeds.values())
        decoding = all(request.pieces for request in feeds)
        drafts: dict[Request, Draft] = {}
        for request in feeds:
            drafts[request] = self._draft(request, rows, len(feeds))
            rows += len(drafts[request].guesses)

        drafted = clock()
        segments = [_segment(request, feeds[request], drafts[request]) for request in feeds]
        logits = self.model.forward(segments)
        row = tokens = 0
        for (request, draft), segment in zip(drafts.items(), segments, strict=True):
            tokens += self._settle(request, segment, draft, logits[row : row + segment.outputs])
            row += segment.outputs

        finished = clock()
        self.controller.cost.record(rows, finished - drafted)
        if decoding:
            self.controller.record_step(tokens, finished - started)

    def _draft(self, request: Request, rows: int, requests: int) -> Draft:
        depth = request.max_length - len(request.text) - 1
        # Nothing delays the first token, and the last needs no guess.
        if request.drafter is None or not request.pieces or depth == 0:
            return Draft()
        draft = request.drafter.propose(self.controller.plan(rows, requests, depth))
        request.cache.commit([])  # Drops what a self-draft left pending.
        return draft.within(depth)

    def _settle(self, request: Request, segment: Segment, draft: Draft, logits: Logits) -> int:
        fed = len(segment.tokens) - len(draft.guesses)
        if not segment.outputs:
            request.cache.commit(range(fed))
            return 0
        verdict = request.verifier.verify(draft, logits, request.sampler)
        request.cache.commit([*range(fed), *(fed + node for node in verdict.path)])
        if request.drafter:
            request.drafter.observe(draft, verdict, logits)
        return request.accept(draft, verdict, self.controller.clock())


def _share_rows(requests: Sequence[Request]) -> dict[Request, list[int]]:
    """The uncached tokens that each request feeds now. Prompts queue for the prefill rows."""
    feeds, spare = {}, PREFILL_ROWS
    for request in requests:
        start = request.cache.length
        if feed := request.text[start : start + (1 if request.pieces else spare)]:
            feeds[request] = feed
            spare -= 0 if request.pieces else len(feed)
    return feeds


def _segment(request: Request, feed: list[int], draft: Draft) -> Segment:
    complete = request.cache.length + len(feed) == len(request.text)
    return Segment(
        request.cache,
        [*feed, *(guess.token for guess in draft.guesses)],
        [*range(-1, len(feed) - 1), *(len(feed) + guess.parent for guess in draft.guesses)],
        outputs=1 + len(draft.guesses) if complete else 0,
    )
