"""Tokens a step at a fixed γ, beside the formula's value at the measured α. Nothing is timed."""

from harness import DEFAULT_DRAFT, arguments, cases_of

from foredraft import LLM
from foredraft.theory import expected_tokens


def main() -> None:
    parser = arguments(__doc__, limit=14)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--gamma", type=int, default=4)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--verify", nargs="+", default=["match"])
    parser.add_argument("--characters", type=int, help="use only the end of each prompt")
    args = parser.parse_args()
    llm = LLM(args.model, draft=args.draft, gamma=args.gamma)
    prompts = [str(case.prompt)[-(args.characters or 0) :] for case in cases_of(args)]
    for rule in args.verify:
        stats = [
            llm.generate(
                prompt,
                verify=rule,
                max_tokens=args.max_tokens,
                temperature=args.temperature,
                seed=seed,
            ).stats
            for seed, prompt in enumerate(prompts)
        ]
        accepted = sum(s.accepted for s in stats)
        alpha = accepted / sum(s.accepted / s.alpha if s.alpha else s.steps - 1 for s in stats)
        steps = sum(s.steps - 1 for s in stats)  # The first has no guesses.
        measured = sum(s.new_tokens - 1 for s in stats) / steps
        print(
            f"{rule}: α {alpha:.3f}, {measured:.2f} tokens a step over {steps} steps, "
            f"{expected_tokens(alpha, args.gamma):.2f} by the formula",
            flush=True,
        )


if __name__ == "__main__":
    main()
