"""The Triton kernel for quantized weights, against the values that the quantizers represent.

Without a GPU, the kernel runs in Triton's interpreter.
"""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardkit
from shardkit.runtime.quantized import matmul
from shardkit.runtime.quantized.routing import Routing
from tests.utils.decode_graphs import RejectHostReads, record_replays
from tests.utils.models import compute_logit_error, load_reference_model, make_prompts
from tests.utils.quantized_checkpoints import CASES, get_quantized_source
from tests.utils.quantized_formats import FORMATS
from tests.utils.quantized_layers import create_layer
from tests.utils.reference import TOLERANCE, compare_models
from tests.utils.triton_kernels import enable_kernels

SHAPE = (72, 160)
DEFAULT_CASES = ("qwen3-moe-fp8",)


def compute_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def compute_expected(layer, inputs, bias, routing=None):
    outputs = inputs.double() @ layer.values.double().mT + bias.unsqueeze(-2)
    return outputs[routing.expert_indices, range(len(inputs))] if routing else outputs


def create_operands(layer, input_count, dtype=torch.float32):
    """Return inputs and a bias."""
    torch.manual_seed(0)
    shapes = (input_count, layer.values.shape[-1]), layer.values.shape[:-1]
    return [torch.randn(shape).to(layer.values.device, dtype) for shape in shapes]


