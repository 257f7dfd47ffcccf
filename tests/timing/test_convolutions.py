"""How a convolution's channels and groups fill the array, against counts made by hand."""

import pytest

from npusim.ir import F16, Builder
from npusim.timing.engines import matrix_op_cycles
from tests.timing.toy import toy, weights

# A 16 x 16 array that takes one cycle for each position in each pass.
IDEAL = {
    "matrix.load_cycles": 0,
    "matrix.fill_cycles": 0,
    "matrix.drain_cycles": 0,
    "matrix.packs_taps": False,
}
POSITIONS = 8 * 8


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "keys", "passes"),
    [
        (3, 16, 1, {}, 9),
        (3, 16, 1, {"matrix.image_channels": 4}, 3),  # 9 taps of 4 channels
        (5, 16, 1, {"matrix.image_channels": 4}, 9),
        (20, 16, 1, {"matrix.packs_taps": True}, 12),
        (20, 16, 1, {"matrix.packs_taps": True, "matrix.channel_block": 8}, 14),  # 9 taps of 24 channels
        (32, 32, 8, {}, 8 * 9),
        (32, 32, 8, {"matrix.packs_groups": True}, 2 * 9),
        (32, 32, 32, {"matrix.packs_groups": True}, 2 * 9),
        (24, 24, 24, {"matrix.depthwise_efficiency": 0.25}, 9 * 32 / 32),
        (32, 32, 8, {"matrix.depthwise_efficiency": 0.25}, 8 * 9),
    ],
)
def test_passes_of_a_3x3_convolution(channels, filters, groups, keys, passes):
    b = Builder()
    x, w = b.input("x", (1, channels, 8, 8), F16), weights(b, (filters, channels // groups, 3, 3))
    op = b.conv(x, w, strides=(1, 1), pads=(1,) * 4, dilations=(1, 1), groups=groups).producer
    assert matrix_op_cycles(op, lambda value: value.shape, toy(**IDEAL | keys)) == (passes * POSITIONS, 0)
