"""Translation, summaries and transcription: Foredraft, transformers and CTranslate2, greedy.

All three compute in float32 from the same checkpoint, and take turns input by input. CTranslate2
reads its settings, such as CT2_USE_MKL, from the environment.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctranslate2  # type: ignore[import-not-found,import-untyped,unused-ignore]
import numpy as np
import torch
import transformers
from harness import arguments, of_tasks, report

from foredraft import LLM
from foredraft.api.llm import twin
from foredraft.core.machine import usable_cores
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.registry import open_checkpoint
from foredraft.speech.files import AudioFile
from foredraft.workbench.bench import Run, TimedDecoder, interleave, timed_decoder
from foredraft.workbench.prompt_files import Case, read_cases

RATE = 16000
clock = time.perf_counter


def text_cases(args: argparse.Namespace, checkpoint: Checkpoint) -> list[Case]:
    """Those of the task that the encoder has room for."""
    limit = checkpoint.source_limit

    def fits(case: Case) -> bool:
        tokens = checkpoint.tokenizer.encode(str(case.prompt), limit, add_special_tokens=True)
        return tokens is not None and len(tokens) <= limit

    cases = of_tasks(read_cases(args.prompts), [args.task])
    return list(filter(fits, cases))[: args.limit]


def clips(folder: Path) -> dict[str, Any]:
    """Each WAV file, and all of them joined."""
    found = {
        path.name: np.concatenate(list(AudioFile(path).blocks(RATE)))
        for path in sorted(folder.glob("*.wav"))
    }
    return found | {"joined": np.concatenate(list(found.values()))[: 30 * RATE]}


def by_foredraft(llm: LLM, audio: dict[str, Any], **options: Any) -> TimedDecoder:
    def run(case: Case) -> Run:
        llm.reset()
        started = clock()
        transcription = llm.transcribe(
            audio[str(case.prompt)], sampling_rate=RATE, language="en", **options
        )
        s, seconds = transcription.stats, clock() - started
        return Run(
            transcription.token_ids,
            s.prompt_tokens,
            s.steps,
            seconds - s.decode_seconds,
            s.decode_seconds,
        )

    return run


class Stopwatch(transformers.StoppingCriteria):
    """It is asked after each step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        self.times.append(clock())
        self.tokens = input_ids[0].tolist()
        return torch.zeros(1, dtype=torch.bool)


def by_transformers(
    model: Any, inputs_of: Callable[[Case], Any], skip: int, **options: Any
) -> TimedDecoder:
    def run(case: Case) -> Run:
        started, watch = clock(), Stopwatch()
        criteria = transformers.StoppingCriteriaList([watch])
        model.generate(**inputs_of(case), stopping_criteria=criteria, num_beams=1, **options)
        first, last = watch.times[0], watch.times[-1]
        return Run(watch.tokens[skip:], 1, len(watch.times), first - started, last - first)

    return run


def by_ctranslate2(folder: str, checkpoint: Checkpoint, most: int) -> TimedDecoder:
    translator = ctranslate2.Translator(
        folder, compute_type="float32", intra_threads=usable_cores()
    )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    written = checkpoint.generation_config
    forced = [written["forced_bos_token_id"]] if "forced_bos_token_id" in written else []

    def run(case: Case) -> Run:
        started, times = clock(), []
        source = tokenizer.convert_ids_to_tokens(tokenizer.encode(case.prompt))
        (result,) = translator.translate_batch(
            [source],
            [tokenizer.convert_ids_to_tokens(forced)] if forced else None,
            beam_size=1,
            max_input_length=0,
            max_decoding_length=most,
            min_decoding_length=max(written.get("min_length", 1) - 1, 0),
            no_repeat_ngram_size=written.get("no_repeat_ngram_size", 0),
            return_end_token=True,
            callback=lambda step: times.append(clock()),
        )
        tokens = tokenizer.convert_tokens_to_ids(result.hypotheses[0])
        return Run(tokens, len(source), len(tokens), times[0] - started, times[-1] - times[0])

    return run


