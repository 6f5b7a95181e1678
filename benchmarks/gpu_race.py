"""Races transformers on random weights of a real model's shape, greedy. It needs no network."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import report
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch_runtime import race

from foredraft import LLM, accelerate
from foredraft.api.llm import runner_of
from foredraft.core.contracts import Model, chain
from foredraft.core.errors import ForedraftError
from foredraft.hub.loaded import LoadedCheckpoint
from foredraft.runtimes.torch.devices import find_device
from foredraft.workbench.bench import interleave
from foredraft.workbench.prompt_files import BUILTIN_PROMPTS, Case, read_cases

_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_LLAMA_1B = (128256, 2048, 8192, 16, 32, 8)
SHAPES = {  # The target's, and its draft model's.
    "llama-3.1-8b": ((128256, 4096, 14336, 32, 32, 8), _LLAMA_1B),
    "llama-3.2-3b": ((128256, 3072, 8192, 28, 24, 8), _LLAMA_1B),
    "smollm2-1.7b": ((49152, 2048, 8192, 24, 32, 32), (49152, 576, 1536, 30, 9, 3)),
    "tiny": ((512, 64, 128, 2, 4, 2), (512, 32, 64, 1, 2, 1)),
}
_PROMPT_BYTES = 512  # Each is a token.
_CAVEAT = """\
The weights are random, so these figures say nothing of acceptance rates, or of a real model's
speed-up. The draft model is almost never right, and a text that falls into a loop flatters lookup.
They show the cost of a pass and each engine's overhead. Random logits are often nearly tied, so in
half precision the texts may differ."""


def random_model(sizes: tuple[int, ...], device: torch.device, dtype: str) -> Any:
    config = transformers.AutoConfig.for_model(
        "llama",
        **dict(zip(_KEYS, sizes, strict=True)),
        max_position_embeddings=8192,
        eos_token_id=None,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def byte_tokenizer(size: int) -> Any:
    """It encodes a text as its bytes, and decodes the further ids as numbers."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"[{n}]" for n in range(256, size))]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def pass_seconds(model: Model, requests: int, tokens: int) -> float:
    """The fastest of five, after texts of different lengths."""
    caches, times = [model.open() for _ in range(requests)], []
    for index, cache in enumerate(caches):
        text = [1] * (_PROMPT_BYTES + index)
        model.forward([chain(cache, text, 0)])
        cache.commit(range(len(text)))
    for _ in range(5):
        start = time.perf_counter()
        model.forward([chain(cache, [2] * tokens, tokens) for cache in caches])
        times.append(time.perf_counter() - start)
        for cache in caches:
            cache.commit([])
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-1.7b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--limit", type=int, default=6, help="prompts")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--out", type=Path, help="append each prompt's timings, as JSON Lines")
    args = parser.parse_args()
    try:
        device = find_device(args.device)
    except ForedraftError as error:
        raise SystemExit(f"{error} On a CPU, use --device cpu --shape tiny.") from error

    torch.manual_seed(0)
    model, assistant = (random_model(sizes, device, args.dtype) for sizes in SHAPES[args.shape])
    tokenizer = byte_tokenizer(model.config.vocab_size)
    draft = ["lookup", "recycle", assistant]
    llm = LLM(model, tokenizer=tokenizer, draft=draft)
    drop_in = accelerate(draft=draft, tokenizer=tokenizer)
    checkpoint = LoadedCheckpoint(model, tokenizer)
    contestants = race(llm, model, assistant, checkpoint, drop_in, args.max_tokens)
    cases = [
        Case(str(case.prompt)[:_PROMPT_BYTES], "random weights", "")
        for case in read_cases(BUILTIN_PROMPTS)[: args.limit]
    ]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"The shape {args.shape} in {args.dtype} on {name}, with torch {torch.__version__}.")
    report(interleave(contestants, cases), args.out)

    widths, target = (1, 4, 16), runner_of(llm).target
    print("\nms a pass, by tokens a request" + "".join(f"{each:8}" for each in widths))
    for requests in (1, 4, 16):
        times = (1000 * pass_seconds(target, requests, tokens) for tokens in widths)
        print(f"{f'a batch of {requests}':30}" + "".join(f"{each:8.2f}" for each in times))
    print(f"\n{_CAVEAT}")


if __name__ == "__main__":
    main()
