"""Compares load_zero3 with the transformers reference and with ZeRO-3 via `from_pretrained`."""

import copy
import json
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import shardkit
from shardkit import ShardkitError
from tests.utils.files import edit_weights, flip_byte, get_part_path, read_directory
from tests.utils.models import (
    build_meta_models_in_all_dtypes,
    build_model,
    compute_logit_error,
    get_meta_context,
    load_reference_model,
    make_prompts,
)
from tests.utils.ranks import RankPool
from tests.utils.reference import DEVICES, TOLERANCE, get_error_message

T5 = "google-t5/t5-small"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOW_CASES = [
    pytest.param(*case, marks=pytest.mark.slow) for case in [(T5, 3), (SMOLLM, 2), (SMOLLM, 3)]
]
REAL_MODEL_CASES = [(T5, 2), *SLOW_CASES]
CPU_OFFLOAD = {"offload_param": {"device": "cpu", "pin_memory": True}}


@pytest.fixture(scope="module")
def ranks():
    """Separate from the session's ranks, because ZeRO permanently replaces torch's `linear`."""
    pools = {}

    def get_pool(size, backend="gloo"):
        if (size, backend) not in pools:
            pools[size, backend] = RankPool(size, backend=backend)
            pools[size, backend].run(set_local_rank)
        return pools[size, backend]

    yield get_pool
    for pool in pools.values():
        pool.stop()


@pytest.fixture(params=DEVICES)
def pool(request, ranks):
    """Two ranks that can run an engine: over gloo on the CPU, and over NCCL on a GPU."""
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("DeepSpeed selects the GPU when one is available")
    return ranks(2, "nccl" if request.param == "cuda" else "gloo")


def set_local_rank():
    os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) % max(torch.cuda.device_count(), 1))


def make_config(precision=None, **zero_options):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 5_000_000} | zero_options,
        "zero_force_ds_cpu_optimizer": False,
    } | ({precision: {"enabled": True}} if precision else {})


def make_local_batch(model, device, step=0):
    """Return a batch that differs on each rank."""
    batch = make_prompts([7 + dist.get_rank(), 4 + step], device, model.config.vocab_size)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def load_with_transformers(source, settings):
    from transformers.integrations import HfDeepSpeedConfig, is_deepspeed_zero3_enabled

    hf_config = is_deepspeed_zero3_enabled() or HfDeepSpeedConfig(settings)  # noqa: F841
    return load_reference_model(source, torch.bfloat16 if "bf16" in settings else torch.float32)


@torch.no_grad()
def compute_inference_error(
    source, reference_source, settings, model=None, make_batch=make_local_batch
):
    import deepspeed

    model = shardkit.load_zero3(source, settings, model=model)
    engine, *_ = deepspeed.initialize(model=model, config=settings)
    batch = make_batch(model, engine.device)
    actual = engine(**batch).logits
    expected = load_reference_model(reference_source).to(engine.device)(**batch).logits
    token_mask = batch["attention_mask"].bool()
    engine.destroy()
    return compute_logit_error(actual[token_mask], expected[token_mask])


def run_training(load, source, settings):
    import deepspeed

    model = load(source, settings).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    torch.manual_seed(0)  # For dropout.
    losses = []
    for _ in range(5):
        loss = engine(**make_local_batch(model, engine.device)).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    engine.destroy()
    return losses


def assert_same_training(pool, source, reference_source, settings):
    actual = pool.run(run_training, shardkit.load_zero3, source, settings)
    print("losses on rank 0:", actual[0])
    assert actual == pool.run(run_training, load_with_transformers, reference_source, settings)
    assert all(losses[-1] < losses[0] for losses in actual)


@pytest.mark.hub
@pytest.mark.parametrize(("source", "size"), REAL_MODEL_CASES)
@pytest.mark.slow
def test_real_model_inference_matches_reference(source, size, ranks):
    errors = ranks(size).run(compute_inference_error, source, source, make_config())
    print("logit error:", max(errors))
    assert all(error < TOLERANCE for error in errors)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(("source", "size"), REAL_MODEL_CASES)
def test_real_model_training_matches_from_pretrained(source, size, ranks):
    assert_same_training(ranks(size), source, source, make_config())


