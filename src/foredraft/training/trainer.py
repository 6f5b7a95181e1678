"""The training loop, and its checkpoint."""

import json
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from foredraft.requests.prompts import TokenizedPrompt
from foredraft.runtimes.torch.network import enough_memory
from foredraft.training.folders import Folders, require_format, require_same
from foredraft.training.losses import divergence
from foredraft.training.recipe import Progress, Recipe
from foredraft.training.student import Student, diverged
from foredraft.training.targets import SoftTargets

_FORMAT = 1
_STEP_TOKENS, _STEP_ANSWERS = 256, 8  # Gradients accumulate until either is reached.
_WARM_UP_STEPS = 10
_SAVE_SECONDS = 30  # Between checkpoints.
_SAVE_SHARE = 0.03  # They come less often if they would take more of the time than this.
_MOMENTS = ("exp_avg", "exp_avg_sq")

# Returns a prompt and its soft targets, given its number and the count of answers trained on.
ExampleLoader = Callable[[int, int], tuple[TokenizedPrompt, SoftTargets]]


@dataclass
class TrainingState:
    steps: int = 0
    answers: int = 0
    tokens: int = 0
    seconds: float = 0.0
    loss: float = 0.0  # Per token, a moving average over the last steps.
    next: int = 0  # The number of the next prompt.


class Trainer:
    def __init__(self, student: Student, recipe: Recipe, folders: Folders) -> None:
        self._student, self._recipe, self._folders = student, recipe, folders
        self._optimizer = torch.optim.Adam(student.weights.values(), betas=(0.9, 0.99), fused=True)
        self.done = TrainingState()
        if folders.checkpoint.exists():
            self._restore()

    def train(
        self,
        example: ExampleLoader,
        count: int,
        seconds: float,
        temperature: float,
        progress: Progress,
    ) -> None:
        """Until the time or the epochs are spent, earlier runs included. One step at least."""
        done = self.done

        def spent() -> float:
            used = max(
                done.seconds / max(seconds, 1e-9), done.answers / count / self._recipe.epochs
            )
            return used if done.steps else 0

        save_at, saved = done.seconds + _SAVE_SECONDS, done.steps
        origin = time.perf_counter() - done.seconds
        with _deferring_signals() as stopped, enough_memory("training the draft"):
            while spent() < 1 and not stopped:
                rate = min((done.steps + 1) / _WARM_UP_STEPS, 1) * (1 - spent())
                self._step(example, count, temperature, rate * self._recipe.peak_rate)
                done.seconds = time.perf_counter() - origin
                progress("Training", min(spent(), 1), f"step {done.steps:,}, loss {done.loss:.3f}")
                if done.seconds >= save_at:
                    self._save()
                    took, saved = time.perf_counter() - origin - done.seconds, done.steps
                    save_at = done.seconds + max(_SAVE_SECONDS, took / _SAVE_SHARE)
            if done.steps > saved:
                self._save()

    def _step(self, example: ExampleLoader, count: int, temperature: float, rate: float) -> None:
        student, done = self._student, self.done
        tensor, total, tokens = student.network.tensor, 0.0, 0
        for _ in range(min(_STEP_ANSWERS, count)):
            done.next %= count
            prompt, targets = example(done.next, done.answers)
            kept = slice(student.longest_answer)
            logits = student.logits(prompt, targets.answer[kept].tolist())
            loss = divergence(
                self._recipe.loss,
                logits / temperature if temperature else logits,
                tensor(targets.tokens[kept]).long(),
                tensor(targets.probabilities[kept]),
            ).sum()
            torch.autograd.backward(loss / _STEP_TOKENS)
            total, tokens = total + loss.item(), tokens + len(logits)
            done.next, done.answers = done.next + 1, done.answers + 1
            if tokens >= _STEP_TOKENS:
                break
        if not torch.nn.utils.clip_grad_norm_(student.weights.values(), 1.0).isfinite():
            raise diverged()
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        done.steps, done.tokens = done.steps + 1, done.tokens + tokens
        done.loss += (total / tokens - done.loss) / min(done.steps, 20)

    def _save(self) -> None:
        tensors = {}
        for name, weight in self._student.weights.items():
            if state := self._optimizer.state.get(weight):
                tensors[f"weight/{name}"] = weight.detach().contiguous()
                tensors |= {f"{key}/{name}": state[key].contiguous() for key in _MOMENTS}
        metadata = {
            "format": _FORMAT,
            "start": self._recipe.started_from,
            "done": asdict(self.done),
        }
        with self._folders.staged(self._folders.work) as folder:
            file = folder / self._folders.checkpoint.name
            save_file(tensors, file, {"foredraft": json.dumps(metadata)})

    @torch.no_grad()
    def _restore(self) -> None:
        path = self._folders.checkpoint
        with safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {}).get("foredraft", "{}"))
            require_format(metadata.get("format"), _FORMAT, path)
            require_same(metadata["start"], self._recipe.started_from, path)
            self.done, stored = TrainingState(**metadata["done"]), set(file.keys())
            for name, weight in self._student.weights.items():
                if f"weight/{name}" in stored:
                    weight.copy_(file.get_tensor(f"weight/{name}"))
                    self._optimizer.state[weight] = {
                        "step": weight.new_tensor(self.done.steps),
                        **{
                            key: torch.empty_like(weight).copy_(file.get_tensor(f"{key}/{name}"))
                            for key in _MOMENTS
                        },
                    }


@contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the end of the block. A second Ctrl-C does not."""
    received: list[int] = []
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def handle(number: int, frame: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    for number, handler in usual.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, handle)
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
