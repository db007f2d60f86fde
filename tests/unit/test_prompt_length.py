"""The sequence length limit that `check_prompt` enforces."""

import pytest
import torch

from shardkit import ShardkitError
from shardkit.model.generation import check_prompt
from tests.utils.models import build_model


@pytest.mark.parametrize("name", ["bloom", "llama", "t5", "mpt"])
def test_prompt_length_is_unlimited_without_position_table(name):
    model = build_model(name)
    assert model.config.max_position_embeddings == 256
    check_prompt(model, {"input_ids": torch.full((1, 300), 5)}, 300)


@pytest.mark.parametrize("name", ["gpt2", "gptj", "opt"])
def test_prompt_exceeding_position_table_is_rejected(name):
    with pytest.raises(ShardkitError, match="256 positions"):
        check_prompt(build_model(name), {"input_ids": torch.full((1, 250), 5)}, 7)