@contextmanager
def forbid_tensor_collectives():
    from deepspeed import comm

    with ExitStack() as patches:
        for name in ("broadcast", "all_gather", "all_gather_into_tensor", "allgather_fn"):
            patches.enter_context(mock.patch.object(comm, name, side_effect=AssertionError(name)))
        yield


def find_incorrect_partitions(source, reference_source, settings, dtype=torch.float32):
    """Return the names of tensors that differ from this rank's partition of the reference."""
    rng_state = torch.get_rng_state()
    with forbid_tensor_collectives():
        model = shardkit.load_zero3(source, settings)
    assert torch.equal(rng_state, torch.get_rng_state()) and not model.training
    reference = load_reference_model(reference_source, dtype)
    world_size = dist.get_world_size()
    expected = dict(reference.named_buffers())
    for name, parameter in reference.named_parameters():
        padded = torch.nn.functional.pad(parameter.flatten(), (0, -parameter.numel() % world_size))
        expected[name] = padded.view(world_size, -1)[dist.get_rank()]
    actual = dict(model.named_buffers()) | {
        name: parameter.ds_tensor for name, parameter in model.named_parameters()
    }
    assert actual.keys() == expected.keys()
    return [
        name
        for name, tensor in actual.items()
        if tensor.dtype != expected[name].dtype or not tensor.cpu().equal(expected[name])
    ]


@pytest.mark.parametrize("tp", [None, 2])
@pytest.mark.parametrize("name", ["llama-gqa-tied", "gpt2", "gpt_neox", "mixtral", "t5"])
def test_partitions_match_reference(name, tp, checkpoint, make_shards, ranks):
    source = checkpoint(name, hidden_size=120)
    loaded = make_shards(source, tp) if tp else source
    assert ranks(3).run(find_incorrect_partitions, loaded, source, make_config()) == [[]] * 3


@pytest.mark.parametrize(
    ("name", "precision", "dtype"),
    [("deepseek_v3", "bf16", torch.bfloat16), ("t5", "fp16", torch.float16)],
)
def test_cast_preserves_float32_modules(name, precision, dtype, checkpoint, ranks):
    source = checkpoint(name)
    settings = make_config(precision)
    assert ranks(2).run(find_incorrect_partitions, source, source, settings, dtype) == [[]] * 2


MODELS_WITHOUT_FAMILY = {
    "ResNetForImageClassification": {"hidden_sizes": [8], "depths": [1], "embedding_size": 4},
    "MambaForCausalLM": {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 31},
}


@pytest.mark.parametrize("architecture", MODELS_WITHOUT_FAMILY)
def test_model_without_family_loads(architecture, ranks, tmp_path):
    """ResNet's output bias has two elements, so the third rank's partition is only padding."""
    model_class = getattr(transformers, architecture)
    model_config = model_class.config_class(**MODELS_WITHOUT_FAMILY[architecture])
    model_class(model_config).save_pretrained(tmp_path)
    with pytest.raises(ShardkitError, match="does not know"):
        shardkit.convert(tmp_path, tmp_path / "out", 2)
    assert ranks(3).run(find_incorrect_partitions, tmp_path, tmp_path, make_config()) == [[]] * 3


def load_under_a_default_device(source):
    with torch.device("meta"):
        table = shardkit.load_zero3(source, make_config()).model.encoder.embed_positions.weight
    expected = load_reference_model(source).model.encoder.embed_positions.weight
    return table.ds_tensor.cpu().equal(expected.view(2, -1)[dist.get_rank()])


def test_computed_weights_ignore_default_device(ranks, tmp_path):
    """Marian's checkpoints omit the position embeddings."""
    settings = transformers.MarianConfig(d_model=16, encoder_layers=1, decoder_layers=1)
    transformers.MarianMTModel(settings).save_pretrained(tmp_path)
    assert ranks(3).run(find_incorrect_partitions, tmp_path, tmp_path, make_config()) == [[]] * 3
    assert ranks(2).run(load_under_a_default_device, tmp_path) == [True, True]


