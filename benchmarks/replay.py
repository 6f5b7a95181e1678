"""Replays traces through the real engine and drafters, under a simulated clock.

It prints the speed-up over plain decoding for each workload and cost curve. With --ablate, it
prints what is lost without each mechanism of the drafting policy. traces.py records the inputs.
"""

import argparse
import json
import math
import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from traces import BATCH_SIZES, TARGET, TOP_K, Trace, read_traces

from foredraft.control.policy import DraftPolicy
from foredraft.control.tuning import Tuning
from foredraft.core.contracts import EncoderInput, Segment, Shape
from foredraft.core.draft import Logits
from foredraft.core.results import FinishReason
from foredraft.core.sampling import Sampler, Sampling
from foredraft.drafters import MODEL_FREE_DRAFTERS
from foredraft.drafters.context import DraftContext
from foredraft.drafters.model import DrafterSet
from foredraft.engine.answer import Answer
from foredraft.engine.detokenizer import Detokenizer
from foredraft.engine.loop import Engine
from foredraft.engine.sequence import TokenSequence
from foredraft.engine.stats import StatsCounter
from foredraft.options.method import Method
from foredraft.requests.drafters import draft_model, drafter_for
from foredraft.runtimes.stateless import TokenCache

SIBLING, SELF, USELESS = "sibling", "self:int4", "useless"
Curve = Callable[[int], float]  # Seconds, by the tokens in a pass.

_PYTHON_PER_PASS, _PYTHON_PER_OUTPUT = 3e-4, 1.5e-4  # Seconds.
_SHORT_PROMPT = 200  # Tokens. Only such prompts are replayed with several clients.


@dataclass(frozen=True)
class Workload:
    drafts: tuple[str, ...]
    model_free: bool = True
    clients: int = 1
    cold: bool = False  # Each request meets a new policy, as with `foredraft generate`.
    max_tokens: int = 4096
    useless_share: float = 0  # Of the requests, the first ones, for which the sibling is useless.


WORKLOADS = {
    "sibling": Workload((SIBLING,)),
    "cold start": Workload((SIBLING,), cold=True),
    "short answers": Workload((SIBLING,), max_tokens=16),
    "no draft model": Workload(()),
    "self-draft": Workload((SELF,)),
    "draft model alone": Workload((SELF,), model_free=False),
    "two models": Workload((SIBLING, SELF)),
    "useless draft": Workload((SIBLING,), useless_share=1),
    "useless, cold": Workload((SIBLING,), cold=True, useless_share=1),
    "draft recovers": Workload((SIBLING,), useless_share=0.3),
    "4 clients": Workload((SIBLING,), clients=4),
    "16 clients": Workload((SIBLING,), clients=16),
}


# Each mechanism, and the constants that switch it off.
ABLATIONS = {
    "measured rate": Tuning(initial_speedup=-math.inf),  # So it stays that of plain decoding.
    "chain rate": Tuning(chain_lengths=0),
    "least probability": Tuning(min_probability=1e-6),
    "depth limit": Tuning(min_depth=64),
    "model-free factor": Tuning(model_free_factor=1),
    "prefill cost": Tuning(horizon=math.inf),
    "growing horizon": Tuning(horizon_growth=0),
    "probes": Tuning(probe_share=0),
    "renewal": Tuning(renewal=0),
    "forgetting": Tuning(acceptance_memory=1),
    "warm-up": Tuning(warm_up_passes=1),
    "fitted offsets": Tuning(offset_rate=0),
    "fitted slopes": Tuning(slope_rate=0),
    "supporting drafters": Tuning(support=1),
    "drift": Tuning(drift=0),
    "outlier limit": Tuning(outlier_limit=1e9),
    "fast passes": Tuning(too_fast=math.inf),
}


