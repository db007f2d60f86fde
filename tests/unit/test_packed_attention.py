"""Packed attention against a separate, direct computation for each request."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkit.model.packed_attention import compute_packed_attention, create_layout
from tests.utils.triton_kernels import enable_kernels

HEAD_COUNT = 6
KV_HEAD_COUNT = 2
WIDTH = 8
VALUE_WIDTH = 20


@pytest.fixture(params=["torch", "kernel"])
def implementation(request):
    """Run the test with each implementation of decoding."""
    if request.param == "torch":
        yield
        return
    variants = request.getfixturevalue("interpreter")
    yield
    assert set(variants.values()) == {True}


def create_inputs(lengths, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    query_offsets, key_offsets = (
        torch.tensor([0, *accumulate(column)], dtype=torch.int32, device=device)
        for column in zip(*lengths, strict=True)
    )
    shapes = (
        (query_offsets[-1], HEAD_COUNT, WIDTH),
        (key_offsets[-1], KV_HEAD_COUNT, WIDTH),
        (key_offsets[-1], KV_HEAD_COUNT, VALUE_WIDTH),
    )
    states = (torch.randn(1, *shape).to(device, dtype).transpose(1, 2) for shape in shapes)
    return *states, query_offsets, key_offsets


def attend(lengths, query, key, value, query_offsets, key_offsets, window=None, **options):
    layout = create_layout(query_offsets, key_offsets, lengths, window=window)
    module = SimpleNamespace(layer_idx=0)
    return compute_packed_attention(
        module, query, key, value, None, packed_layouts={0: layout}, **options
    )[0][0]


def attend_directly(lengths, query, key, value, *_, window=None, softcap=None, s_aux=None):
    outputs = []
    key_end = 0
    for query_length, key_length in lengths:
        key_start = key_end
        key_end += key_length
        for end in range(key_end - query_length + 1, key_end + 1):
            start = max(key_start, end - (window or end))
            keys, values = (
                states[0, :, start:end].double().repeat_interleave(HEAD_COUNT // KV_HEAD_COUNT, 0)
                for states in (key, value)
            )
            scores = (keys * query[0, :, len(outputs), None]).sum(-1) / WIDTH**0.5
            if softcap:
                scores = softcap * (scores / softcap).tanh()
            if s_aux is not None:
                scores = torch.cat([scores, s_aux[:, None]], -1)
            outputs.append((scores.softmax(-1)[:, : end - start, None] * values).sum(1))
    return torch.stack(outputs).float()


@settings(max_examples=40)
@given(
    requests=st.lists(
        st.tuples(st.sampled_from([1, 1, 2, 9, 130]), st.sampled_from([0, 1, 63, 64, 127, 200])),
        min_size=1,
        max_size=4,
    ),
    window=st.sampled_from([None, 5, 70]),
    softcap=st.sampled_from([None, 1.5]),
    has_sinks=st.booleans(),
)
def test_output_matches_direct_computation(requests, window, softcap, has_sinks):
    lengths = [(count, count + min(cached, (window or 999) - 1)) for count, cached in requests]
    inputs = create_inputs(lengths)
    options = {"window": window, "softcap": softcap}
    options["s_aux"] = torch.randn(HEAD_COUNT) if has_sinks else None
    torch.testing.assert_close(
        attend(lengths, *inputs, **options), attend_directly(lengths, *inputs, **options)
    )


@pytest.mark.parametrize(
    "options", [{}, {"softcap": 1.5, "s_aux": torch.arange(float(HEAD_COUNT))}]
)
def test_decoding_requests_beside_a_prefill(options, implementation):
    """The longest request has several tiles of keys in each split."""
    lengths = [(1, 1), (3, 5), (1, 65), (1, 1100)]
    inputs = create_inputs(lengths)
    torch.testing.assert_close(
        attend(lengths, *inputs, **options), attend_directly(lengths, *inputs, **options)
    )


def test_padding_request_without_keys_gives_zeros(implementation):
    lengths = [(1, 4), (1, 0)]
    output = attend(lengths, *create_inputs(lengths))
    assert output.flatten(1).any(1).tolist() == [True, False]


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_nan_stays_in_its_request(implementation):
    lengths = [(1, 5), (1, 70), (3, 3), (1, 2)]
    query, key, value, *offsets = create_inputs(lengths)
    attend(lengths[:1], *create_inputs(lengths[:1]))  # The kernel is checked on finite values.
    key[:, :, 5:75] = torch.nan
    value[:, :, 5:75] = torch.nan
    has_nan = attend(lengths, query, key, value, *offsets).isnan().flatten(1).any(1)
    assert has_nan.tolist() == [False, True, False, False, False, False]


def test_float16_scores_do_not_overflow(implementation):
    lengths = [(1, 70)]
    query, key, value, *offsets = create_inputs(lengths)
    states = [(300 * query).half(), (300 * key).half(), value.half()]
    expected = attend_directly(lengths, *states)
    torch.testing.assert_close(attend(lengths, *states, *offsets), expected.half())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_kernel_has_at_most_twice_the_error_of_torch(has_sinks, dtype):
    lengths = [(1, 1), (3, 5), (1, 65), (1, 5000)] * 4
    inputs = create_inputs(lengths, "cuda", dtype)
    options = {"softcap": 1.5, "s_aux": torch.randn(HEAD_COUNT).cuda()} if has_sinks else {}
    expected = attend_directly(lengths, *inputs, **options)
    errors = []
    for dtypes in ((), (dtype,)):
        with enable_kernels("cuda", *dtypes) as variants:
            errors.append((attend(lengths, *inputs, **options) - expected).norm())
    assert list(variants.values()) == [True]
    assert errors[1] <= 2 * errors[0]
