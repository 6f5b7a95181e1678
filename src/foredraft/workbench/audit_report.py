"""What `audit` shows."""

from collections.abc import Iterator

from foredraft.workbench.audit import Audit, Difference, Token
from foredraft.workbench.bias import BiasResult
from foredraft.workbench.report.blocks import Block, Prose, Table, counted


def blocks(audit: Audit) -> Iterator[Block]:
    ties = sum(each.tie for each in audit.differences)
    same = (
        f"{audit.prompts - len(audit.differences)} of {audit.prompts} answers had the same tokens"
    )
    same += " at temperature 0" if audit.distribution else ""
    same += f", and {ties} diverged only at a numerical tie." if ties else "."
    work = f"{audit.accepted:,} of {audit.drafted:,} draft tokens were accepted."
    yield Prose("", [f"{audit.config.description}.", same, work])
    if first := audit.first_difference:
        yield Prose("First tie" if first.tie else "First difference", list(_explained(first)))
    if audit.distribution:
        yield _distribution(audit.distribution)
    if audit.skipped:
        yield Prose("Skipped", [f"{each.place}: {each.reason}" for each in audit.skipped])
    if audit.passed and not audit.complete:
        yield Prose(
            "Stopped early", ["No difference had been found, but the audit did not finish."]
        )
    else:
        yield Prose("Passed" if audit.passed else "Failed", list(_verdict(audit)))


def _explained(difference: Difference) -> Iterator[str]:
    yield f"{difference.place}, new token {difference.position + 1}, after {difference.after!r}"
    yield f"  plain:       {_token(difference.plain)}"
    yield f"  speculative: {_token(difference.speculative)}"
    if difference.margin is not None:
        allowed = f"up to {difference.tolerance:.2g}" if difference.tolerance else "nothing"
        yield f"  logit margin {difference.margin:.4g}, where rounding explains {allowed}"
    elif difference.plain and difference.speculative:
        yield "  no logit margin: the target's filters rule that token out"


def _token(token: Token | None) -> str:
    return f"{token.text!r} (id {token.id})" if token else "had ended"


def _distribution(result: BiasResult) -> Table:
    rows = [
        (each.tokens, f"{each.observed:,}", f"{each.expected:,.1f}", f"{each.p_value:.2g}")
        for each in result.counts
    ]
    rows.append(("all, by their rank", "", "", f"{result.rank_p_value:.2g}"))
    note = (
        f"Together p = {result.p_value:.2g}; under {result.false_alarms:g} fails. A rule that "
        f"moves {result.detectable_shift:.1%} of the tokens into or out of one of these sets is "
        f"caught {result.power:.0%} of the time. Four times the --samples halve that share."
    )
    title = f"Distribution of {counted(result.samples, 'sampled token')}"
    return Table(title, ("tokens", "observed", "expected", "p"), rows, note)


def _verdict(audit: Audit) -> Iterator[str]:
    if not audit.passed:
        yield "Speculative decoding changed the answers."
        if not audit.config.exact:
            yield "This verification rule is lossy. Use --verify match for the target's answers."
        return
    yield "No difference beyond a numerical tie was found."
    if not audit.drafted:
        yield "But no token was drafted, so this proves nothing. Name a --draft and fix --gamma."
    if not audit.config.exact:
        yield "But this verification rule is lossy, and may differ on other prompts."
    elif not audit.config.coupled and not audit.distribution:
        yield "Decoding was greedy. Set a --temperature to test verification when sampling."
