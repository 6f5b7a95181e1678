import pytest
import torch
from tiny import HEADS
from transformers import AutoModelForCausalLM

from foredraft import LLM
from foredraft.core.errors import InputError
from foredraft.hub.registry import open_checkpoint
from foredraft.training import layers

STACKS = {
    "llama": "model.layers",
    "gemma2": "model.layers",
    "gpt2": "transformer.h",
    "t5": "decoder.block",
    "bart": "model.decoder.layers",
}


def check_cut(name, kind, layer, folder):
    whole = open_checkpoint(str(name))
    layers.cut(whole, [layer], folder)
    head = HEADS.get(kind, AutoModelForCausalLM)
    original = head.from_pretrained(whole.folder).state_dict()
    cut, problems = head.from_pretrained(folder, output_loading_info=True)
    assert not problems["missing_keys"]
    assert len(cut.get_submodule(STACKS[kind])) == 1
    for key, weight in cut.state_dict().items():
        moved = key.replace(f"{STACKS[kind]}.0.", f"{STACKS[kind]}.{layer}.")
        assert torch.equal(weight, original[key if "relative_attention" in key else moved])
    assert LLM(folder, draft="none", runtime="native", threads=1).generate("Hi", max_tokens=2)
    return cut


@pytest.mark.parametrize("kind", STACKS)
def test_a_cut_model_has_the_chosen_layer_and_all_else_unchanged(checkpoint, kind, tmp_path):
    cut = check_cut(checkpoint(kind, shard="100KB"), kind, 1, tmp_path)
    if kind == "gemma2":
        assert cut.config.layer_types == ["full_attention"]


def test_a_real_model_can_be_cut(tmp_path):
    check_cut("google-t5/t5-small", "t5", 5, tmp_path)


def test_a_count_is_spread_from_the_first_layer_to_the_last(checkpoint):
    deep = open_checkpoint(str(checkpoint("gpt2", n_layer=7)))
    assert [layers.choose(deep, n) for n in (1, 2, 3)] == [[0], [0, 6], [0, 3, 6]]
    assert layers.choose(deep, 7) == list(range(7))
    assert layers.choose(deep, (1, 5)) == [1, 5]
    for wrong in (0, 8, (7,), (3, 1), (2, 2)):
        with pytest.raises(InputError, match="has 7 layers"):
            layers.choose(deep, wrong)
