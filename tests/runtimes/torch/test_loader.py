import json
import shutil

import pytest
import torch
import transformers
from runtimes.torch.modules import assert_close, build, reference, text

from foredraft.core.contracts import chain
from foredraft.core.errors import InputError, ModelError
from foredraft.hub.loaded import LoadedCheckpoint
from foredraft.hub.registry import open_checkpoint
from foredraft.runtimes.torch.loader import Placement, TorchLoader


def plan(folder, **placement):
    return TorchLoader(open_checkpoint(str(folder)), Placement(**placement))


@pytest.mark.parametrize(
    ("placement", "error", "message"),
    [
        ({"device": "gpu"}, InputError, "Use cpu, cuda, mps"),
        ({"device": "cuda:99"}, ModelError, "pip install|Use a number"),
        ({"device": "meta"}, ModelError, "no meta device"),
        ({"dtype": "int8"}, InputError, "float32, float16, bfloat16"),
        ({"device": "cpu", "device_map": "auto"}, InputError, "only one"),
        ({"device_map": "everywhere"}, InputError, "auto, balanced"),
        ({"device_map": {"": 99}}, ModelError, "cuda"),
    ],
)
def test_bad_placement_is_refused_before_the_weights_are_read(tmp_path, placement, error, message):
    build().config.save_pretrained(tmp_path)
    with pytest.raises(error, match=message):
        plan(tmp_path, **placement)


@pytest.mark.parametrize("kind", ["bert", "vit"])
def test_model_that_generates_no_text_is_refused(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="neither a causal"):
        plan(tmp_path)


def test_pickled_weights_are_never_read(tmp_path):
    module = build()
    module.config.save_pretrained(tmp_path)
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="only safetensors"):
        plan(tmp_path)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 3}, {"intermediate_size": 8}])
def test_weights_that_do_not_fit_are_not_replaced_by_random_ones(checkpoint, tmp_path, change):
    config = shutil.copytree(checkpoint(), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=r"do not fit .* model\.layers"):
        plan(config.parent).load()


def test_weights_keep_their_stored_type_unless_another_is_asked_for(checkpoint, capfd):
    folder, read = checkpoint(dtype=torch.bfloat16), []
    stored, wide = plan(folder, device="cpu"), plan(folder, device="cpu", dtype="float32")
    capfd.readouterr()
    assert stored.load(read.append).weight_bytes == stored.size == stored.bytes == sum(read)
    assert wide.load().weight_bytes == wide.size == 2 * stored.size
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("device_map", ["auto", {"": "cpu"}])
def test_device_map_places_the_model(tmp_path, device_map):
    (module := build()).save_pretrained(tmp_path)
    model = plan(tmp_path, device_map=device_map).load()
    logits = torch.as_tensor(model.forward([chain(model.open(), text(5), 5)])).cpu()
    assert_close(logits, reference(module, text(5)))


def test_model_too_large_for_its_device_is_refused_before_loading(checkpoint, monkeypatch):
    monkeypatch.setattr("foredraft.runtimes.torch.loader.free_bytes", lambda device: 1000)
    with pytest.raises(ModelError, match=r"needs .* on cpu, .* device_map"):
        plan(checkpoint(), device="cpu").load()


def test_loaded_module_is_neither_moved_nor_cast():
    module = build().bfloat16()
    loaded = TorchLoader(LoadedCheckpoint(module), Placement(dtype="float32"))
    assert (loaded.bytes, loaded.size) == (0, 2 * module.num_parameters())
    assert loaded.load().weight_bytes == loaded.size
    assert module.dtype == torch.bfloat16