def machines(dense: Path, quantized: Path) -> dict[str, dict[str, Curve]]:
    """Two that were measured, and two that are modelled on the first."""
    measured, int4 = _measured(dense), _measured(quantized)
    target, small = measured[TARGET], measured[SIBLING]

    def experts(scale: float) -> Curve:
        """A token reads 8 of 32 experts, which are 70% of its pass."""
        return lambda n: scale * (target(1) * 2.8 * (1 - 0.75**n) + 0.3 * target(n))

    def sixteen_cores(curve: Curve, latency: float) -> Curve:
        """Three times the bandwidth, and eight times the arithmetic."""
        return lambda n: latency + math.hypot(curve(1) / 3, n * curve(64) / 64 / 8)

    return {
        "dense": measured,
        "quantized": int4 | {SELF: int4[TARGET]},
        "MoE-like": {TARGET: experts(0.5), SIBLING: small, SELF: experts(0.15)},
        "many-core": {name: sixteen_cores(curve, 1e-3) for name, curve in measured.items()},
    }


def _measured(path: Path) -> dict[str, Curve]:
    def curve(seconds: list[float]) -> Curve:
        sizes, ascending = np.arange(4096), np.minimum.accumulate(seconds[::-1])[::-1]
        beyond = np.maximum(sizes / BATCH_SIZES[-1], 1)
        table: list[float] = (np.interp(sizes, BATCH_SIZES, ascending) * beyond).tolist()
        return table.__getitem__

    return {_role(name): curve(seconds) for name, seconds in json.loads(path.read_text()).items()}


def _role(name: str) -> str:
    return name if name in (TARGET, SELF) else SIBLING


