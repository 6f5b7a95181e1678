"""KL divergence of quantized weights from the 16-bit model: our formats, and GGUF files.

llama-perplexity cuts a text into chunks, and saves its log probabilities for the second half of
each. Both engines are scored at those positions, against the stored weights run in float32.
"""

import argparse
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
from foredraft.hub.registry import open_checkpoint
from foredraft.workbench.prompt_files import read_cases

CHUNK = 512
Scores = NDArray[np.float32]


def our_scores(name: str, chunks: list[list[int]], weights: str = "stored") -> Scores:
    model = runner_of(LLM(name, weights=weights, draft="none")).target
    logits = np.concatenate(
        [model.forward([chain(model.open(), chunk[:-1], CHUNK // 2 - 1)]) for chunk in chunks]
    )
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def their_scores(program: str, file: str, text: str, count: int) -> tuple[list[list[int]], Scores]:
    """The chunks as llama.cpp read them, and its log probabilities, to 16 below the highest."""
    with tempfile.TemporaryDirectory() as folder:
        given, saved = Path(folder, "text"), Path(folder, "saved")
        given.write_text(text)
        command = [program, "-m", file, "-f", given, "-c", CHUNK, "-b", CHUNK, "--chunks", count]
        command += ["-t", usable_cores(), "--kl-divergence-base", saved]
        subprocess.run(list(map(str, command)), capture_output=True, check=True)
        data = saved.read_bytes()
    # After a mark of 8 bytes come three sizes, the tokens, and then a row for each position.
    _, vocabulary, count = map(int, np.frombuffer(data, "<i4", 3, 8))
    chunks = np.frombuffer(data, "<i4", count * CHUNK, 20).reshape(count, CHUNK).copy()
    row = [("scale", "<f4", 1), ("least", "<f4", 1), ("levels", "<u2", vocabulary + vocabulary % 2)]
    rows = np.frombuffer(data, np.dtype(row), offset=20 + chunks.nbytes)
    if start := open_checkpoint(file).tokenizer.encode("", CHUNK, add_special_tokens=True):
        chunks[:, 0] = start[0]  # It does this to each chunk, after it has saved the tokens.
    return chunks.tolist(), rows["least"] + rows["scale"] * rows["levels"][:, :vocabulary]


def agreement(one: Scores, other: Scores) -> str:
    return f"{(one.argmax(axis=1) == other.argmax(axis=1)).mean():.1%}"


def report(label: str, reference: Scores, scores: Scores) -> None:
    divergence = (np.exp(reference) * (reference - scores)).sum(axis=1)
    error = divergence.std() / len(divergence) ** 0.5
    same = agreement(reference, scores)
    print(f"{label}: KL {divergence.mean():.4f} ± {error:.4f}, same top {same}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help="joined to make the text; default: our docs")
    parser.add_argument("--perplexity", required=True, help="the llama-perplexity program")
    parser.add_argument(
        "--gguf", required=True, nargs="+", help="files of the model; {} stands for Q8_0 and Q4_0"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the 16-bit model")
    parser.add_argument("--weights", nargs="*", default=["int8", "int4"], help="our formats")
    parser.add_argument("--chunks", type=int, default=4)
    args = parser.parse_args()
    if args.prompts:
        parts = [str(case.prompt) for case in read_cases(args.prompts)]
    else:  # The built-in prompts are too short to fill the chunks.
        parts = [p.read_text() for p in sorted(Path(__file__).parents[1].glob("docs/*.md"))]

    reference = None
    for file in dict.fromkeys(
        f.replace("{}", kind) for f in args.gguf for kind in ("Q8_0", "Q4_0")
    ):
        chunks, theirs = their_scores(args.perplexity, file, "\n\n".join(parts), args.chunks)
        if reference is None:
            reference = our_scores(args.model, chunks)
        ours, name = our_scores(file, chunks), Path(file).name
        report(f"{name}, llama.cpp", reference, theirs)
        report(f"{name}, foredraft", reference, ours)
        print(f"{name}: the two engines have the same top token at {agreement(theirs, ours)}")
    assert reference is not None
    for weights in args.weights:
        report(f"{weights}, foredraft", reference, our_scores(args.model, chunks, weights))


if __name__ == "__main__":
    main()
