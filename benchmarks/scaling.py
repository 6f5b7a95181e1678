"""Computes how a decoding step would scale to more threads than this machine has.

The engine samples from random 4-bit weights in a real model's shape. For each thread count the core
divides its work as it would for that many, but runs and times the tasks one by one. Each time is
the lower quartile over the steps, which leaves out what other processes took. Then the
pool's schedule is replayed:

- Whatever lies between two parallel regions is serial, Python included.
- A region costs --region-us for its dispatch and barrier, and a task that a thread takes from
  another's share --steal-us. These two are assumed. What a region costs here is printed too.
- Noise for sampling is computed on a thread for which one worker makes room, so the regions
  during that time have one thread less.

Efficiency is the time on one thread, over the threads times the time on all. Memory bandwidth is
left aside: every task is taken to run as fast as it did alone. Layers share their weights, to save
memory, and the KV cache holds zeros.
"""

import argparse
import heapq
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from foredraft import _native  # noqa: PLC2701
from foredraft.control.policy import DraftPolicy
from foredraft.core.contracts import Segment
from foredraft.core.pausing import Sliced
from foredraft.core.results import Piece
from foredraft.core.sampling import Sampler, Sampling
from foredraft.engine.admission import Admission
from foredraft.engine.answer import Answer
from foredraft.engine.detokenizer import Detokenizer
from foredraft.engine.loop import Engine
from foredraft.engine.prefix_cache import CacheEntry, PrefixCache
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.sequence import TokenSequence
from foredraft.engine.stats import StatsCounter
from foredraft.engine.submission import RunningRequest, Submission
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.tensors import Tensor
from foredraft.hub.tokenizer import Tokenizer
from foredraft.runtimes.native.architectures import describe
from foredraft.runtimes.native.graph import Graph
from foredraft.runtimes.native.model import NativeCache, NativeModel
from foredraft.verifiers.match import Match