def assert_kernel_is_exact(variants, layer, input_count, routing=None):
    variants.clear()
    operands = create_operands(layer, input_count)
    actual = layer.multiply(*operands, routing)
    assert list(variants.values()) == [True]
    assert compute_error(actual, compute_expected(layer, *operands, routing)) < 1e-6


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("axis", "ranges"), [(0, ((8, 24), (40, 70))), (1, ((24, 155),))], ids=["rows", "columns"]
)
def test_slice_inside_groups_is_exact(name, axis, ranges, interpreter):
    assert_kernel_is_exact(interpreter, create_layer(name, SHAPE, axis=axis, ranges=ranges), 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_any_slice_is_exact(name, interpreter):
    @settings(max_examples=30)
    @given(axis=st.integers(0, 1), input_count=st.integers(1, 140), data=st.data())
    def check_slice(axis, input_count, data):
        start = 8 * data.draw(st.integers(0, SHAPE[axis] // 8 - 1))
        stop = data.draw(st.integers(start + 2, SHAPE[axis]))
        layer = create_layer(name, SHAPE, axis=axis, ranges=((start, stop),))
        assert_kernel_is_exact(interpreter, layer, input_count)

    check_slice()


@pytest.mark.parametrize("input_count", [1, 17, 40])
def test_split_columns_are_summed_with_one_bias(input_count, interpreter):
    assert_kernel_is_exact(interpreter, create_layer("ct-w4a16", (8, 1056)), input_count)
    [(_, (_, _, is_split, _), *_)] = interpreter
    assert is_split


@pytest.mark.parametrize(
    ("name", "top_k_index"),
    [
        ("mxfp4", [[2, 0]]),
        ("gptq-desc-act", [[0, 2], [2, 1], [1, 2]]),
        ("ct-nvfp4", [[2, 0]] * 17 + [[0, 2]]),  # Several tiles for one expert, none for another.
    ],
)
def test_routes_use_their_experts(name, top_k_index, interpreter):
    routing = Routing(torch.tensor(top_k_index), 3)
    assert_kernel_is_exact(
        interpreter, create_layer(name, (3, 8, 64)), len(routing.routes), routing
    )


@given(
    expert_indices=st.lists(st.integers(0, 4), min_size=2, max_size=60),
    tile_size=st.integers(1, 8),
)
def test_tiles_cover_each_route_once_without_host_reads(expert_indices, tile_size):
    top_k_index = torch.tensor(expert_indices)[:, None]
    with RejectHostReads():
        routing = Routing(top_k_index, 5)
        tile_starts = routing.get_tile_starts(tile_size)
    experts = routing.sorted_experts.tolist()
    positions = [
        position
        for start in tile_starts.tolist()
        for position in range(start, min(start + tile_size, len(experts)))
        if experts[position] == experts[start]
    ]
    assert positions == list(range(len(experts)))


@pytest.mark.parametrize("ranges", [((4, 100),), ((0, 32), (64, 96))])
def test_unsupported_slice_takes_the_reference_path(ranges, interpreter):
    layer = create_layer("gptq", SHAPE, axis=1, ranges=ranges)
    operands = create_operands(layer, 2)
    assert compute_error(layer.multiply(*operands), compute_expected(layer, *operands)) < 1e-6
    assert not interpreter


@pytest.mark.parametrize(
    ("result", "message"),
    [(torch.ones(2, SHAPE[0]), "result differs"), (RuntimeError("no C compiler"), "no C compiler")],
)
def test_failed_variant_is_replaced_by_the_reference_path(result, message, interpreter, caplog):
    layer = create_layer("fp8", SHAPE)
    operands = create_operands(layer, 2)
    with mock.patch.object(matmul, "multiply_matrices", side_effect=[result]) as run_kernel:
        outputs = [layer.multiply(*operands) for _ in range(2)]
    assert all(compute_error(each, compute_expected(layer, *operands)) < 1e-6 for each in outputs)
    assert run_kernel.call_count == 1
    assert message in caplog.text


@pytest.mark.parametrize("value", [0, torch.nan])
def test_variant_is_not_checked_on_uninformative_inputs(value, interpreter):
    create_layer("fp8", SHAPE).multiply(torch.full((2, SHAPE[1]), float(value)))
    assert not interpreter


def test_calls_that_need_gradients_take_the_reference_path(interpreter):
    layer = create_layer("fp8", SHAPE)
    assert_kernel_is_exact(interpreter, layer, 2)
    inputs, bias = create_operands(layer, 2)
    layer.multiply(inputs.requires_grad_(), bias).sum().backward()
    torch.testing.assert_close(inputs.grad, layer.values.sum(0).expand_as(inputs))


def test_wrong_input_width_raises(interpreter):
    layer = create_layer("fp8", SHAPE)
    assert_kernel_is_exact(interpreter, layer, 2)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer.multiply(torch.ones(2, 32), torch.ones(SHAPE[0]))


@pytest.mark.parametrize(
    "name",
    [
        name if name in DEFAULT_CASES else pytest.param(name, marks=pytest.mark.slow)
        for name in CASES
    ],
)
@torch.no_grad()
def test_model_matches_reference(name, interpreter):
    source = get_quantized_source(name)
    models = shardkit.load(source.directory, device="cpu"), load_reference_model(source.reference)
    inputs = make_prompts([2])
    assert compute_logit_error(*(model(**inputs).logits for model in models)) < TOLERANCE
    assert all(interpreter.values())
    # GPT-2's weights have the inputs as their rows.
    assert bool(interpreter) == (name != "gpt2-ct")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FORMATS)
def test_kernel_has_at_most_twice_the_error_of_the_reference_path(name, dtype):
    top_k_index = torch.tensor([[0, 2], [2, 1]] * 9, device="cuda")
    layer = create_layer(name, (200, 1056), "cuda")
    experts = create_layer(name, (3, 64, 256), "cuda")
    for each, input_count, routing in (
        *((layer, input_count, None) for input_count in (1, 32, 300)),
        (experts, top_k_index.numel(), Routing(top_k_index, 3)),
    ):
        operands = *create_operands(each, input_count, dtype), routing
        expected = compute_expected(each, *operands)
        with enable_kernels("cuda"):
            reference_error = compute_error(each.multiply(*operands), expected)
        with enable_kernels("cuda", dtype) as variants:
            assert compute_error(each.multiply(*operands), expected) <= 2 * reference_error
        assert list(variants.values()) == [True]


def compute_errors_in_bfloat16(source):
    """Return the logit errors with the kernel and without it, and the number of replays."""
    engine = shardkit.load(source.directory, dtype="bfloat16")
    reference = load_reference_model(source.reference).to(engine.device)
    inputs = make_prompts([11, 7], engine.device)
    with enable_kernels("cuda"):
        reference_error = compare_models(engine, reference, inputs, 1)["error"]
    with enable_kernels("cuda", torch.bfloat16) as variants, record_replays() as graphs:
        error = compare_models(engine, reference, inputs, 1)["error"]
        engine.generate(**inputs, min_new_tokens=4, max_new_tokens=4)
    assert set(variants.values()) == {True}
    return error, reference_error, len(graphs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gptq", "qwen3-moe-nvfp4"])
def test_kernel_runs_in_decode_graphs_under_nccl(name, ranks):
    results = ranks(2, "nccl").run(compute_errors_in_bfloat16, get_quantized_source(name))
    for error, reference_error, replay_count in results:
        assert error <= 2 * reference_error
        assert replay_count > 0