def load_inside_context(style, source):
    from deepspeed import zero

    shardkit.load_zero3(source, make_config())  # Initializes the process group for zero.Init.
    settings = make_config()
    with zero.Init(config_dict_or_path=settings) if style == "zero" else get_meta_context(style):
        return [
            get_error_message(shardkit.load, source),
            get_error_message(shardkit.load_zero3, source, make_config()),
        ]


@pytest.mark.parametrize("style", ["accelerate", "deepspeed", "zero"])
def test_loading_inside_init_context_is_rejected(style, checkpoint, ranks):
    for messages in ranks(2).run(load_inside_context, style, checkpoint("llama")):
        assert all("Cannot load inside" in message for message in messages)


def count_bytes_read(source):
    def get_read_counter():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    shardkit.load_zero3(source, make_config())  # Imports read files too.
    before = get_read_counter()
    shardkit.load_zero3(source, make_config())
    return get_read_counter() - before


@pytest.mark.parametrize("zipped", [None, True, False])
def test_rank_reads_only_its_partition(zipped, ranks, tmp_path):
    """Covers safetensors, a zip .bin file, and the format before torch 1.6 that T5-11B uses."""
    model = build_model("t5", vocab_size=60_000, d_ff=6000)
    source = reference_source = tmp_path / "reference"
    model.save_pretrained(reference_source)
    size = (reference_source / "model.safetensors").stat().st_size
    if zipped is not None:
        source = tmp_path / "pickled"
        model.config.save_pretrained(source)
        path = source / "pytorch_model.bin"
        torch.save(model.state_dict(), path, _use_new_zipfile_serialization=zipped)
    for byte_count in ranks(3).run(count_bytes_read, source):
        assert 0.33 < byte_count / size < 0.36
    incorrect = ranks(3).run(find_incorrect_partitions, source, reference_source, make_config())
    assert incorrect == [[]] * 3


OFFLOADS = {
    "none": {},
    "cpu": CPU_OFFLOAD | {"offload_optimizer": {"device": "cpu"}},
}


@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_offload_matches_reference_and_does_not_modify_files(offload, source, shards, pool):
    before = read_directory(source), read_directory(shards)
    settings = make_config(**OFFLOADS[offload])
    assert max(pool.run(compute_inference_error, shards, source, settings)) < TOLERANCE
    for loaded in (source, shards):
        assert_same_training(pool, loaded, source, make_config("bf16", **OFFLOADS[offload]))
    assert before == (read_directory(source), read_directory(shards))


@pytest.mark.gpu
@pytest.mark.parametrize("zero_options", [{}, CPU_OFFLOAD])
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_partitions_match_reference_on_gpu(backend, zero_options, checkpoint, make_shards, ranks):
    source = checkpoint("llama", vocab_size=70_001, intermediate_size=333)
    arguments = make_shards(source, 2), source, make_config("bf16", **zero_options), torch.bfloat16
    assert ranks(3, backend).run(find_incorrect_partitions, *arguments) == [[]] * 3


@pytest.mark.slow
def test_nvme_offload_matches_reference(checkpoint, ranks, tmp_path):
    from deepspeed.ops.op_builder import AsyncIOBuilder

    if not AsyncIOBuilder().is_compatible():
        pytest.skip("DeepSpeed's async_io op needs libaio's headers")
    source = checkpoint("llama", vocab_size=20_001)
    nvme = {"device": "nvme", "nvme_path": str(tmp_path), "buffer_size": 2_000_000}
    settings = make_config(offload_param=nvme | {"max_in_cpu": 0})
    assert max(ranks(2).run(compute_inference_error, source, source, settings)) < TOLERANCE
    assert len(list(tmp_path.rglob("*.swp"))) == 4
    assert_same_training(ranks(2), source, source, settings)
    small_buffer_config = make_config(offload_param=nvme | {"buffer_size": 1000})
    messages = ranks(2).run(get_error_message, shardkit.load_zero3, source, small_buffer_config)
    assert "buffer_size is 1,000" in messages[0]


