"""A checkpoint type that Foredraft does not have, shaped like GGUF: one file with the config, the
tokenizer and tensors in mixed formats, whose query rows are stored in another order."""

import json
import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from native.parts import stored
from runtimes.passes import divergence, load, prefill, reference, same_bits, text
from safetensors.numpy import load_file, save_file

from foredraft import LLM
from foredraft._native import Format, Matrix
from foredraft.core.errors import InputError, ModelError
from foredraft.hub import registry
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.registry import open_checkpoint
from foredraft.hub.tensors import Tensor
from foredraft.hub.tokenizer import Tokenizer
from foredraft.runtimes.native.loader import NativeLoader

MAGIC = b"ONEFILE!"
WHOLE_BLOCKS = {
    "llama": {"hidden_size": 64, "intermediate_size": 96, "attention_bias": True},
    "gpt2": {"n_embd": 64},
}


@dataclass(frozen=True)
class ReversedRows(Tensor):
    def read(self, first=0, end=None):
        return super().read()[::-1][first:end].copy()


class OneFileCheckpoint(Checkpoint):
    @classmethod
    def recognizes(cls, name):
        return os.path.isfile(name) and Path(name).read_bytes().startswith(MAGIC)

    @cached_property
    def header(self):
        with open(self.name, "rb") as file:
            return json.loads(file.readline().removeprefix(MAGIC)) | {"start": file.tell()}

    @property
    def stored_config(self):
        return self.header["config"]

    @cached_property
    def tokenizer(self):
        inner = tokenizers.Tokenizer.from_str(self.header["tokenizer"])
        return Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=inner), self.name)

    @cached_property
    def tensors(self):
        return {
            name: (ReversedRows if "q_proj" in name else Tensor)(
                Path(self.name), self.header["start"] + offset, dtype, tuple(shape)
            )
            for name, (offset, dtype, shape) in self.header["tensors"].items()
        }


@pytest.fixture
def convert(checkpoint, tmp_path, monkeypatch):
    """Gives the file, and a transformers folder with the very values that the file holds."""
    monkeypatch.setattr(registry, "CHECKPOINT_TYPES", [OneFileCheckpoint])

    def convert(format_of, kind="llama", **config):
        folder = shutil.copytree(checkpoint(kind, **WHOLE_BLOCKS[kind]), tmp_path / "folder")
        tensors, listing, body = load_file(folder / "model.safetensors"), {}, b""
        for name, values in tensors.items():
            format = format_of(name) if values.ndim == 2 else Format.f32
            rows, exact = stored(values.reshape(len(values), -1), format)
            listing[name] = len(body), format.name.upper(), values.shape
            body += (rows[::-1] if "q_proj" in name else rows).tobytes()
            tensors[name] = exact.astype(np.float32).reshape(values.shape)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        header = {
            "config": json.loads((folder / "config.json").read_text()) | config,
            "tokenizer": (folder / "tokenizer.json").read_text(),
            "tensors": listing,
        }
        (file := tmp_path / "blob").write_bytes(MAGIC + json.dumps(header).encode() + b"\n" + body)
        return str(file), folder

    return convert


def mixed(name):
    """Formats differ within the fused query, key and value projection."""
    return Format.f16 if "k_proj" in name or "down_proj" in name else Format.q4_1


def test_float_tensors_give_the_bits_and_the_text_of_the_same_model_in_a_folder(convert):
    file, folder = convert(lambda name: Format.bf16)
    assert isinstance(open_checkpoint(file), OneFileCheckpoint)
    assert same_bits(prefill(load(file), text(20)), prefill(load(folder), text(20)))
    ours, theirs = (LLM(each, threads=1).generate("Hi", max_tokens=20) for each in (file, folder))
    assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)


def test_quantized_tensors_are_held_as_stored_and_match_transformers(convert):
    file, folder = convert(lambda name: Format.q4_1)
    model, shapes = load(file), open_checkpoint(file).shapes.values()
    matrices = [shape for _, shape in shapes if len(shape) == 2]
    assert model.weight_bytes == sum(Matrix.bytes_for(Format.q4_1, *shape) for shape in matrices)
    # Only the activations are rounded, to 8 bits.
    assert 0 < divergence(reference(folder, text(50)), prefill(model, text(50))) < 0.002


@pytest.mark.parametrize("kind", ["llama", "gpt2"])  # GPT-2 stores its matrices transposed.
def test_formats_may_be_mixed_within_a_layer(convert, monkeypatch, kind):
    monkeypatch.setattr("foredraft.runtimes.native.matrices._CHUNK_BYTES", 1)
    file, folder = convert(mixed, kind)
    assert divergence(reference(folder, text(50)), prefill(load(file), text(50))) < 0.002


def test_it_serves_as_target_and_as_draft_with_the_tokens_of_plain_decoding(convert):
    file, folder = convert(mixed, eos_token_id=None)
    for target, draft in [(file, "self:int4"), (file, "self:skip"), (file, folder), (folder, file)]:
        llm = LLM(target, draft=str(draft), threads=1)
        plain = llm.generate("Hello", max_tokens=30, draft="none")
        drafted = llm.generate("Hello", max_tokens=30, gamma=3)
        assert drafted.token_ids == plain.token_ids
        assert str(draft) in drafted.stats.drafters


def test_a_target_is_never_requantized_and_a_draft_only_to_fewer_bytes(convert):
    checkpoint = open_checkpoint(convert(lambda name: Format.q4_1)[0])
    as_stored = NativeLoader(checkpoint, "stored").bytes
    assert NativeLoader(checkpoint, "int4").bytes == as_stored
    assert NativeLoader(checkpoint, "int8", draft=True).bytes == as_stored
    assert NativeLoader(checkpoint, "int4", draft=True).bytes < as_stored


def test_torch_is_refused_with_the_reason(convert):
    with pytest.raises(InputError, match=r"only the native runtime reads\. Remove dtype"):
        LLM(convert(mixed)[0], dtype="float32")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_act": "mish"}, r"'mish'.*Give this model in the transformers format"),
        ({"vocab_size": 300}, r"config implies \[300, 64\]\. Use the config that came"),
        ({"hidden_size": "wide"}, "The config of .* is not valid"),
    ],
)
def test_a_config_that_cannot_be_run_gives_cause_and_cure(convert, config, message):
    with pytest.raises(ModelError, match=message):
        LLM(convert(mixed, **config)[0])


def test_a_truncated_file_is_refused(convert):
    file, _ = convert(mixed)
    os.truncate(file, os.path.getsize(file) - 100)
    with pytest.raises(ModelError, match="truncated or damaged"):
        LLM(file)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("Q4_1", (4, 48)), ("Q4_1", (64,)), ("INT4", (4, 64))]
)
def test_only_whole_blocks_of_a_stored_format_are_readable(dtype, shape):
    assert not Tensor(Path("weights"), 0, dtype, shape).is_readable
