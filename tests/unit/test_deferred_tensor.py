"""Deferred tensors behave as plain tensors do, and read only the regions that are used."""

from contextlib import nullcontext
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkit.integrations.vllm.deferred_tensor import DeferredTensor, create_deferred_tensor
from shardkit.integrations.vllm.write_tracker import WriteTracker

SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=4).map(tuple)
GRADIENT_MODES = [nullcontext, torch.no_grad, torch.inference_mode]


def create_pair(shape):
    """Return a plain tensor, an equal deferred tensor and the list of regions that it has read."""
    values = torch.arange(prod(shape), dtype=torch.float32).reshape(shape)
    regions = []

    def read_region(region):
        regions.append(region)
        return values[tuple(slice(*bounds) for bounds in region)].contiguous().clone()

    return values.clone(), create_deferred_tensor(shape, values.dtype, read_region), regions


def draw_operation(draw, tensor):
    """Draw a function that is valid for `tensor` and that needs none of its values."""
    operations = [
        lambda x: x.contiguous(),
        lambda x: x.clone(),
        lambda x: x.data,
        lambda x: x.flatten(),
        lambda x: x[None].expand(2, *x.shape),
        lambda x: x.to(torch.float64),
        lambda x: x.to("cpu"),
    ]
    if tensor.ndim and tensor.numel():
        axis = draw(st.integers(0, tensor.ndim - 1))
        size = tensor.shape[axis]
        start = draw(st.integers(0, size - 1))
        length = draw(st.integers(0, size - start))
        step = draw(st.integers(1, 3))
        order = draw(st.permutations(range(tensor.ndim)))
        count = tensor.numel()
        divisor = draw(st.sampled_from([n for n in range(1, 13) if count % n == 0]))
        operations += [
            lambda x: x.narrow(axis, start, length),
            lambda x: x[(slice(None),) * axis + (slice(start, None, step),)],
            lambda x: x.select(axis, start),
            lambda x: x.unbind(axis)[start],
            lambda x: x.chunk(2, axis)[-1],
            lambda x: x.split([start, size - start], axis)[1],
            lambda x: x.permute(order),
            lambda x: x.detach().transpose_(0, axis),
            lambda x: x.reshape(divisor, -1),
            lambda x: x.reshape(-1, divisor),
        ]
    return draw(st.sampled_from(operations))


