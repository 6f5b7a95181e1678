"""Foredraft against OpenVINO GenAI, each with its own four-bit weights of one checkpoint.

It needs openvino-genai, and models that `optimum-cli export openvino` has converted.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from harness import arguments, cases_of, prompt_tokens, report

from foredraft import LLM
from foredraft.core.machine import usable_cores
from foredraft.hub.registry import open_checkpoint
from foredraft.hub.tokenizer import Tokenizer
from foredraft.workbench.bench import Run, TimedDecoder, interleave, timed_decoder
from foredraft.workbench.prompt_files import Case

MODES: dict[str, dict[str, int]] = {
    "plain": {},
    "lookup": {"num_assistant_tokens": 5, "max_ngram_size": 3},
    "draft": {"num_assistant_tokens": 3},
}
# These prefill faster than its defaults, and decode as fast.
TUNED = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}


def peer(mode: str, target: Path, draft: Path, tokenizer: Tokenizer, limit: int) -> TimedDecoder:
    properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": usable_cores(), **TUNED}
    if mode == "draft":
        properties["draft_model"] = genai.draft_model(draft, "CPU", **properties)
    elif mode == "lookup":
        properties["prompt_lookup"] = True
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 2048
    pipeline = genai.LLMPipeline(target, "CPU", scheduler_config=scheduler, **properties)

    def run(case: Case) -> Run:
        ids, times = prompt_tokens(tokenizer, case), []

        class Clock(genai.StreamerBase):  # type: ignore[misc]
            def write(self, tokens: int | list[int]) -> Any:
                times.append(time.perf_counter())
                return genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        config = pipeline.get_generation_config()
        config.update_generation_config(max_new_tokens=limit, do_sample=False, **MODES[mode])
        started = time.perf_counter()
        [tokens] = pipeline.generate(openvino.Tensor(np.array([ids])), config, Clock()).tokens
        return Run(tokens, len(ids), len(times), times[0] - started, times[-1] - times[0])

    return run


def main() -> None:
    parser = arguments(__doc__, limit=7)
    parser.add_argument("--converted", type=Path, required=True, help="the target's folder")
    parser.add_argument("--converted-draft", type=Path, help="for the mode `draft`")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["plain", "lookup"])
    args = parser.parse_args()
    tokenizer, llm = open_checkpoint(args.model).tokenizer, LLM(args.model, weights="int4")
    llm.warm_up()
    decoders = {"foredraft auto": timed_decoder(llm, max_tokens=args.max_tokens, temperature=0)}
    for mode in args.modes:
        decoders[mode] = peer(
            mode, args.converted, args.converted_draft, tokenizer, args.max_tokens
        )
    cases = cases_of(args)
    for run in decoders.values():  # OpenVINO compiles and repacks on its first request.
        run(Case("Say hello.", "", ""))
    report(interleave(decoders, cases), args.out)


if __name__ == "__main__":
    main()
