"""Foredraft's ways of decoding against one another.

The decoders answer each prompt side by side, taking turns step by step, and each is charged for
its own steps. So a machine whose speed changes from one second to the next treats them alike.
The model is warmed up first. The decoder `cold` goes without the n-gram table that this builds.
"""

import copy
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import DEFAULT_DRAFT, arguments, cases_of, of_tasks, report, with_system

from foredraft import LLM, Piece
from foredraft.api.llm import runner_of, twin
from foredraft.core.contracts import Segment
from foredraft.drafters import automaton
from foredraft.hub.registry import open_checkpoint
from foredraft.workbench.bench import Run, Trial
from foredraft.workbench.prompt_files import Case

PLAIN = {"draft": "none"}
SUITES: dict[str, dict[str, dict[str, Any]]] = {
    "auto": {"plain": PLAIN, "auto": {}},
    "cold": {"plain": PLAIN, "auto": {}, "cold": {"cold": True}},
    "free": {"plain": PLAIN, "auto": {}, "model-free": {"draft": ["lookup", "recycle"]}},
    "other-drafts": {
        "plain": PLAIN,
        "no second checkpoint": {"draft": ["lookup", "recycle", "self:int4"]},
        "useless draft": {"draft": "useless"},
    },
    "hand-set": {
        "auto": {},
        **{f"135M, gamma {n}": {"draft": DEFAULT_DRAFT, "gamma": n} for n in (2, 4, 7)},
        "self:int4, gamma 4": {"draft": "self:int4", "gamma": 4},
        "lookup, gamma 7": {"draft": "lookup", "gamma": 7},
    },
    "drafters": {
        "plain": PLAIN,
        "auto": {},
        **{name: {"draft": name} for name in ("lookup", "recycle", "self:int4", "self:skip")},
        "135M": {"draft": DEFAULT_DRAFT},
        "hierarchy": {"draft": "self:int4", "subdraft": [DEFAULT_DRAFT, "lookup"]},
        "135M, overlap": {"draft": DEFAULT_DRAFT, "overlap": True},
    },
    "lossy": {
        "plain": PLAIN,
        **{
            rule: {"draft": DEFAULT_DRAFT, "verify": rule}
            for rule in ("lenient", "threshold", "bild")
        },
    },
    "sampling": {
        "plain": PLAIN,
        **{
            rule: {"draft": DEFAULT_DRAFT, "verify": rule}
            for rule in ("match", "rejection", "block")
        },
    },
}


def side_by_side(streams: Mapping[str, Iterator[Piece]]) -> dict[str, Run]:
    """The stream with the fewest tokens goes next."""
    times: dict[str, list[float]] = {name: [] for name in streams}
    runs: dict[str, Run] = {}
    while running := [name for name in streams if name not in runs]:
        name = min(running, key=lambda name: len(times[name]))
        started = time.perf_counter()
        result = next(streams[name]).result
        times[name].append(time.perf_counter() - started)
        if result:
            prefill, *decode = times[name]
            s = result.stats
            runs[name] = Run(result.token_ids, s.prompt_tokens, s.steps, prefill, sum(decode))
    return {name: runs[name] for name in streams}


def decoder_for(options: dict[str, Any], llm: LLM, model: str) -> LLM:
    """It takes from the options those that are not a request's."""
    if options.pop("overlap", False):
        return LLM(model, overlap=True)
    table = copy.copy(runner_of(llm).table)
    if options.pop("cold", False):
        table.drafter = None
    return twin(llm, table)


def useless_draft(folder: Path) -> str:
    """The usual draft with its logits negated: as costly as ever, and always wrong."""
    from safetensors.torch import load_file, save_file

    weights = next(iter(open_checkpoint(DEFAULT_DRAFT).tensors.values())).path
    shutil.copytree(weights.parent, folder, dirs_exist_ok=True)
    tensors, name = load_file(weights), "model.norm.weight"
    save_file({**tensors, name: -tensors[name]}, folder / weights.name)
    return str(folder)


