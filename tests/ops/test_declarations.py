"""An op's declaration is all that passes, timing and checks know of it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from npusim import NpusimError
from npusim.ops.bounds.pointwise import monotonic
from npusim.ops.declare import ROUNDED, SIMPLE, composite_with, primitive
from npusim.ops.elementwise import declare_elementwise


def test_a_new_elementwise_primitive_takes_a_declaration_and_a_kernel_expression():
    # In a process of its own, since a primitive is declared for good.
    script = Path(__file__).with_name("new_primitive.py")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize(
    ("family", "missing"),
    [
        ("reduction", "bound, tiling"),
        ("movement", "bound, tiling, access"),
        ("matrix", "bound, tiling, macs"),
    ],
)
def test_a_primitive_that_leaves_out_a_fact_is_refused(family, missing):
    with pytest.raises(NpusimError, match=f"'vague' must state its {missing}$"):
        primitive("vague", family, lambda x: x, ulps=ROUNDED, cost=SIMPLE)(lambda op, x: x)


def test_a_binary_op_must_say_whether_it_commutes():
    with pytest.raises(NpusimError, match="'hypot' must state its commutative"):
        declare_elementwise("hypot", np.hypot, "float", 1, monotonic, SIMPLE, "The length.")


def test_a_fact_about_an_operand_that_the_op_lacks_is_refused():
    with pytest.raises(NpusimError, match="names an operand 'scales' that it lacks"):

        @composite_with(fixed=("scales",))
        def scaled(b, x, scale):
            return b.mul(x, scale)
