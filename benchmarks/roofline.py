"""A whole pass of n tokens against this machine's limits, measured interleaved.

The roofline is the greater of bytes / bandwidth and arithmetic / peak. Bytes are the weights and
the KV cache that the pass must read. In a mixture of experts, only one token's experts count.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict

from foredraft import _native
from foredraft.core.contracts import PREFILL_CHUNK, Segment, chain
from foredraft.core.defaults import DEFAULT_MODEL
from foredraft.core.machine import usable_cores
from foredraft.hub.registry import open_checkpoint
from foredraft.runtimes.dtypes import stored_dtype
from foredraft.runtimes.native.architectures import describe
from foredraft.runtimes.native.graph import Graph
from foredraft.runtimes.native.loader import WEIGHT_FORMATS, NativeLoader
from foredraft.runtimes.native.model import NativeModel

# The bandwidth is that of the best of these: streams a thread, and bytes of prefetch.
READ_PATTERNS = [(1, 4096), (2, 1024), (2, 4096), (4, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", default="stored", choices=WEIGHT_FORMATS)
    parser.add_argument("--kernels", default=_native.available_kernels()[0])
    parser.add_argument("--tokens", "--rows", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--context", type=int, default=256, help="tokens already cached")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    runtime = _native.Runtime(args.kernels, usable_cores())
    checkpoint = open_checkpoint(args.model)
    model = NativeLoader(checkpoint, args.weights).load(runtime)
    graph = describe(checkpoint)
    if not isinstance(model, NativeModel) or not isinstance(graph, Graph):
        raise SystemExit("Give a decoder-only model without LongRoPE.")
    cache = model.open()
    while count := min(PREFILL_CHUNK, args.context - cache.length):
        model.forward([chain(cache, range(count), 0)])
        cache.commit(range(count))
    size = model.weight_bytes + cache.slots.page_bytes * args.context / _native.PAGE_SLOTS
    parameters = sum(each.outputs * each.inputs * each.share for each in graph.weights)
    held = stored_dtype(checkpoint).lower() if args.weights == "stored" else args.weights
    arithmetic = _native.Format[held]
    limits = _native.Roofline(runtime, max(model.weight_bytes, 1 << 30))

    samples: dict[object, list[float]] = defaultdict(list)
    for _ in range(args.rounds):
        samples["peak"].append(limits.multiply_adds_per_second(arithmetic))
        for pattern in READ_PATTERNS:
            samples[pattern].append(limits.bytes_per_second(*pattern))
        for tokens in args.tokens:
            tree = Segment(
                cache, range(tokens), [(node - 1) // 2 for node in range(tokens)], tokens
            )
            started = time.perf_counter()
            model.forward([tree])
            samples[tokens].append(time.perf_counter() - started)
            cache.commit([])

    bandwidths = max((samples[pattern] for pattern in READ_PATTERNS), key=statistics.median)
    bandwidth, peak = statistics.median(bandwidths), statistics.median(samples["peak"])
    header = {
        "weights": args.weights,
        "kernels": runtime.kernels,
        "GB/s": round(bandwidth / 1e9, 1),
        "G operations/s": round(2 * peak / 1e9),
        "tokens at the ridge point": round(size / bandwidth / (parameters / peak), 1),
    }
    print(json.dumps(header))
    for tokens in args.tokens:
        # A shared machine's limits drift, so each pass is compared with those of its own round.
        rounds = zip(bandwidths, samples["peak"], strict=True)
        roofs = [
            max(size / bytes_rate, tokens * parameters / flop_rate)
            for bytes_rate, flop_rate in rounds
        ]
        ratio = statistics.median(t / roof for t, roof in zip(samples[tokens], roofs, strict=True))
        print(
            f"{tokens:4} tokens: {statistics.median(samples[tokens]) * 1e3:7.1f} ms, "
            f"roofline {statistics.median(roofs) * 1e3:7.1f} ms, ratio {ratio:.2f}"
        )


if __name__ == "__main__":
    main()
