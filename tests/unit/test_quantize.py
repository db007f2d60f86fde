"""The quantizing tensor sources, against the compressed-tensors package."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkit.dtypes import get_dtype_name
from shardkit.plan.quantization_presets import PRESETS
from shardkit.tensors import quantize
from shardkit.tensors.cast import read_as_torch
from shardkit.tensors.constant import create_in_memory_tensor
from shardkit.tensors.quantize import QuantizedTensor, ScaleCache, WeightMatrix
from shardkit.tensors.tensor_source import TensorValueError

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def create_sources(weight, preset_name, *, rows=None, transposed=False):
    data = weight.contiguous().view(torch.uint8).numpy().tobytes()
    source = create_in_memory_tensor(get_dtype_name(weight.dtype), tuple(weight.shape), data)
    matrix = WeightMatrix("weight", source, rows or range(weight.shape[-2]), transposed)
    cache = ScaleCache()
    return [
        QuantizedTensor(matrix, PRESETS[preset_name], role, cache) for role in ("codes", "scale")
    ]


def read_tensor(tensor):
    return read_as_torch(tensor, tuple((0, size) for size in tensor.shape))


def get_library_codec(preset_name):
    if preset_name == "fp8":
        scheme = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
        return BaseCompressor.get_value_from_registry("float-quantized"), scheme, "weight"
    scheme = preset_name_to_scheme({"int8": "W8A16", "int4": "W4A16"}[preset_name], ["Linear"])
    scheme.weights.strategy = "group" if preset_name == "int4" else "channel"
    scheme.weights.group_size = 32 if preset_name == "int4" else None
    return BaseCompressor.get_value_from_registry("pack-quantized"), scheme, "weight_packed"


def create_weight(dtype, shape=(12, 96)):
    """Return rows of very different magnitudes, among them a zero row and a zero group."""
    weight = torch.randn(shape, generator=torch.manual_seed(0))
    weight *= torch.logspace(-7, 3, shape[-2])[:, None]
    weight[..., 3, :] = 0
    weight[..., 5, 32:64] = 0
    return weight.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("preset_name", PRESETS)
def test_codes_equal_those_of_the_library_for_the_same_scales(preset_name, dtype):
    weight = create_weight(dtype)
    codes, scales = map(read_tensor, create_sources(weight, preset_name))
    compressor, scheme, key = get_library_codec(preset_name)
    expected = compressor.compress(
        {"weight": weight.float(), "weight_scale": scales.float()}, scheme
    )
    assert scales.dtype == dtype and codes.dtype == expected[key].dtype
    assert torch.equal(codes.view(torch.uint8), expected[key].view(torch.uint8))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("preset_name", PRESETS)
def test_scales_are_minimal_and_no_weight_is_clipped(preset_name, dtype):
    weight = create_weight(dtype)
    codes, scales = map(read_tensor, create_sources(weight, preset_name))
    compressor, scheme, key = get_library_codec(preset_name)
    stored = {
        key: codes,
        "weight_scale": scales.float(),
        "weight_shape": torch.tensor(weight.shape),
    }
    decoded = compressor.decompress(stored, scheme)["weight"].double().view(*scales.shape, -1)
    groups = weight.double().view(decoded.shape)
    steps = scales.double()[..., None]
    max_errors = steps / 2
    if preset_name == "fp8":  # It has 3 significand bits, and a smallest step of 2**-9.
        max_errors = torch.maximum(groups.abs() / 16, steps / 1024)
    assert ((decoded - groups).abs() <= 1.0001 * max_errors).all()

    exact_scales = groups.abs().amax(-1) / PRESETS[preset_name].max_code
    smaller_scales = torch.nextafter(scales, torch.zeros_like(scales)).double()
    assert (smaller_scales <= exact_scales)[exact_scales > 0].all()
    assert (scales.half()[exact_scales == 0] > 0).all()


@settings(max_examples=60)
@given(data=st.data(), preset_name=st.sampled_from(list(PRESETS)), transposed=st.booleans())
def test_values_do_not_depend_on_the_region_tile_or_cache(data, preset_name, transposed):
    weight = create_weight(torch.bfloat16, (2, 12, 96))
    expected = [read_tensor(each) for each in create_sources(weight[:, 2:11], preset_name)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantize, "_TILE_ELEMENTS", data.draw(st.integers(1, 1000)))
        patch.setattr(quantize, "_MAX_CACHED_TILES", data.draw(st.integers(0, 4)))
        stored = weight.mT if transposed else weight
        sources = create_sources(stored, preset_name, rows=range(2, 11), transposed=transposed)
        for index in data.draw(st.lists(st.integers(0, 1), min_size=2, max_size=5)):
            region = tuple(
                tuple(sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2))))
                for size in sources[index].shape
            )
            expected_region = expected[index][tuple(slice(*bounds) for bounds in region)]
            assert torch.equal(
                read_as_torch(sources[index], region).double(), expected_region.double()
            )


@pytest.mark.parametrize("preset_name", PRESETS)
@pytest.mark.parametrize(
    ("value", "message"),
    [(torch.nan, "contains nan"), (-torch.inf, "contains inf"), (65504, "can overflow float16")],
)
def test_weight_without_a_finite_quantized_value_raises(preset_name, value, message):
    weight = create_weight(torch.float16)
    weight[7, 40] = value
    for source in create_sources(weight, preset_name):
        with pytest.raises(TensorValueError, match=message):
            read_tensor(source)
