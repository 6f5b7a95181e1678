"""Foredraft against transformers: plain, assisted and with prompt lookup, greedy."""

import time
from typing import Any

import torch
from harness import DEFAULT_DRAFT, arguments, cases_of, prompt_tokens, report
from transformers import AutoModelForCausalLM

from foredraft import LLM
from foredraft.core.machine import usable_cores
from foredraft.hub.registry import open_checkpoint
from foredraft.hub.tokenizer import Tokenizer
from foredraft.workbench.bench import Run, TimedDecoder, interleave, timed_decoder
from foredraft.workbench.prompt_files import Case


class Stopwatch:
    """A streamer. It is given the prompt, and then the tokens of each step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is buffered."""


def peer(model: Any, tokenizer: Tokenizer, **options: Any) -> TimedDecoder:
    def run(case: Case) -> Run:
        ids, watch = torch.tensor([prompt_tokens(tokenizer, case)]), Stopwatch()
        mask = torch.ones_like(ids)
        output = model.generate(
            ids, attention_mask=mask, do_sample=False, streamer=watch, **options
        )
        start, first, last = watch.times[0], watch.times[1], watch.times[-1]
        new = output[0, ids.shape[1] :].tolist()
        return Run(new, ids.shape[1], len(watch.times) - 1, first - start, last - first)

    return run


def main() -> None:
    parser = arguments(__doc__, limit=14)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    args = parser.parse_args()
    torch.set_num_threads(usable_cores())
    cases, tokenizer = cases_of(args), open_checkpoint(args.model).tokenizer

    load: Any = AutoModelForCausalLM.from_pretrained
    models = {dtype: load(args.model, dtype=dtype) for dtype in ("float32", "bfloat16")}
    trials = {dtype: peer(m, tokenizer, max_new_tokens=12) for dtype, m in models.items()}
    pilot = {d: min(run(cases[0]).decode_seconds for _ in range(2)) for d, run in trials.items()}
    fastest, slower = sorted(pilot, key=pilot.__getitem__)
    print(f"Seconds for 11 tokens: {pilot}. Decoding in {fastest}.")

    llm, model, most = LLM(args.model), models[fastest], args.max_tokens
    assistant = load(args.draft, dtype=fastest)
    decoders = {
        "foredraft plain": timed_decoder(llm, draft="none", max_tokens=most, temperature=0),
        "foredraft auto": timed_decoder(llm, max_tokens=most, temperature=0),
        f"{fastest} plain": peer(model, tokenizer, max_new_tokens=most),
        "assisted": peer(model, tokenizer, max_new_tokens=most, assistant_model=assistant),
        "prompt lookup": peer(model, tokenizer, max_new_tokens=most, prompt_lookup_num_tokens=10),
        f"{slower} prefill": peer(models[slower], tokenizer, max_new_tokens=1),
    }
    report(interleave(decoders, cases), args.out)


if __name__ == "__main__":
    main()
