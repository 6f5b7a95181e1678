"""What the symbols in a report mean."""

from foredraft.workbench.report.blocks import Facts

_TERMS = {
    "speed-up": "Tokens a second, over those of plain decoding, after the first token.",
    "α": "The acceptance rate: how often a draft token is accepted, given that those before it "
    "were.",
    "γ": "The draft tokens of a step.",
    "E": "The expected tokens a step, the target's own included: (1 − α^(γ+1)) / (1 − α).",
    "c": "The cost ratio: the time to draft one token, over that of a step of plain decoding.",
    "v": "The time of a step that verifies γ draft tokens, drafting aside, over that of a step of "
    "plain decoding.",
    "intervals": "In brackets and as error bars: 95% confidence intervals.",
}


def terms(*left_out: str) -> Facts:
    return Facts("Terms", {term: text for term, text in _TERMS.items() if term not in left_out})