SHAPES: dict[str, dict[str, Any]] = {
    "Qwen2.5-7B": {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "Gemma-3-1B": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
}
Q4_0 = _native.Format["q4_0"]
LOGIT_SPREAD = 3  # Their standard deviation, roughly.


class Ones(Tensor):
    """For the norms and biases."""

    def values(self, first: int = 0, end: int | None = None) -> NDArray[np.float32]:
        return np.ones((self.shape[0], self.row_length), np.float32)


class ShapeCheckpoint(Checkpoint):
    @property
    def stored_config(self) -> Mapping[str, Any]:
        return SHAPES[self.name]

    @property
    def tokenizer(self) -> Tokenizer:
        raise NotImplementedError

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return {}

    def require_tensor(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        return Ones(Path(names[-1]), 0, "F32", shape)


def random_model(name: str, runtime: _native.Runtime) -> NativeModel:
    """In Q4_0, whose blocks are a 16-bit scale and 32 weights."""
    random = np.random.default_rng(0)

    @cache
    def matrix(outputs: int, inputs: int) -> _native.Matrix:
        made = _native.Matrix(runtime, Q4_0, outputs, inputs, [])
        for first in range(0, outputs, 4096):
            shape = min(4096, outputs - first), inputs // 32
            blocks = random.integers(1 << 16, size=(*shape, 9), dtype=np.uint16)
            scales = random.choice([-1, 1], shape) * LOGIT_SPREAD / (4.6 * inputs**0.5)
            blocks[..., 0] = scales.astype(np.float16).view(np.uint16)
            made.fill(first, Q4_0, blocks.view(np.uint8).reshape(shape[0], -1))
        return made

    graph = describe(ShapeCheckpoint(name))
    assert isinstance(graph, Graph)
    program = _native.Program(runtime, graph.context)
    for node in graph.nodes:
        operation = node.make(lambda weights: matrix(weights.outputs, weights.inputs))
        program.add(operation, [value.index for value in node.inputs])
    return NativeModel(
        program, _native.Format.f16, SHAPES[name]["vocab_size"], graph.context, 1, (), 0
    )


def filled_cache(model: NativeModel, length: int) -> NativeCache:
    """Without a prefill. The copy gives it pages of its own."""
    cache = model.open()
    cache.add(Segment(cache, [0] * length, range(-1, length - 1), 0))
    model.forward([Segment(cache, [0], [length - 1], 0)])
    cache.commit(range(length))
    return cache.prefix(length)


def decoding(model: NativeModel, context: int, sampling: Sampling) -> Iterator[Piece]:
    """Each piece takes one step of the scheduler, without drafts."""
    engine, text = Engine(model, DraftPolicy()), [0] * (context + 1)

    def start(busy: Sequence[CacheEntry]) -> Sliced[RunningRequest]:
        yield from ()
        entry = CacheEntry(filled_cache(model, context))
        detokenizer = Detokenizer(lambda tokens: "x" * len(tokens), (), [])
        answer = Answer(text, detokenizer, StatsCounter(len(text), context, 0), (), model.context)
        sampler = Sampler(sampling, text, model.vocabulary)
        sequence = TokenSequence(sampler, entry.cache, None, Match(), answer)
        return RunningRequest(sequence, answer, entry, lambda: None)

    scheduler = Scheduler(engine, Admission(model, PrefixCache(model, 0)), 1)
    return scheduler.stream(Submission(text, None, start))


class DeferredThread:
    """Stands in for the noise thread, so that its work can be timed between steps."""

    def __init__(self) -> None:
        self._jobs: list[tuple[Future[Any], Callable[[], Any]]] = []

    def of_process(self, process: int) -> "DeferredThread":
        return self

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        self._jobs.append((Future(), partial(function, *arguments)))
        return self._jobs[-1][0]

    def seconds_of_work(self) -> float:
        started = time.thread_time()
        while self._jobs:
            future, job = self._jobs.pop()
            if future.set_running_or_notify_cancel():
                future.set_result(job())
        return time.thread_time() - started


@dataclass(frozen=True)
class Step:
    """In seconds."""

    serial: float
    regions: list[NDArray[np.float64]]  # The tasks of each.
    noise: float

    @classmethod
    def typical(cls, recorded: Sequence[tuple[list[list[float]], float]]) -> "Step":
        """Of the steps that have the commonest regions. Top-p searches more often in some."""
        [(sizes, _)] = Counter(tuple(map(len, each)) for each, _ in recorded).most_common(1)
        alike = [each for each, _ in recorded if tuple(map(len, each)) == sizes]
        times = [np.quantile(region, 0.25, axis=0) for region in zip(*alike, strict=True)]
        return cls(
            sum(float(each[0]) for each in times),
            [each[1:] for each in times[:-1]],
            statistics.median(noise for _, noise in recorded),
        )

    @property
    def work(self) -> float:
        return self.serial + self.noise + sum(float(tasks.sum()) for tasks in self.regions)

    def seconds(self, threads: int, region_cost: float, steal_cost: float) -> float:
        elapsed = 0.0
        for tasks in self.regions:
            working = threads - (elapsed < self.noise)
            elapsed += region_cost + schedule(tasks.tolist(), threads, working, steal_cost)
        return self.serial + max(elapsed, self.noise)


def schedule(tasks: Sequence[float], threads: int, working: int, steal_cost: float) -> float:
    """When a region ends. As in native/pool.cpp, each of the first `working` threads runs its own
    share of the tasks, and then helps with the next share that has any left."""
    shares = min(len(tasks), threads)
    bounds = [len(tasks) * share // shares for share in range(shares + 1)]
    left = [list(reversed(tasks[bounds[share] : bounds[share + 1]])) for share in range(shares)]
    free = [(0.0, thread, thread) for thread in range(working)]  # When, who, and at which share.
    for _ in tasks:
        now, thread, share = heapq.heappop(free)
        while share >= shares or not left[share]:
            share = share + 1 if share + 1 < shares else 0
        cost = left[share].pop() + (steal_cost if share != thread else 0)
        heapq.heappush(free, (now + cost, thread, share))
    return max(free)[0]


def measured_region_seconds(kernels: str) -> float:
    """What two threads take for a region of two small tasks, beyond half of one thread's time."""
    regions, seconds = 2000, []
    for threads in 1, 2:
        program = _native.Program(_native.Runtime(kernels, threads), 2)
        program.add(_native.read_features(4096), [])
        for index in range(regions):
            program.add(_native.scale(4096, 1), [index])
        segment, times = (program.new_cache(_native.Format.f16), 0, [-1, 0], [0, 0], 2), []
        for _ in range(20):
            started = time.perf_counter()
            program.forward([segment], [], np.zeros((2, 4096), np.float32))
            times.append(time.perf_counter() - started)
        seconds.append(min(times) / regions)
    return seconds[1] - seconds[0] / 2


def record(name: str, args: argparse.Namespace) -> dict[int, Step]:
    runtime, thread = _native.Runtime(args.kernels, 1), DeferredThread()
    sampling = Sampling(args.temperature, args.top_k, args.top_p)
    recorded: dict[int, list[tuple[list[list[float]], float]]] = {n: [] for n in (1, *args.threads)}
    with mock.patch("foredraft.core.noise._thread", thread.of_process):
        pieces = decoding(random_model(name, runtime), args.context, sampling)
        for _ in range(2):
            next(pieces)
            thread.seconds_of_work()
        for _ in range(args.steps):
            for threads, steps in recorded.items():
                runtime.record(threads)
                next(pieces)
                steps.append((runtime.record(0), thread.seconds_of_work()))
    return {threads: Step.typical(steps) for threads, steps in recorded.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--kernels", default=_native.available_kernels()[0])
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--context", type=int, default=4000, help="tokens already cached")
    parser.add_argument("--steps", type=int, default=15, help="for each thread count")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--region-us", type=float, default=3.0)
    parser.add_argument("--steal-us", type=float, default=0.3)
    args = parser.parse_args()
    if min(args.threads) < 2:
        parser.error("--threads takes counts from 2 up")

    here = measured_region_seconds(args.kernels)
    costs = {"assumed_region_us": args.region_us, "assumed_steal_us": args.steal_us}
    print(json.dumps(costs | {"measured_region_us_on_2_threads": round(here * 1e6, 2)}))
    for name in args.shapes:
        steps = record(name, args)
        alone = steps.pop(1).work
        for threads, step in steps.items():
            seconds = step.seconds(threads, args.region_us / 1e6, args.steal_us / 1e6)
            row = {
                "shape": name,
                "threads": threads,
                "computed_efficiency": round(alone / (threads * seconds), 3),
                "computed_ms": round(seconds * 1e3, 2),
                "one_thread_ms": round(alone * 1e3, 2),
                "divided_work_ms": round(step.work * 1e3, 2),
                "serial_ms": round(step.serial * 1e3, 2),
                "noise_ms": round(step.noise * 1e3, 2),
                "regions": len(step.regions),
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
