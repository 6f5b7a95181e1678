import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from foredraft import LLM


@pytest.fixture(scope="session")
def target(checkpoint):
    """It has no end token, so its answers are as long as a test asks."""
    return checkpoint(chat=True, eos_token_id=None)


@pytest.fixture(scope="session")
def cousin(target, tmp_path_factory):
    """The target with noise on its weights, so that about half of its tokens are accepted."""
    folder = shutil.copytree(target, tmp_path_factory.mktemp("cousin") / "model")
    torch.manual_seed(0)
    weights = load_file(folder / "model.safetensors")
    noisy = {name: each + 0.02 * torch.randn_like(each) for name, each in weights.items()}
    save_file(noisy, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="session")
def llm(target):
    return LLM(target, draft="none", threads=1)
