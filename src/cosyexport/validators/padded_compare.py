"""Polygraphy's comparison function for a saved case with padding or neighbours. Run as a module, it prints its path.

Polygraphy's own functions cannot leave positions out, and a bundle holds no code, so this one stays in the package.
"""

from __future__ import annotations

from typing import Any

import numpy as np

TOLERANCE = "relative_l2_tolerance"  # saved beside the expected output


def compare_outputs(actual: Any, expected: Any) -> dict[str, bool]:
    """Relative L2 error over the positions at which the expected output is not NaN."""
    (name,) = set(expected.keys()) - {TOLERANCE}
    known = ~np.isnan(expected[name])
    limit = float(expected[TOLERANCE][0])
    got, wanted = (np.asarray(side[name], dtype=np.float64)[known] for side in (actual, expected))
    error = float(np.linalg.norm(got - wanted) / max(float(np.linalg.norm(wanted)), 1e-30))
    print(f"{name}: relative L2 error {error:.1e}, tolerance {limit:.1e}")
    return {name: error <= limit}


if __name__ == "__main__":
    print(__file__)
