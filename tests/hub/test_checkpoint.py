"""Checkpoints in folders. Those on the Hub are in test_download.py."""

import json
import os
import shutil

import pytest

from foredraft.core.errors import ModelError
from foredraft.hub.registry import open_checkpoint

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


@pytest.fixture
def sharded(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(shard="30KB"), tmp_path / "model")


def refusal(name, part="folder"):
    with pytest.raises(ModelError) as caught:
        getattr(open_checkpoint(str(name)), part)
    message = str(caught.value)
    assert "\n" not in message
    assert len(message) < 350 + 2 * min(len(str(name)), 200)
    return message


@pytest.mark.parametrize(
    "name",
    ["/no/such", "./no-such", "~no-such-user/model", "/" + "x" * 5000, "/a\0b", __file__],
    ids=range(6),
)
def test_path_that_is_no_folder_is_not_taken_for_a_hub_id(name):
    assert "is not a folder or a GGUF file. Give" in refusal(name)


@pytest.mark.parametrize("name", ["", "two words", "a/b/c", "x" * 5000], ids=lambda name: name[:9])
def test_name_that_cannot_be_a_hub_id_gets_an_example(name):
    assert "neither a folder nor a Hub id such as" in refusal(name)


def test_folder_may_be_named_from_home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert open_checkpoint("~/model").model_type == "llama"


def test_folder_without_a_config_is_refused(tmp_path):
    assert "has no config.json. Give a model" in refusal(tmp_path)


@pytest.mark.parametrize(
    "content", [b"", b'{"model_type": ', b"[]", b"\xff\xfe\xfd", b"[" * 10**5], ids=len
)
def test_config_that_is_not_a_json_object_is_refused(folder, content):
    (folder / "config.json").write_bytes(content)
    assert "cannot be read as JSON" in refusal(folder, "model_type")
    assert refusal(folder, "config").endswith("Restore the original.")


def test_generation_settings_come_from_their_own_file_or_else_the_config(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2], "top_k": null}')
    assert open_checkpoint(str(folder)).generation_config == {"eos_token_id": [1, 2]}
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(str(folder)).generation_config["eos_token_id"] == 256


def test_pickled_weights_are_refused_with_the_way_to_convert_them(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    message = refusal(folder, "tensors")
    assert "has no model.safetensors" in message
    assert "save_pretrained()" in message


@pytest.mark.parametrize("size", [0, 5, 100, 50_000, -1])
def test_truncated_weights_say_which_file_to_delete(folder, size):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:size])
    message = refusal(folder, "tensors")
    assert "truncated or damaged" in message
    assert f"Delete {file.resolve()} and download it again" in message


def test_weights_cut_short_after_their_header_was_read_are_refused(folder):
    tensor = open_checkpoint(str(folder)).tensors["lm_head.weight"]
    os.truncate(tensor.path, tensor.offset + 10)
    with pytest.raises(ModelError, match="truncated or damaged"):
        tensor.read()


def test_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    assert f"has no {shard.name}" in refusal(sharded, "tensors")


@pytest.mark.parametrize("shards", [None, [], {}, {"a": "../model/x.safetensors"}, {"a": "/x"}])
def test_index_that_is_empty_or_points_outside_its_folder_is_refused(sharded, shards):
    (sharded / INDEX).write_text(json.dumps({"weight_map": shards}))
    assert "is damaged. Download it again" in refusal(sharded, "tensors")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_missing_tokenizer_names_the_files_to_add(checkpoint, tmp_path, kind):
    shutil.copy(checkpoint(kind) / "config.json", tmp_path)
    message = refusal(tmp_path, "tokenizer")
    assert "cannot be loaded" in message
    assert "tokenizer.json and tokenizer_config.json beside its weights" in message


def test_damaged_tokenizer_is_refused(folder):
    os.truncate(folder / "tokenizer.json", 100)
    assert "cannot be loaded" in refusal(folder, "tokenizer")