def copying() -> Case:
    code = "\n".join(Path(automaton.__file__).read_text().splitlines()[:60])
    task = "Return the whole file above, with SuffixMatch renamed to Hit and no other change."
    return Case(f"```python\n{code}\n```\n\n{task}", "copying", "")


def long_text(cases: Sequence[Case]) -> Case:
    """The prompts' articles, and then this project's docs as far as those fall short."""
    articles = [str(case.prompt) for case in cases if case.category in ("summarization", "rag")]
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    text = "\n\n".join([*articles, *(page.read_text() for page in pages)])[:26000]
    return Case(f"{text}\n\nSummarize each of the texts above in turn.", "long context", "")


def time_passes(llm: LLM) -> None:
    """On the KV cache that the last answer left, cut shorter and shorter."""
    cache = runner_of(llm).prefix_cache.idle[-1].cache
    for length in (cache.length, cache.length // 2, cache.length // 10):
        times: dict[int, list[float]] = {1: [], 8: []}
        for size in [1, 8] * 7:
            cache.truncate(length)
            tree = Segment(cache, range(size), [(node - 1) // 2 for node in range(size)], size)
            started = time.perf_counter()
            runner_of(llm).target.forward([tree])
            times[size].append(time.perf_counter() - started)
        medians = {size: round(statistics.median(each) * 1e3) for size, each in times.items()}
        print(f"{length} cached tokens; ms a pass, by its tokens: {medians}")


class NativeTime:
    """Stands in for a model's program, and adds up the time spent inside it."""

    seconds = 0.0

    def __init__(self, program: Any) -> None:
        self._program, self.new_cache = program, program.new_cache

    def forward(self, *arguments: Any) -> Any:
        started = time.perf_counter()
        logits = self._program.forward(*arguments)
        NativeTime.seconds += time.perf_counter() - started
        return logits


def python_share(llm: LLM, cases: Sequence[Case], options: dict[str, Any]) -> None:
    models: list[Any] = [runner_of(llm).target, *runner_of(llm).models.drafts.values()]
    for model in models:
        model.program = NativeTime(model.program)
    total = native = 0.0
    for case in cases:
        stream = llm.stream(case.prompt, **options)
        next(stream)
        started, NativeTime.seconds = time.perf_counter(), 0.0
        list(stream)
        total, native = total + time.perf_counter() - started, native + NativeTime.seconds
    print(f"Outside the native passes: {1 - native / total:.1%} of the decoding time")


def main() -> None:
    parser = arguments(__doc__, limit=7)
    parser.add_argument("suite", choices=[*SUITES, "copying", "long-context", "python-share"])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--top-p", type=float, default=1)
    parser.add_argument(
        "--tasks", nargs="+", default=[], help="only the prompts of these categories"
    )
    args = parser.parse_args()
    common = {
        "max_tokens": args.max_tokens,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "seed": 0,
    }
    cases, llm = of_tasks(cases_of(args), args.tasks), LLM(args.model)
    llm.warm_up()
    if args.suite == "python-share":
        return python_share(llm, cases, common)
    cases = {
        "copying": [with_system(copying(), args.system)],
        "long-context": [long_text(cases)],
    }.get(args.suite, cases)

    with tempfile.TemporaryDirectory() as folder:
        suite = copy.deepcopy(SUITES.get(args.suite, SUITES["auto"]))
        for options in suite.values():
            if options.get("draft") == "useless":
                options["draft"] = useless_draft(Path(folder))
        twins = {name: decoder_for(options, llm, args.model) for name, options in suite.items()}

        def trial(case: Case) -> Trial:
            for each in twins.values():
                each.reset()
            streams = {n: twins[n].stream(case.prompt, **common, **suite[n]) for n in suite}
            return Trial(case.category, side_by_side(streams))

        report(map(trial, cases), args.out)
    if args.suite == "long-context":
        time_passes(twins["plain"])
    return None


if __name__ == "__main__":
    main()
