"""`model.generate(..., custom_generate=foredraft.accelerate())`. See docs/torch.md."""

import inspect
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from foredraft.core.errors import InputError, TorchMissingError, shown
from foredraft.loading.runtimes import RuntimeOptions
from foredraft.options.checks import Names, checked
from foredraft.options.method import Gamma, Method

try:
    from foredraft.integrations.call import Call
    from foredraft.integrations.speculator import Speculator, state_of
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    _WITHOUT_TORCH = True  # `from foredraft import *` has to work all the same.
else:
    _WITHOUT_TORCH = False

log = logging.getLogger("foredraft")


def accelerate(
    draft: Names = "auto",
    *,
    subdraft: Names = (),
    gamma: Gamma = "auto",
    tokenizer: Any = None,
    draft_runtime: str = "auto",
    draft_device: str | None = None,
    trust_remote_code: bool = False,
) -> Callable[..., Any]:
    """A decoding method for generate(). Keep it between calls: it holds the draft models."""
    if _WITHOUT_TORCH:
        raise TorchMissingError(
            "accelerate needs torch. Install it with: pip install 'foredraft[torch]'"
        )
    if not isinstance(trust_remote_code, bool):
        raise InputError(
            f"trust_remote_code must be True or False, not {shown(trust_remote_code)}."
        )
    method = Method().updated(checked({"draft": draft, "subdraft": subdraft, "gamma": gamma}))
    setup = RuntimeOptions(draft_runtime, device=draft_device).check("draft_")
    return _Accelerator(
        partial(
            Speculator,
            method=method,
            tokenizer=tokenizer,
            draft_setup=setup,
            trust_remote_code=trust_remote_code,
        )
    )


class _Accelerator:
    def __init__(self, build: Callable[[Any], "Speculator"]) -> None:
        self._build = build
        self._speculators: WeakKeyDictionary[Any, Speculator] = WeakKeyDictionary()
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def __call__(
        self,
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        call = Call(
            model,
            input_ids,
            inputs_tensor,
            logits_processor,
            stopping_criteria,
            generation_config,
            model_kwargs,
            **{**self._withheld(), **_taken(model_kwargs)},
        )
        if not (obstacle := call.obstacle()):
            speculator = self._speculator(model)
            if speculator.target.shape == "plain":  # The runtime has logged why.
                return call.hand_back()
            if not (obstacle := speculator.obstacle(call)):
                return speculator.generate(call)
        if obstacle not in self._logged:
            self._logged.add(obstacle)
            log.warning("transformers decodes this call, without speculation: %s.", obstacle)
        return call.hand_back()

    def _speculator(self, model: Any) -> "Speculator":
        with self._lock:
            known = self._speculators.get(model)
            if known is None or known.state != state_of(model):
                known = self._speculators[model] = self._build(model)
            return known

    def _withheld(self) -> dict[str, Any]:
        """generate() does not pass these on to a custom method, although it has already sent the
        prompt to the streamer, whose reader would then wait for ever. They are in its frame."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "generate" and frame.f_locals.get("custom_generate") is self:
                return _taken(dict(frame.f_locals))
        return {}


def _taken(arguments: dict[str, Any]) -> dict[str, Any]:
    names = ("streamer", "synced_gpus", "assistant_model")
    return {name: arguments.pop(name) for name in names if name in arguments}