def generate_different_lengths(source):
    import deepspeed
    from transformers.integrations import is_deepspeed_zero3_enabled

    model = shardkit.load_zero3(source, make_config())
    for module, options in [
        (model, {}),
        (model.model, {}),
        (model, {"state_dict": model.state_dict()}),
    ]:
        with pytest.raises(ShardkitError, match="empty tensors"):
            module.save_pretrained(source / "saved", **options)
    with pytest.raises(ShardkitError, match="cannot be copied"):
        copy.deepcopy(model)
    engine, *_ = deepspeed.initialize(model=model, config=make_config())
    reference = load_reference_model(source).to(engine.device)
    arguments = make_prompts([5 + dist.get_rank()], engine.device) | {
        "max_new_tokens": 2 + dist.get_rank()
    }
    tokens_match = model.generate(**arguments).equal(reference.generate(**arguments))
    engine.destroy()
    return tokens_match and not is_deepspeed_zero3_enabled()


def test_ranks_may_finish_generating_at_different_times(checkpoint, ranks):
    assert ranks(2).run(generate_different_lengths, checkpoint("llama")) == [True, True]


def resize_user_model(source):
    import deepspeed

    with torch.device("meta"):
        user_model = build_model("llama")
        user_model.model.norm.requires_grad_(True)
        # The default device must not matter.
        assert shardkit.load_zero3(source, make_config(), model=user_model) is user_model
    assert [n for n, p in user_model.named_parameters() if p.requires_grad] == ["model.norm.weight"]
    user_model.resize_token_embeddings(220, mean_resizing=False)
    engine, *_ = deepspeed.initialize(model=user_model, config=make_config())
    batch = make_prompts([6], engine.device)
    with torch.no_grad():
        logits = engine(**batch).logits
        expected = load_reference_model(source).to(engine.device)(**batch).logits
    engine.destroy()
    return logits.shape[-1], compute_logit_error(logits[..., :211], expected)


def test_user_model_embeddings_can_be_resized(checkpoint, ranks):
    for vocab_size, error in ranks(2).run(resize_user_model, checkpoint("llama")):
        assert vocab_size == 220 and error < TOLERANCE


def compute_cast_model_errors(source):
    def make_long_batch(_, device):
        return make_prompts([60], device)

    models = build_meta_models_in_all_dtypes(source)
    variants = "torch, bfloat16, None", "accelerate, float32, bfloat16"
    return [
        compute_inference_error(source, source, make_config(), models[variant], make_long_batch)
        for variant in variants
    ]


def test_user_model_dtypes_are_ignored(checkpoint, pool):
    for errors in pool.run(compute_cast_model_errors, checkpoint("gemma3")):
        assert all(error < TOLERANCE for error in errors)


def compute_error_with_per_rank_config(source):
    import deepspeed

    model_config = transformers.AutoConfig.from_pretrained(source)
    model_config.rope_parameters["rope_theta"] *= 1 + 9 * dist.get_rank()
    with torch.device("meta"):
        user_model = transformers.LlamaForCausalLM(model_config)
    reference = transformers.LlamaForCausalLM.from_pretrained(source, config=model_config)
    shardkit.load_zero3(source, make_config(), model=user_model)
    engine, *_ = deepspeed.initialize(model=user_model, config=make_config())
    batch = make_prompts([60], engine.device)
    with torch.no_grad():
        error = compute_logit_error(
            engine(**batch).logits, reference.to(engine.device)(**batch).logits
        )
    engine.destroy()
    return error


def test_each_rank_uses_its_local_model_config(checkpoint, ranks):
    assert max(ranks(2).run(compute_error_with_per_rank_config, checkpoint("llama"))) < TOLERANCE


def load_encoder_only(source):
    with torch.device("meta"):
        user_model = transformers.T5EncoderModel(transformers.AutoConfig.from_pretrained(source))
    partition = shardkit.load_zero3(source, make_config(), model=user_model).shared.weight.ds_tensor
    return partition.cpu().equal(
        load_reference_model(source).shared.weight.view(2, -1)[dist.get_rank()]
    )


def test_user_model_may_load_subset_of_checkpoint(checkpoint, ranks):
    assert ranks(2).run(load_encoder_only, checkpoint("t5")) == [True, True]


