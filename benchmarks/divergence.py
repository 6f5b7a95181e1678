"""KL divergence of each quantized format from the stored weights, ours beside llama.cpp's.

llama-perplexity cuts a text into chunks and scores the second half of each. It saves the tokens,
so both engines are measured at the same positions, each against its own 16-bit model.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foredraft import LLM
from foredraft.api.llm import runner_of
from foredraft.core.contracts import chain
from foredraft.core.defaults import DEFAULT_MODEL
from foredraft.core.machine import usable_cores
from foredraft.workbench.prompt_files import read_cases

CHUNK = 512


def log_probabilities(name: str, weights: str, chunks: list[list[int]]) -> NDArray[np.float32]:
    model = runner_of(LLM(name, weights=weights, draft="none")).target
    logits = np.concatenate(
        [model.forward([chain(model.open(), chunk[:-1], CHUNK // 2 - 1)]) for chunk in chunks]
    )
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help="joined to make the text; default: our docs")
    parser.add_argument("--perplexity", required=True, help="the llama-perplexity program")
    parser.add_argument("--gguf", required=True, help="the files, with {} for F16, Q8_0 and Q4_0")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--chunks", type=int, default=4)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        text, base = Path(folder, "text"), Path(folder, "base")
        if args.prompts:
            parts = [str(case.prompt) for case in read_cases(args.prompts)]
        else:  # The built-in prompts are too short to fill the chunks.
            parts = [p.read_text() for p in sorted(Path(__file__).parents[1].glob("docs/*.md"))]
        text.write_text("\n\n".join(parts))
        command = [args.perplexity, "-f", text, "-c", CHUNK, "-b", CHUNK, "--chunks", args.chunks]
        command += ["-t", usable_cores(), "--kl-divergence-base", base]
        for kind in ("F16", "Q8_0", "Q4_0"):
            extra = ["-m", args.gguf.format(kind), *["--kl-divergence"] * (kind != "F16")]
            done = subprocess.run([*map(str, command), *extra], capture_output=True, check=True)
            said = (done.stdout + done.stderr).decode(errors="replace")
            for line in re.findall(r"(?:Mean +KLD|Same top p): .*", said):
                print(f"llama.cpp {kind}: {line}", flush=True)
        # The file starts with a mark of 8 bytes and three sizes.
        tokens = np.fromfile(base, "<i4", args.chunks * CHUNK, offset=20)

    chunks = tokens.reshape(-1, CHUNK).tolist()
    stored = log_probabilities(args.model, "stored", chunks)
    for weights in ("int8", "int4"):
        ours = log_probabilities(args.model, weights, chunks)
        divergence = (np.exp(stored) * (stored - ours)).sum(axis=1)
        error = divergence.std() / len(divergence) ** 0.5
        same = (stored.argmax(axis=1) == ours.argmax(axis=1)).mean()
        print(f"foredraft {weights}: KL {divergence.mean():.6f} ± {error:.6f}, same top {same:.1%}")


if __name__ == "__main__":
    main()
