"""The functions that are built from primitives, beside NumPy in float64 over all of float32's range."""

import numpy as np
import pytest

from tests.frontends.onnx.models import run, single

SIZES = np.concatenate(
    [
        np.geomspace(1e-37, 3e38, 3000),
        np.linspace(0, 4, 3001),
        1 - np.geomspace(1e-7, 0.1, 99),
        [89, np.inf, np.nan],
    ]
)
X = np.float32([*SIZES, *-SIZES])
NAMES = ["Log1p", "Expm1", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"]


@pytest.mark.parametrize("name", NAMES)
def test_within_a_few_last_places_everywhere(name):
    with np.errstate(all="ignore"):
        exact = getattr(np, name.replace("A", "arc").lower())(X.astype(float)).astype(np.float32)
    (got,) = run(*single(name, [X], opset=29))
    np.testing.assert_allclose(got, exact, rtol=4 * 2.0**-23, atol=0)
    assert (np.signbit(got) == np.signbit(exact))[exact == 0].all()
