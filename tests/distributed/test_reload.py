"""`engine.reload`, against a new load of the same weights."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from transformers import GenerationConfig

import shardkit
from shardkit import ShardkitError
from shardkit.utils.page_cache import read_direct
from tests.utils.files import edit_config, edit_weights, flip_byte, get_part_path
from tests.utils.models import make_prompts
from tests.utils.reference import BACKENDS, DEVICES, get_error_message

GREEDY = {"max_new_tokens": 8, "do_sample": False}


def make_fine_tune(source, directory):
    shutil.copytree(source, directory)
    edit_weights(directory, lambda weights: {k: v.flip(0) for k, v in weights.items()})
    return directory


def compute_logits(engine):
    inputs = make_prompts([7, 4], engine.device)
    output = engine.generate(**inputs, **GREEDY, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits).tolist()


def reload_each(shards, locations, device):
    dtype = "float16" if device == "cuda" else None
    engine = shardkit.load(shards, device=device, dtype=dtype)
    addresses = [parameter.data_ptr() for parameter in engine.parameters()]
    for location in locations:
        previous_logits = compute_logits(engine)
        previous_path = engine.last_path
        engine.reload(location)
        expected = compute_logits(shardkit.load(location, device=device, dtype=dtype))
        assert compute_logits(engine) == expected != previous_logits
        assert engine.last_path == previous_path
    if device == "cuda":
        assert [parameter.data_ptr() for parameter in engine.parameters()] == addresses


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
@pytest.mark.parametrize("name", ["llama-gqa-tied", "gpt_oss"])
def test_reload_equals_a_new_load(name, device, backend, checkpoint, make_shards, ranks, tmp_path):
    source = checkpoint(name)
    fine_tune = make_fine_tune(source, tmp_path / "fine_tune")
    dtype = "float16" if device == "cuda" else None
    locations = [make_shards(fine_tune, 2, dtype), source, make_shards(fine_tune, 3)]
    ranks(2, backend).run(reload_each, make_shards(source, 2), locations, device)


def reload_corrupt_shards(shards, corrupt_shards, device):
    engine = shardkit.load(shards, device=device)
    expected = compute_logits(engine)
    assert "is corrupt" in get_error_message(engine.reload, corrupt_shards)
    if device == "cuda":
        assert "no valid weights" in get_error_message(compute_logits, engine)
        assert engine.module.lm_head.weight.isnan().all()
        engine.reload(shards)
    assert compute_logits(engine) == expected


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_corruption_never_leaves_mixed_weights(device, backend, source, shards, ranks, tmp_path):
    shardkit.convert(make_fine_tune(source, tmp_path / "fine_tune"), tmp_path / "corrupt", 2)
    flip_byte(get_part_path(tmp_path / "corrupt", 1), -5)
    ranks(2, backend).run(reload_corrupt_shards, shards, tmp_path / "corrupt", device)


def untie_head(directory):
    edit_weights(directory, lambda w: w | {"lm_head.weight": -w["model.embed_tokens.weight"]})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda directory: edit_config(directory, rms_norm_eps=0.5), "in rms_norm_eps"),
        (lambda directory: edit_weights(directory, lambda w: w.clear()), "lacks"),
        (untie_head, "tied, quantized or partitioned differently"),
    ],
)
def test_mismatch_changes_nothing(edit, message, device, checkpoint, tmp_path):
    source = checkpoint("llama-gqa-tied")
    engine = shardkit.load(source, device=device)
    expected = compute_logits(engine)
    edit(make_fine_tune(source, tmp_path / "other"))
    with pytest.raises(ShardkitError, match=message):
        engine.reload(tmp_path / "other")
    assert compute_logits(engine) == expected


def test_generation_config_is_replaced_only_by_a_different_one(source, tmp_path):
    engine = shardkit.load(source, device="cpu")
    engine.generation_config.max_new_tokens = 3
    fine_tune = make_fine_tune(source, tmp_path / "fine_tune")
    engine.reload(fine_tune)
    assert (engine.generation_config.max_new_tokens, engine.name_or_path) == (3, str(fine_tune))
    edit_config(fine_tune, eos_token_id=9)
    GenerationConfig(eos_token_id=9).save_pretrained(fine_tune)
    engine.reload(fine_tune)
    assert engine.generation_config.eos_token_id == engine.config.eos_token_id == 9


@pytest.mark.parametrize("name", ["llama", "t5", "bert"])
def test_fields_that_trainers_write_are_accepted(name, checkpoint, tmp_path):
    engine = shardkit.load(checkpoint(name), device="cpu")
    fine_tune = make_fine_tune(checkpoint(name), tmp_path / "fine_tune")
    edit_config(
        fine_tune,
        use_cache=False,
        unsloth_version="2026.1",
        _attn_implementation_autoset=True,
        attention_dropout=0.25,
    )
    engine.reload(fine_tune)
    expected = shardkit.load(fine_tune, device="cpu").state_dict()
    assert all(tensor.equal(expected[name]) for name, tensor in engine.state_dict().items())


def test_metadata_alone_keeps_edits_of_the_generation_config(source, tmp_path):
    engine = shardkit.load(source, device="cpu")
    engine.generation_config.max_new_tokens = 3
    fine_tune = make_fine_tune(source, tmp_path / "fine_tune")
    edit_config(fine_tune, use_cache=False)
    path = fine_tune / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"transformers_version": "5.0.0"}))
    engine.reload(fine_tune)
    assert engine.generation_config.max_new_tokens == 3


def test_reload_waits_for_a_running_generation(source, tmp_path):
    engine = shardkit.load(source, device="cpu")
    fine_tune = make_fine_tune(source, tmp_path / "fine_tune")
    other_engine = shardkit.load(source, device="cpu")
    inputs = make_prompts([5], "cpu") | GREEDY
    expected = engine.generate(**inputs)
    reload_thread = threading.Thread(target=engine.reload, args=(fine_tune,))

    def start_reload(input_ids, scores):
        if input_ids.shape[1] == 6:
            reload_thread.start()
            reload_thread.join(timeout=1)  # Without the lock, the reload finishes here.
            with ThreadPoolExecutor() as pool:
                pool.submit(other_engine.reload, fine_tune).result()
        return scores

    assert engine.generate(**inputs, logits_processor=[start_reload]).equal(expected)
    reload_thread.join()
    assert compute_logits(engine) == compute_logits(other_engine)


def test_reload_inside_a_call_is_rejected(source):
    engine = shardkit.load(source, device="cpu")
    inputs = make_prompts([5], "cpu") | GREEDY
    with pytest.raises(ShardkitError, match="inside a call"):
        engine.generate(**inputs, logits_processor=[lambda *_: engine.reload(source)])
    engine.reload(source)


def test_replaced_parameter_is_rejected(source):
    engine = shardkit.load(source, device="cpu")
    engine.module.lm_head.weight = torch.nn.Parameter(engine.module.lm_head.weight * 2)
    with pytest.raises(ShardkitError, match=r"lm_head\.weight was replaced"):
        engine.reload(source)


@pytest.mark.gpu
def test_shards_larger_than_the_page_cache_are_read_directly(checkpoint, tmp_path):
    source = checkpoint("llama", vocab_size=70_001)
    shardkit.convert(source, tmp_path, 1)  # It leaves the parts out of the page cache.
    with (
        mock.patch("shardkit.loader.tensor_parallel.exceeds_page_cache", return_value=True),
        mock.patch("shardkit.loader.transfer.prefetch._iter_local_paths", return_value=[]),
        mock.patch("shardkit.shards.reader.shard_reader.read_direct", wraps=read_direct) as read,
    ):
        actual = shardkit.load(tmp_path).state_dict()
    assert read.called
    assert all(actual[name].equal(t) for name, t in shardkit.load(source).state_dict().items())
