"""The options that every command shares, declared once."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.core.defaults import DEFAULT_MODEL

if TYPE_CHECKING:
    from foredraft.api.llm import LLM


def _option(panel: str, text: str) -> Any:
    return typer.Option(help=text, rich_help_panel=panel)


_model = functools.partial(_option, "Model")
_speculation = functools.partial(_option, "Speculation")
_sampling = functools.partial(_option, "Sampling (unset: as in the model's generation config)")


@dataclass(frozen=True)
class Shared:
    model: Annotated[str, _model("A Hub id or a folder.")] = DEFAULT_MODEL
    weights: Annotated[str, _model("stored, int8 or int4. The last two alter the model.")] = (
        "stored"
    )
    runtime: Annotated[str, _model("auto or native.")] = "auto"
    threads: Annotated[int | None, _model("Default: the cores this process may use.")] = None
    draft: Annotated[
        list[str] | None,
        _speculation(
            "auto (default), none, lookup, recycle, self:int4, self:int8, or a model's Hub id or "
            "folder. Repeat it to merge several."
        ),
    ] = None
    subdraft: Annotated[
        list[str] | None, _speculation("A drafter for the draft model. Repeat it to go deeper.")
    ] = None
    gamma: Annotated[str, _speculation("auto, or a fixed number of guesses a step.")] = "auto"
    verify: Annotated[str, _speculation("match or rejection.")] = "match"
    max_tokens: Annotated[int | None, _sampling("The most new tokens.")] = None
    temperature: Annotated[float | None, _sampling("0 is greedy.")] = None
    top_k: Annotated[int | None, _sampling("Keep this many likeliest tokens.")] = None
    top_p: Annotated[float | None, _sampling("Keep the likeliest up to this mass.")] = None
    min_p: Annotated[float | None, _sampling("Keep those this likely, next to the best.")] = None
    repetition_penalty: Annotated[float | None, _sampling("1 is none.")] = None
    seed: Annotated[int | None, _sampling("The same seed gives the same answer.")] = None
    stop: Annotated[list[str] | None, _sampling("End before this text. Repeatable.")] = None

    def request(self) -> dict[str, Any]:
        """The options for each request. Asking before `load` finds a mistake early."""
        from foredraft.api.options import checked

        names = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        return checked({name: getattr(self, name) for name in (*names, "seed", "stop")})

    def load(self) -> "LLM":
        from foredraft.api.llm import LLM

        gamma: Any = (
            int(self.gamma) if self.gamma.isdecimal() and len(self.gamma) < 9 else self.gamma
        )
        return LLM(
            self.model,
            draft=self.draft or "auto",
            subdraft=self.subdraft or (),
            gamma=gamma,
            verify=self.verify,
            weights=self.weights,
            runtime=self.runtime,
            threads=self.threads,
            progress=True,
        )


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")]
Color = Annotated[
    bool, typer.Option("--color", help="Colour each token: accepted guess, correction or bonus.")
]
ShowStats = Annotated[bool, typer.Option("--stats", help="Add figures by drafter and by depth.")]


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the shared options, gathered into its first parameter."""

    def run(**given: Any) -> None:
        command(Shared(**{field.name: given.pop(field.name) for field in fields(Shared)}), **given)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in (
            *list(inspect.signature(command).parameters.values())[1:],
            *inspect.signature(Shared).parameters.values(),
        )
    ]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
