"""A drafter of your own: it drafts the token that has most often followed the last two."""

import sys
from collections import Counter, defaultdict

from foredraft import LLM
from foredraft.parts import Budget, Draft, Guess, Verdict


class Trigrams:
    def __init__(self, text: list[int]) -> None:
        self.text = text  # The request's own list. It grows between steps.
        self.counts: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        self.counted = 2

    def propose(self, budget: Budget) -> Draft:
        for at in range(self.counted, len(self.text)):
            self.counts[self.text[at - 2], self.text[at - 1]][self.text[at]] += 1
        self.counted = len(self.text)
        pair, chance, drafted = tuple(self.text[-2:]), 1.0, list[Guess]()
        for floor in budget.floors[: budget.depth]:
            if not (followers := self.counts.get(pair)):
                break
            [(token, count)] = followers.most_common(1)
            if (chance := chance * count / (followers.total() + 0.3)) < floor:
                break  # One more token in the batch would cost more time than it is likely to save.
            drafted.append(Guess(token, parent=len(drafted) - 1))
            pair = (pair[1], token)
        return Draft(drafted)

    def observe(self, draft: Draft, verdict: Verdict, logits: object) -> None:
        """It learns from the text alone."""


if __name__ == "__main__":
    llm = LLM(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct", draft="none")
    prompt = "The cat sat on the mat. The dog sat on the log. The cat sat on the"
    result = llm.generate(prompt, raw=True, max_tokens=48, draft=Trigrams)
    plain = llm.generate(prompt, raw=True, max_tokens=48)
    print(result.text)
    print(f"{result.stats.tokens_per_step:.2f} tokens a step")
    print("Same answer:", result.token_ids == plain.token_ids)
