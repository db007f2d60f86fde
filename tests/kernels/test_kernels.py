"""The fused layers, on a GPU and, where possible, on a CPU with the fake op."""

import copy
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import prune

import shardkit
from shardkit import ShardkitError
from tests.utils import fake_op, kernel_cases
from tests.utils.fake_op import LOADERS
from tests.utils.models import KERNEL_MODELS, build_model, make_prompts

gpu = pytest.mark.gpu
WIDE_CONFIG = {"hidden_size": 384, "intermediate_size": 1024, "max_position_embeddings": 2048}


@pytest.fixture
def run_cases(checkpoint, make_shards, ranks):
    def run_and_check(load, source, tp, dtype, long_prompt_length):
        other_source = checkpoint("gpt2", hidden_size=512)
        shards = make_shards(source, tp, dtype)
        other_shards = make_shards(other_source, tp, "float16")
        results = ranks(tp).run(
            kernel_cases.run_cases,
            load,
            source,
            shards,
            other_source,
            other_shards,
            long_prompt_length,
        )
        case, worst_result = max(results[0].items(), key=lambda item: item[1]["ratio"])
        print(f"maximum error ratio to transformers: {worst_result['ratio']:.2f} ({case})")
        kernel_cases.assert_cases_pass(results)

    return run_and_check


@pytest.mark.parametrize("name", KERNEL_MODELS)
def test_fused_layers_match_reference_with_fake_op(name, checkpoint, run_cases):
    run_cases(fake_op.load, checkpoint(name, hidden_size=192), 2, "bfloat16", 60)


@gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", KERNEL_MODELS)
def test_fused_layers_match_reference_on_gpu(name, tp, dtype, checkpoint, run_cases):
    run_cases(shardkit.load, checkpoint(name, **WIDE_CONFIG), tp, dtype, 1500)


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("name", ["llama-gqa-tied", "gpt2"])
def test_uneven_partitions_match_reference(name, load, checkpoint, run_cases):
    source = checkpoint(name, hidden_size=128, num_attention_heads=4)
    run_cases(load, source, 3, "float16", 60)


@pytest.mark.parametrize("load", LOADERS)
def test_attention_scores_beyond_float16_range_match_reference(load, run_cases, tmp_path):
    """As in pythia-70m's last layers, opposite q and k biases put every score near -100,000."""
    model = build_model("gpt_neox", hidden_size=256)
    bias = model.gpt_neox.layers[1].attention.query_key_value.bias.view(4, 3, 64)
    weight = model.gpt_neox.layers[1].attention.query_key_value.weight.view(4, 3, 64, 256)
    bias[:, 0, -1] = 896
    bias[:, 1, -1] = -896
    weight[:, :2, -1] = 0
    model.save_pretrained(tmp_path)
    run_cases(load, tmp_path, 1, "float16", 60)


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("tp", [1, 2])
def test_unsupported_calls_fall_back_or_raise(tp, load, checkpoint, make_shards, ranks):
    source = checkpoint("llama", **WIDE_CONFIG)
    shards = make_shards(source, tp, "float16")
    kernel_cases.assert_fallback_cases_pass(
        ranks(tp).run(kernel_cases.run_fallback_cases, load, source, shards)
    )


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("name", ["llama", "gpt_neo", "gpt_neox"])
def test_inputs_and_hidden_states_are_not_overwritten(name, load, checkpoint, make_shards):
    source = checkpoint(name, **WIDE_CONFIG)
    shards = make_shards(source, 1, "float16")
    assert max(kernel_cases.compute_hidden_state_errors(load, source, shards)) < 0.02


@pytest.mark.parametrize("load", LOADERS)
def test_unaligned_mlp_width_disables_kernels(load, checkpoint, make_shards):
    shards = make_shards(checkpoint("llama", intermediate_size=100), 1, "float16")
    assert not load(shards).kernel_inject
    with pytest.raises(ShardkitError, match="MLP width, 100, is not a multiple of 8"):
        load(shards, kernel_inject=True)