def by_ctranslate2_whisper(
    folder: str, checkpoint: Checkpoint, inputs_of: Callable[[Case], Any]
) -> TimedDecoder:
    whisper = ctranslate2.models.Whisper(
        folder, compute_type="float32", intra_threads=usable_cores()
    )
    names = ("startoftranscript", "en", "transcribe", "notimestamps")
    prompt = [checkpoint.tokenizer.vocabulary[f"<|{name}|>"] for name in names]
    end = checkpoint.generation_config["eos_token_id"]

    def run(case: Case) -> Run:
        """It reports no steps, so the time to its first token is that of a run that ends there."""
        started = clock()
        features = ctranslate2.StorageView.from_array(inputs_of(case)["input_features"].numpy())
        encoded, after_encoder = whisper.encode(features), clock()
        whisper.generate(encoded, [prompt], beam_size=1, max_length=len(prompt) + 1)
        first = clock()
        tokens = [*whisper.generate(encoded, [prompt], beam_size=1)[0].sequences_ids[0], end]
        rest = clock() - first - (first - after_encoder)
        return Run(tokens, len(prompt), len(tokens), first - started, rest)

    return run


def main() -> None:
    parser = arguments(__doc__, limit=8)
    parser.add_argument(
        "task", help="a category of the prompts, or speech if --prompts holds clips"
    )
    parser.add_argument("--assistant", help="a draft for the assisted generation of transformers")
    parser.add_argument("--draft", action="append", default=[], help="time this draft of ours too")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--converted", type=Path, help="keep CTranslate2's model in this folder")
    args = parser.parse_args()
    if args.task == "speech" and not any(args.prompts.glob("*.wav")):
        parser.error("for speech, give --prompts a folder of WAV files")
    torch.set_num_threads(usable_cores())
    transformers.logging.set_verbosity_error()
    llm, checkpoint, speech = LLM(args.model), open_checkpoint(args.model), args.task == "speech"
    drafts = {"plain": "none", "auto": "auto", **{name: name.split(",") for name in args.draft}}

    if speech:
        audio = clips(args.prompts)
        cases = [Case(name, name if name == "joined" else "clips", "") for name in audio]
        decoders = {n: by_foredraft(twin(llm), audio, draft=draft) for n, draft in drafts.items()}
        options: dict[str, Any] = {"language": "en", "skip": 4}
        head: Any = transformers.AutoModelForSpeechSeq2Seq

        def inputs_of(case: Case) -> Any:
            clip = audio[str(case.prompt)]
            return checkpoint.extractor(clip, sampling_rate=RATE, return_tensors="pt")
    else:
        cases, most = text_cases(args, checkpoint), args.max_tokens
        decoders = {
            n: timed_decoder(twin(llm), draft=d, max_tokens=most, beams=1)
            for n, d in drafts.items()
        }
        options, head = {"max_new_tokens": most, "skip": 1}, transformers.AutoModelForSeq2SeqLM
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)

        def inputs_of(case: Case) -> Any:
            return tokenizer(case.prompt, return_tensors="pt")

    if not args.alone:
        model = head.from_pretrained(args.model, dtype=torch.float32)
        modes: dict[str, dict[str, Any]] = {"plain": {}}
        if args.assistant:
            modes["assisted"] = {"assistant_model": head.from_pretrained(args.assistant)}
        if not speech:
            modes["prompt lookup"] = {"prompt_lookup_num_tokens": 10}
        for name, mode in modes.items():
            decoders[f"transformers {name}"] = by_transformers(model, inputs_of, **options, **mode)
        with tempfile.TemporaryDirectory() as scratch:
            folder = str(args.converted or Path(scratch, "model"))
            if not Path(folder).exists():
                ctranslate2.converters.TransformersConverter(args.model).convert(folder)
            decoders["CTranslate2"] = (
                by_ctranslate2_whisper(folder, checkpoint, inputs_of)
                if speech
                else by_ctranslate2(folder, checkpoint, most)
            )
    list(interleave(decoders, cases[:1]))  # The first passes touch fresh memory.
    report(interleave(decoders, cases), args.out)


if __name__ == "__main__":
    main()