def assert_equal(deferred, expected):
    assert (deferred.shape, deferred.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(torch.full_like(expected, -1).copy_(deferred), expected)


@settings(max_examples=200)
@given(SHAPES, st.sampled_from(GRADIENT_MODES), st.data())
def test_any_chain_of_views_and_copies_matches_torch(shape, gradient_mode, data):
    with gradient_mode():
        expected, deferred, _ = create_pair(shape)
        for _ in range(data.draw(st.integers(1, 6))):
            operation = draw_operation(data.draw, expected)
            expected = operation(expected)
            deferred = operation(deferred)
            assert_equal(deferred, expected)


@settings(max_examples=200)
@given(SHAPES, st.sampled_from(GRADIENT_MODES), st.data())
def test_inplace_change_reaches_views_and_no_copies(shape, gradient_mode, data):
    with gradient_mode():
        pairs = [create_pair(shape)[:2]]
        for _ in range(data.draw(st.integers(1, 8))):
            pair = pairs[data.draw(st.integers(0, len(pairs) - 1))]
            if data.draw(st.booleans()) and 0 not in pair[0].stride():
                for tensor in pair:
                    tensor.add_(1000)
            else:
                operation = draw_operation(data.draw, pair[0])
                pairs.append([operation(tensor) for tensor in pair])
        for expected, deferred in pairs:
            assert_equal(deferred, expected)


@given(SHAPES.filter(len), st.data())
def test_slice_reads_exactly_its_region_in_any_axis_order(shape, data):
    _, deferred, regions = create_pair(shape)
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    region = tuple(
        (start, data.draw(st.integers(start + 1, size)))
        for start, size in zip(starts, shape, strict=True)
    )
    order = data.draw(st.permutations(range(len(shape))))
    view = deferred.permute(order)[tuple(slice(*region[axis]) for axis in order)]
    assert regions == []
    torch.empty(view.shape).copy_(view)
    assert regions == [region]


@pytest.mark.parametrize("gradient_mode", GRADIENT_MODES)
@pytest.mark.parametrize(
    ("select_slice", "expected_region"),
    [
        # GPT-NeoX's fused projection is reordered by head before a rank takes its queries.
        (lambda x: x.view(4, 3, 2, 8).transpose(0, 1).reshape(24, 8)[4:8], ((12, 20), (0, 8))),
        (lambda x: x.t().contiguous()[2:4], ((0, 24), (2, 4))),
        (lambda x: x.half().narrow(1, 4, 4), ((0, 24), (4, 8))),
        (lambda x: x.view(torch.int32)[:3], ((0, 3), (0, 8))),
    ],
)
def test_copy_before_slicing_reads_no_other_rows(select_slice, expected_region, gradient_mode):
    with gradient_mode():
        expected, deferred, regions = create_pair((24, 8))
        assert_equal(select_slice(deferred), select_slice(expected))
    assert regions == [expected_region]


def assign_rows(tensor):
    target = torch.zeros(6, 6)
    target[1:5] = tensor
    return target


@pytest.mark.parametrize(
    "compute",
    [
        assign_rows,
        lambda x: x * 2 + x[0],
        lambda x: torch.cat([x[2:], x[:1]]),
        lambda x: x[torch.tensor([3, 0])],
        lambda x: x.view(torch.uint8)[1:, 3:],
        lambda x: x.view(torch.int64)[1:],
        lambda x: x.to(torch.float8_e4m3fn).float(),
        lambda x: x[1, 2].item(),
        lambda x: x[1:].tolist(),
        lambda x: x.t().numpy(),
        lambda x: np.asarray(x[1]),
        lambda x: torch.nn.Parameter(x[1:], requires_grad=False),
        lambda x: torch.nn.functional.pad(x, (0, 2)),
        lambda x: torch.add(x[0], 1, out=x[1]) + x,
    ],
)
def test_other_operations_match_torch(compute):
    expected, deferred, _ = create_pair((4, 6))
    assert_equal(torch.as_tensor(compute(deferred)), torch.as_tensor(compute(expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("gradient_mode", GRADIENT_MODES)
def test_copy_to_gpu_reads_only_its_region(gradient_mode):
    expected, deferred, regions = create_pair((4, 6))
    with gradient_mode(), torch.device("cuda"):
        copies = torch.empty(2, 6).copy_(deferred[:2]), deferred[:2].to("cuda")
    assert all(torch.equal(copy, expected[:2].cuda()) for copy in copies)
    assert regions == [((0, 2), (0, 6))] * 2


def test_copy_to_meta_tensor_reads_nothing():
    _, deferred, regions = create_pair((4, 6))
    torch.empty(2, 6, device="meta").copy_(deferred[:2])
    assert isinstance(deferred[:2], DeferredTensor) and regions == []


def test_tracker_counts_distinct_writes_to_parameters():
    _, deferred, _ = create_pair((4, 6))
    model = torch.nn.ParameterDict(
        {name: torch.empty(4, 6) for name in ("full", "partial", "unset", "replaced")}
    )
    with WriteTracker(model) as tracker:
        model["full"].data[:1] = deferred[:1]
        model["full"].data[1:].fill_(0)
        for _ in range(2):
            model["partial"].data.narrow(1, 0, 3).copy_(deferred[:, :3].mul_(2))
        model["unset"].data.clone().zero_()
        model["replaced"].data = deferred + 1
    counts = {name: tracker.count_written_elements(model[name]) for name in model}
    assert counts == {"full": 24, "partial": 12, "unset": 0, "replaced": 24}
