"""Low-rank updates of stored tensors."""

from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardkit.dtypes import get_dtype_name
from shardkit.tensors import low_rank
from shardkit.tensors.cast import read_as_torch
from shardkit.tensors.constant import create_in_memory_tensor
from shardkit.tensors.low_rank import LowRankUpdate, Magnitude, MergedTensor


def create_lazy_tensor(values):
    data = values.contiguous().view(torch.uint8).numpy().tobytes()
    return create_in_memory_tensor(get_dtype_name(values.dtype), tuple(values.shape), data)


@given(
    shape=st.lists(st.integers(1, 40), min_size=2, max_size=2),
    rank=st.integers(1, 20),
    magnitude_axis=st.sampled_from([None, 0, 1]),
    tile_elements=st.integers(1, 500),
    data=st.data(),
)
def test_any_region_has_the_bytes_of_the_full_tensor(
    shape, rank, magnitude_axis, tile_elements, data
):
    torch.manual_seed(0)
    base = torch.randn(shape).bfloat16()
    left = torch.randn(shape[0], rank)
    right = torch.randn(rank, shape[1])
    expected = base.double() + 0.3 * left.double() @ right.double()
    magnitude = None
    if magnitude_axis is not None:
        norms = torch.rand(shape[magnitude_axis]) + 1
        magnitude = Magnitude(create_lazy_tensor(norms), magnitude_axis)
        expected *= (norms / expected.norm(dim=1 - magnitude_axis)).unsqueeze(1 - magnitude_axis)
    update = LowRankUpdate(create_lazy_tensor(left), create_lazy_tensor(right), 0.3, (0, 0))

    def read_merged(region):
        tensor = MergedTensor(create_lazy_tensor(base), "float32", {(): [update]}, magnitude)
        return read_as_torch(tensor, region)

    full = read_merged(tuple((0, size) for size in shape))
    torch.testing.assert_close(full, expected.float())
    region = tuple(
        tuple(sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2))))
        for size in shape
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(low_rank, "_TILE_ELEMENTS", tile_elements)
        assert read_merged(region).equal(full[slice(*region[0]), slice(*region[1])])


@pytest.mark.parametrize("rank", [1, 2, 16, 33, 512])
def test_product_of_the_factors_is_exact(rank):
    torch.manual_seed(0)
    # Positive values just below a power of two give the largest possible sums.
    factors = [create_lazy_tensor(1 - torch.rand(shape) / 8) for shape in ((3, rank), (rank, 3))]
    left, right = LowRankUpdate(*factors, 1.999, (0, 0)).read_factors(((0, 3), (0, 3)))
    expected = [
        [
            sum(Fraction(a) * Fraction(b) for a, b in zip(row, column, strict=True))
            for column in right.T.tolist()
        ]
        for row in left.tolist()
    ]
    assert (left @ right).tolist() == expected