def test_kernel_inject_on_cpu_is_rejected(checkpoint, make_shards):
    shards = make_shards(checkpoint("llama"), 1, "float16")
    with pytest.raises(ShardkitError, match="need a CUDA GPU"):
        shardkit.load(shards, device="cpu", kernel_inject=True)


@gpu
def test_float32_disables_kernels(checkpoint, make_shards):
    shards = make_shards(checkpoint("llama"), 1)
    assert not shardkit.load(shards).kernel_inject
    with pytest.raises(ShardkitError, match="float16 or bfloat16"):
        shardkit.load(shards, kernel_inject=True)


@gpu
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neo", "gpt_neox"])
def test_weights_are_allocated_once_on_gpu(name, checkpoint, make_shards):
    shards = make_shards(checkpoint(name, hidden_size=1024, intermediate_size=4096), 1, "float16")
    gc.collect()
    allocated_before = torch.cuda.memory_allocated()
    engine = shardkit.load(shards, kernel_inject=True)
    assert engine.kernel_inject
    allocated_bytes = torch.cuda.memory_allocated() - allocated_before
    assert allocated_bytes < 1.05 * shardkit.inspect(shards).model_bytes


@gpu
def test_threads_with_separate_streams_share_workspace(checkpoint, make_shards):
    names = ["llama", "gpt2"]
    engines = [
        shardkit.load(make_shards(checkpoint(name, **WIDE_CONFIG), 1, "float16")) for name in names
    ]

    def generate_tokens(engine):
        with torch.cuda.stream(torch.cuda.Stream()):
            return engine.generate(**make_prompts([300, 20], "cuda"), max_new_tokens=40).tolist()

    sequential_tokens = [generate_tokens(engine) for engine in engines]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(generate_tokens, engines)) == sequential_tokens


def run_two_models_concurrently(load, shards):
    load(shards)
    engines = [load(shards, group=dist.new_group(), kernel_inject=True) for _ in range(2)]

    def predict_tokens(index):
        # The ranks call the models in opposite orders.
        time.sleep(0.2 * (index != dist.get_rank()))
        inputs = make_prompts([9, 4], engines[index].module.device)
        return engines[index](**inputs).logits.argmax(-1).tolist()

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(predict_tokens, range(2)))


@pytest.mark.parametrize("load", LOADERS)
def test_two_sharded_models_in_two_threads_do_not_deadlock(load, checkpoint, make_shards, ranks):
    shards = make_shards(checkpoint("llama", **WIDE_CONFIG), 2, "float16")
    (first, second), other_rank = ranks(2).run(run_two_models_concurrently, load, shards)
    assert first == second and other_rank == [first, second]


LAYER_EDITS = {
    "forward": lambda layer: setattr(layer.mlp, "forward", lambda hidden: hidden),
    "attribute": lambda layer: setattr(layer.self_attn, "scaling", 1.0),
    "pruning": lambda layer: prune.l1_unstructured(layer.mlp.up_proj, "weight", 0.5),
    "weight": lambda layer: setattr(layer.mlp.up_proj, "weight", layer.mlp.gate_proj.weight),
    "data": lambda layer: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight * 2),
    "hook": lambda layer: layer.mlp.register_forward_hook(lambda _, __, output: -output),
}


@pytest.mark.parametrize("edit", LAYER_EDITS)
def test_modified_layer_falls_back_to_tp_layers(edit, checkpoint, make_shards):
    engine = fake_op.load(make_shards(checkpoint("llama", **WIDE_CONFIG), 1, "float16"))
    engine(**make_prompts([5]), output_hidden_states=True)
    assert engine.last_path == kernel_cases.FUSED
    LAYER_EDITS[edit](engine.module.model.layers[1])
    engine(**make_prompts([5]))
    assert engine.last_path == kernel_cases.TP_LAYERS


def test_fused_layer_cannot_be_copied(checkpoint, make_shards):
    engine = fake_op.load(make_shards(checkpoint("llama", **WIDE_CONFIG), 1, "float16"))
    with pytest.raises(ShardkitError, match="cannot be copied"):
        copy.deepcopy(engine.module.model.layers[1])
