"""A whole pass of n rows against this machine's limits, measured in turns.

The roofline is the greater of bytes / bandwidth and arithmetic / peak. Bytes are the weights and
the cache that the pass must read.
"""

import argparse
import json
import math
import statistics
import time
from collections import defaultdict

from foredraft import _native
from foredraft.core.contracts import PREFILL_CHUNK, Segment, chain
from foredraft.core.defaults import DEFAULT_MODEL
from foredraft.core.machine import usable_cores
from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.loader import WEIGHT_FORMATS, NativeLoader

# The bandwidth is that of the best of these: streams a thread, and bytes of prefetch.
READERS = [(1, 4096), (2, 1024), (2, 4096), (4, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", default="stored", choices=WEIGHT_FORMATS)
    parser.add_argument("--kernels", default=_native.available_kernels()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--context", type=int, default=256, help="tokens already cached")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    runtime = _native.Runtime(args.kernels, usable_cores())
    checkpoint = Checkpoint(args.model)
    model = NativeLoader(checkpoint, args.weights).load(runtime)
    cache = model.open()
    while count := min(PREFILL_CHUNK, args.context - cache.length):
        model.forward([chain(cache, range(count), 0)])
        cache.commit(range(count))
    size = model.weight_bytes + cache.slots.page_bytes * args.context / _native.PAGE_SLOTS
    parameters = sum(math.prod(t.shape) for t in checkpoint.tensors.values() if len(t.shape) == 2)
    arithmetic = _native.Format["f32" if args.weights == "stored" else args.weights]
    limits = _native.Roofline(runtime, max(model.weight_bytes, 1 << 30))

    samples: dict[object, list[float]] = defaultdict(list)
    for _ in range(args.rounds):
        samples["peak"].append(limits.multiply_adds_per_second(arithmetic))
        for reader in READERS:
            samples[reader].append(limits.bytes_per_second(*reader))
        for rows in args.rows:
            tree = Segment(cache, range(rows), [(node - 1) // 2 for node in range(rows)], rows)
            started = time.perf_counter()
            model.forward([tree])
            samples[rows].append(time.perf_counter() - started)
            cache.commit([])

    bandwidths = max((samples[reader] for reader in READERS), key=statistics.median)
    bandwidth, peak = statistics.median(bandwidths), statistics.median(samples["peak"])
    header = {
        "weights": args.weights,
        "kernels": runtime.kernels,
        "GB/s": round(bandwidth / 1e9, 1),
        "G operations/s": round(2 * peak / 1e9),
        "rows in one read": round(size / bandwidth / (parameters / peak), 1),
    }
    print(json.dumps(header))
    for rows in args.rows:
        # Each pass is set against the limits of its own round, since a shared machine's drift.
        rounds = zip(bandwidths, samples["peak"], strict=True)
        roofs = [max(size / reading, rows * parameters / adding) for reading, adding in rounds]
        ratio = statistics.median(t / roof for t, roof in zip(samples[rows], roofs, strict=True))
        print(
            f"{rows:4} rows: {statistics.median(samples[rows]) * 1e3:7.1f} ms, "
            f"roofline {statistics.median(roofs) * 1e3:7.1f} ms, ratio {ratio:.2f}"
        )


if __name__ == "__main__":
    main()
