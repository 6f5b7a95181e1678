"""The torch runtime and the drop-in against transformers' own decoding, at one dtype, greedy."""

from typing import Any

import torch
import transformers
from against_transformers import Stopwatch
from harness import DEFAULT_DRAFT, arguments, of_tasks, prompt_tokens, report

from foredraft import LLM, accelerate
from foredraft.api.llm import twin
from foredraft.core.machine import usable_cores
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.registry import open_checkpoint
from foredraft.workbench.bench import Run, TimedDecoder, interleave, timed_decoder
from foredraft.workbench.prompt_files import Case, read_cases


def peer(model: Any, checkpoint: Checkpoint, **options: Any) -> TimedDecoder:
    def run(case: Case) -> Run:
        tokenizer = checkpoint.tokenizer
        if tokenizer.has_chat_template:
            tokens = prompt_tokens(tokenizer, case)
        else:
            tokens = tokenizer.encode(str(case.prompt), 1 << 20, add_special_tokens=True) or []
        ids, watch = torch.tensor([tokens], device=model.device), Stopwatch()
        passes: list[None] = []
        with model.register_forward_hook(lambda *_: passes.append(None)):
            watch.put(ids)  # An encoder runs before generate() gives the streamer the prompt.
            output = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                num_beams=1,
                streamer=watch,
                **options,
            )
        start, first, last = watch.times[0], watch.times[2], watch.times[-1]
        new = output[0, len(tokens) if checkpoint.kind == "text" else 1 :].tolist()
        return Run(new, len(tokens), len(passes), first - start, last - first)

    return run


def race(
    llm: LLM, model: Any, assistant: Any, checkpoint: Checkpoint, drop_in: Any, most: int
) -> dict[str, TimedDecoder]:
    """The decoders, warmed up. All read the very same weights."""
    theirs = {
        "transformers plain": {},
        "assisted": {"assistant_model": assistant},
        "prompt lookup": {"prompt_lookup_num_tokens": 10},
        "drop-in auto": {"custom_generate": drop_in},
    }
    decoders = {
        **{name: peer(model, checkpoint, max_new_tokens=most, **o) for name, o in theirs.items()},
        "torch plain": timed_decoder(
            twin(llm), draft="none", max_tokens=most, temperature=0, beams=1
        ),
        "torch auto": timed_decoder(llm, max_tokens=most, temperature=0, beams=1),
    }
    for run in decoders.values():  # The first passes load drafts and touch fresh memory.
        run(Case("Say hello.", "warm-up", ""))
    return decoders


def main() -> None:
    parser = arguments(__doc__, limit=14)
    parser.add_argument("--draft", default=DEFAULT_DRAFT, help="transformers' assistant")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--task", help="take only the prompts of this category")
    args = parser.parse_args()
    torch.set_num_threads(usable_cores())
    checkpoint, most = open_checkpoint(args.model), args.max_tokens
    cases = of_tasks(read_cases(args.prompts), [args.task] if args.task else [])[: args.limit]

    auto = "AutoModelForCausalLM" if checkpoint.kind == "text" else "AutoModelForSeq2SeqLM"
    model, assistant = (
        getattr(transformers, auto).from_pretrained(name, dtype=args.dtype).to(args.device)
        for name in (args.model, args.draft)
    )
    decoders = race(LLM(model), model, assistant, checkpoint, accelerate(), most)
    report(interleave(decoders, cases), args.out)


if __name__ == "__main__":
    main()
