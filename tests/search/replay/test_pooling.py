import pytest
import torch
from torch.nn import functional as F

from pstl_lightning.search.replay.pooling import max_pool2d


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(3, 4, 8, 8), (3, 1, 8, 6), (1, 2, 7, 11)])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {}),
        (3, {"stride": 3, "padding": 0}),
        (1, {}),
        ((2, 3), {}),
        (3, {"stride": 2}),
        (2, {"padding": 1}),
        (2, {"dilation": 2}),
        (2, {"ceil_mode": True}),
    ],
)
def test_pooling_has_torchs_values_and_layout(shape, layout, size, options):
    maps = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(memory_format=layout)
    maps[0, 0, 1, 1], maps[0, 0, 4, 4] = torch.nan, torch.inf
    torch.testing.assert_close(
        max_pool2d(maps, size, **options),
        F.max_pool2d(maps, size, **options),
        rtol=0,
        atol=0,
        equal_nan=True,
        check_stride=True,
    )