def train_with_trainer(load, source, output_directory):
    """accelerate selects no backend for DeepSpeed on CPUs, so patch it to use gloo."""
    import accelerate

    backend = "gloo", accelerate.DistributedType.MULTI_CPU
    gather_options = {"stage3_gather_16bit_weights_on_model_save": True}
    settings = make_config(stage3_param_persistence_threshold=0, **gather_options)
    settings |= {"gradient_clipping": "auto", "gradient_accumulation_steps": "auto"}
    with mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=backend):
        arguments = transformers.TrainingArguments(
            output_directory,
            deepspeed=settings,
            max_steps=3,
            per_device_train_batch_size=2,
            save_strategy="no",
        )
        rows = [{"input_ids": row, "labels": row} for row in make_prompts([6] * 12)["input_ids"]]
        trainer = transformers.Trainer(load(source, settings), arguments, train_dataset=rows)
        assert arguments.world_size == 2
        trainer.train()
        trainer.save_model()
    trainer.deepspeed.destroy()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def test_trainer_output_matches_from_pretrained(checkpoint, ranks, tmp_path):
    source = checkpoint("t5")
    file_name = "model.safetensors"
    for load in (shardkit.load_zero3, load_with_transformers):
        ranks(2).run(train_with_trainer, load, source, tmp_path / load.__name__)
    actual, expected = (
        load_file(tmp_path / name / file_name) for name in ("load_zero3", "load_with_transformers")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not any(
        actual[name].equal(before) for name, before in load_file(source / file_name).items()
    )


def get_dtype_from_training_arguments(source, path):
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    trainer_config = HfTrainerDeepSpeedConfig(str(path))
    trainer_config.fill_only("bf16.enabled", True)
    with forbid_tensor_collectives():
        return shardkit.load_zero3(source, path).dtype


def test_auto_values_come_from_training_arguments(checkpoint, ranks, tmp_path):
    settings = make_config(reduce_bucket_size="auto") | {"train_batch_size": "auto"}
    path = tmp_path / "ds.json"
    path.write_text(json.dumps(settings | {"bf16": {"enabled": "auto"}}))
    dtypes = ranks(2).run(get_dtype_from_training_arguments, checkpoint("llama"), path)
    assert dtypes == [torch.bfloat16] * 2
    path.write_text(path.read_text(), encoding="utf-8-sig")
    for message in ranks(2).run(get_error_message, shardkit.load_zero3, checkpoint("llama"), path):
        assert "TrainingArguments" in message


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (make_config(stage=2), "ZeRO stage 2"),
        ({}, "ZeRO stage 0"),
        ("nowhere.json", "nowhere.json is missing"),
        (None, "config is not valid"),
        (make_config(offload_param={"device": "disk"}), "config is not valid"),
        (make_config() | {"tensor_parallel": {"autotp_size": 2}}, "autotp_size"),
        (make_config("bf16") | {"fp16": {"enabled": True}}, "config is not valid"),
        (
            make_config(zero_quantized_nontrainable_weights=True),
            "zero_quantized_nontrainable_weights",
        ),
    ],
)
def test_invalid_config_is_rejected(settings, expected, checkpoint, ranks):
    for message in ranks(2).run(
        get_error_message, shardkit.load_zero3, checkpoint("llama"), settings
    ):
        assert expected in message


def load_rank_source(sources):
    return get_error_message(shardkit.load_zero3, sources[int(os.environ["RANK"])], make_config())


def test_invalid_source_raises_on_every_rank(checkpoint, source, shards, ranks):
    flip_byte(get_part_path(shards, 1), -5)
    for message in ranks(2).run(load_rank_source, [shards] * 2):
        assert "checksums" in message
    edit_weights(source, lambda weights: weights["model.norm.weight"].mul_(2))
    sources = [checkpoint("llama"), source]
    for message in ranks(2).run(load_rank_source, sources):
        assert "different check" in message
    edit_weights(source, lambda weights: weights.pop("model.norm.weight"))
    for message in ranks(2).run(load_rank_source, sources):
        assert "lacks model.norm" in message


def load_with_generation_override(source):
    with torch.device("meta"):
        model = build_model("llama")
    model.generation_config.max_new_tokens = 3
    return shardkit.load_zero3(source, make_config(), model=model).generation_config.max_new_tokens


def test_generation_config_edits_are_kept(checkpoint, ranks):
    assert ranks(2).run(load_with_generation_override, checkpoint("llama")) == [3, 3]