class Recorded:
    """A trace, with its tokens numbered densely so that a row of logits is short."""

    def __init__(self, trace: Trace) -> None:
        scored = (token for rows in trace.scores.values() for row, _ in rows for token in row)
        self.ids = sorted({*trace.prompt, *trace.answer, *scored})
        index = {token: i for i, token in enumerate(self.ids)}
        self.text = [index[token] for token in trace.prompt + trace.answer]
        self.prompt = self.text[: len(trace.prompt)]
        self.sampling = Sampling(trace.temperature, top_k=TOP_K)
        self._rows = {
            _role(name): [_logits([index[t] for t in tokens], p) for tokens, p in rows]
            for name, rows in trace.scores.items()
        }
        self._rows[USELESS] = [
            ((tokens + len(index) // 2) % len(index), logits, rest)
            for tokens, logits, rest in self._rows[SIBLING]
        ]
        self._by_token: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for row, (position, token) in enumerate(trace.nodes):
            self._by_token[index[token]].append((position, row))
        for places in self._by_token.values():
            places.sort()
        sampler = Sampler(self.sampling, [], trace.vocabulary)
        positions = range(len(self.prompt), len(self.text)) if trace.temperature else ()
        self.noise = {at: sampler.noise(at)[self.ids] for at in positions}

    def fill(self, out: Logits, model: str, position: int, token: int) -> None:
        """A node that was not recorded gets the scores of the latest earlier one with its token."""
        places = self._by_token.get(token, [])
        if found := bisect_right(places, (position, 1 << 30)):
            tokens, logits, rest = self._rows[model][places[found - 1][1]]
            out[:] = rest - math.log(len(out))
            out[tokens] = logits


def _logits(tokens: list[int], probabilities: list[float]) -> tuple[np.ndarray, Logits, float]:
    kept = np.maximum(np.array(probabilities, np.float32), 1e-8)
    rest = min(max(1 - float(kept.sum()), 1e-9), float(kept.min()) * 1000)
    return np.array(tokens), np.log(kept), math.log(rest)


class Clock:
    """It moves only in passes. These are noisy, drift together, and now and then stall."""

    def __init__(self, seed: int) -> None:
        self.now, self._random = 0.0, random.Random(seed)

    def __call__(self) -> float:
        return self.now

    def spend(self, seconds: float) -> None:
        stall = 3 if self._random.random() < 0.01 else 1
        drift = 1 + 0.15 * math.sin(self.now / 7)
        self.now += seconds * drift * stall * self._random.lognormvariate(0, 0.05)


class ReplayCache(TokenCache):
    recorded: Recorded


class ReplayModel:
    shape: Shape = "tree"
    context = 1 << 20

    def __init__(self, name: str, curve: Curve, clock: Clock, vocabulary: int) -> None:
        self.vocabulary, self.weight_bytes = vocabulary, int(curve(1) * 3e10)
        self.recorded: Recorded  # What a new cache is for.
        self.scores = name  # Which of a trace's it gives.
        self._curve, self._clock = curve, clock
        self._warm = False  # A first pass touches fresh memory.

    def open(self, source: EncoderInput | None = None) -> ReplayCache:
        cache = ReplayCache()
        cache.recorded = self.recorded
        return cache

    def forward(self, segments: Sequence[Segment], groups: Sequence[int] = ()) -> Logits:
        logits = np.zeros((sum(each.outputs for each in segments), self.vocabulary), np.float32)
        rows = iter(logits)
        for segment in segments:
            cache = segment.cache
            assert isinstance(cache, ReplayCache)
            cache.add(segment)
            positions = [cache.length - 1]
            for parent in cache.pending_parents:
                positions.append(positions[parent + 1] + 1)
            for node in range(cache.pending - segment.outputs, cache.pending):
                token = cache.pending_tokens[node]
                cache.recorded.fill(next(rows), self.scores, positions[node + 1], token)
        seconds = self._curve(sum(len(each.tokens) for each in segments))
        seconds += 0 if self._warm else 3 * self._curve(1)
        self._clock.spend(seconds + _PYTHON_PER_PASS + _PYTHON_PER_OUTPUT * len(logits))
        self._warm = True
        return logits


class ReplaySampler(Sampler):
    recorded: Recorded

    def noise(self, depth: int) -> Logits:
        noise, position = (
            self.recorded.noise,
            min(len(self.text) + depth, len(self.recorded.text) - 1),
        )
        if len(noise[position]) < self._vocabulary:
            noise[position] = np.pad(noise[position], (0, self._vocabulary - len(noise[position])))
        return noise[position]


class ReplayAnswer(Answer):
    """It stops where its trace does, which the policy must not know ahead."""

    end: int

    def add(self, *token: Any, **details: Any) -> FinishReason | None:
        return super().add(*token, **details) or ("stop" if len(self.text) >= self.end else None)


class Replay:
    def __init__(
        self,
        traces: Sequence[Recorded],
        curves: Mapping[str, Curve],
        workload: Workload,
        new_policy: Callable[[Clock], DraftPolicy] | None,
        seed: int = 0,
    ) -> None:
        """Without a policy, it decodes plainly."""
        self._workload, self._new_policy, self._clock = workload, new_policy, Clock(seed)
        self._waiting = list(traces)
        if workload.clients > 1:
            self._waiting = [each for each in traces if len(each.prompt) <= _SHORT_PROMPT]
        random.Random(seed).shuffle(self._waiting)
        self._useful = (1 - workload.useless_share) * len(self._waiting)
        vocabulary = max(len(each.ids) for each in traces)
        self._models = {
            name: ReplayModel(name, curves[_role(name)], self._clock, vocabulary)
            for name in (TARGET, *workload.drafts)
        }

    def tokens_per_second(self) -> float:
        """For one client, after the first token. For several, over the whole run."""
        engine, running, answers = self._engine(), list[TokenSequence](), list[Answer]()
        while self._waiting or running:
            while self._waiting and len(running) < self._workload.clients:
                engine = self._engine() if self._workload.cold else engine
                running.append(self._start(self._waiting.pop(), engine))
                answers.append(running[-1].answer)
            engine.step(running)
            running = [each for each in running if each.answer.result is None]
        stats = [answer.result.stats for answer in answers if answer.result]
        seconds = sum(each.decode_seconds for each in stats)
        tokens = sum(each.new_tokens - 1 for each in stats)
        return tokens / (seconds if self._workload.clients == 1 else self._clock.now)

    def _engine(self) -> Engine:
        return Engine(self._models[TARGET], (self._new_policy or DraftPolicy)(self._clock))

    def _start(self, trace: Recorded, engine: Engine) -> TokenSequence:
        for model in self._models.values():
            model.recorded = trace
        if sibling := self._models.get(SIBLING):
            sibling.scores = SIBLING if len(self._waiting) < self._useful else USELESS
        method, text, cache = Method(), list(trace.prompt), engine.model.open()
        sampler = ReplaySampler(trace.sampling, text, engine.model.vocabulary)
        sampler.recorded = trace
        context, drafter = DraftContext(sampler, coupled=True), None
        if self._new_policy:
            models = [
                draft_model(
                    name,
                    model,
                    cache if name == SELF else model.open(),
                    context,
                    engine,
                    name == SELF,
                )
                for name, model in self._models.items()
                if name != TARGET
            ]
            model_free = MODEL_FREE_DRAFTERS.values() if self._workload.model_free else ()
            drafters = DrafterSet([make() for make in model_free], models)
            drafter = drafter_for(method, drafters, context, engine)
        limit = len(text) + self._workload.max_tokens
        counter = StatsCounter(len(text), 0, self._clock())
        answer = ReplayAnswer(text, Detokenizer(lambda tokens: "", ()), counter, (), limit)
        answer.end = len(trace.text)
        return TokenSequence(sampler, cache, drafter, method.verifier(), answer)


Speeds = dict[tuple[str, str], float]  # By workload and cost curve.


def speeds(
    pairs: Sequence[Sequence[Recorded]],
    curves: Mapping[str, Mapping[str, Curve]],
    new_policy: Callable[[Clock], DraftPolicy] | None,
    seed: int,
) -> Speeds:
    """The geometric mean over the pairs of models."""
    return {
        (name, machine): geometric_mean(
            Replay(traces, curves[machine], workload, new_policy, seed).tokens_per_second()
            for traces in pairs
        )
        for name, workload in WORKLOADS.items()
        for machine in curves
        if machine != "quantized" or SELF not in workload.drafts
    }


def print_table(ratios: Speeds) -> None:
    curves = list(dict.fromkeys(curve for _, curve in ratios))
    print(f"{'':20}", *(f"{curve:>10}" for curve in curves))
    for name in WORKLOADS:
        cells = (f"{ratios[name, c]:.2f}" if (name, c) in ratios else "" for c in curves)
        print(f"{name:20}", *(f"{cell:>10}" for cell in cells))


def print_loss(mechanism: str, ratios: Speeds) -> None:
    """The mean loss, and the greatest of any workload or cost curve."""
    groups: dict[str, list[float]] = defaultdict(list)
    for key, ratio in ratios.items():
        for name in key:
            groups[name].append(ratio)
    worst = min(groups, key=lambda name: geometric_mean(groups[name]))
    mean, most = (1 - geometric_mean(each) for each in (ratios.values(), groups[worst]))
    print(f"{mechanism:20} {mean:6.1%} {most:6.1%}  {worst}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+", help="one file for each pair of models")
    parser.add_argument("--costs", type=Path, nargs=2, required=True, metavar=("DENSE", "INT4"))
    parser.add_argument("--ablate", nargs="*", choices=ABLATIONS, help="these mechanisms, or all")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    pairs = [[Recorded(trace) for trace in read_traces(path)] for path in args.traces]
    run = partial(speeds, pairs, machines(*args.costs), seed=args.seed)
    whole = run(DraftPolicy)
    if args.ablate is None:
        print_table({key: whole[key] / plain for key, plain in run(None).items()})
        return
    for name in args.ablate or ABLATIONS:
        without = run(partial(DraftPolicy, tuning=ABLATIONS[name]))
        print_loss(name, {key: without[key] / whole[key] for key in whole})


if __name__ == "__main__":
    main()
