"""Speculative beam search against plain, and both against the tokens of transformers."""

from typing import Any

import torch
import transformers
from harness import arguments, of_tasks, report

from foredraft import LLM
from foredraft.api.llm import runner_of, twin
from foredraft.workbench.bench import Run, interleave, timed_decoder
from foredraft.workbench.prompt_files import Case, read_cases


def main() -> None:
    parser = arguments(__doc__, limit=4)
    parser.add_argument("task", help="a category of the prompts")
    parser.add_argument("--beams", type=int, default=4)
    parser.add_argument("--draft", action="append", default=[], help="time this draft too")
    parser.add_argument("--characters", type=int, help="use only the start of each prompt")
    parser.add_argument("--check", action="store_true", help="compare with transformers instead")
    args = parser.parse_args()
    cases = [
        Case(str(case.prompt)[: args.characters], case.category, case.place)
        for case in of_tasks(read_cases(args.prompts), [args.task])
    ][: args.limit]
    llm = LLM(args.model)
    options: dict[str, Any] = {"beams": args.beams, "max_tokens": args.max_tokens, "raw": True}
    decoders = {
        name: timed_decoder(twin(llm), draft=name, **options)
        for name in ("none", "auto", *args.draft)
    }
    if args.check:
        causal = runner_of(llm).checkpoint.kind == "text"
        head = getattr(transformers, "AutoModelForCausalLM" if causal else "AutoModelForSeq2SeqLM")
        model = head.from_pretrained(args.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)

        def theirs(case: Case) -> Run:
            inputs = tokenizer(case.prompt, return_tensors="pt")
            output = model.generate(**inputs, num_beams=args.beams, max_new_tokens=args.max_tokens)
            return Run(output[0, inputs.input_ids.shape[1] if causal else 1 :].tolist(), 1, 1, 1, 1)

        same = sum(theirs(case).token_ids == decoders["auto"](case).token_ids for case in cases)
        print(f"{same} of {len(cases)} answers have the tokens of transformers.")
    else:
        list(interleave(decoders, [Case("Once upon a time", "", "")]))  # Fresh memory is slow.
        report(interleave(decoders, cases), args.out)


if __name__ == "__main__":
    main()
