"""What the fused kernels compile to at the released widths, with the Triton that users get. It needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PINNED_TRITON = os.environ.get("COSYEXPORT_TEST_KERNEL_TRITON")  # a folder that holds Triton 3.8
# All kernels for sm89 and sm90, whose tensor cores differ, and for each other card those that are near its limits.
# `python tests/compile_kernels.py 80 86 89 90 100 120` compiles all for all, which takes 35 s a card.
TARGETS = "89", "90", "80:thin,tiled", "86:thin", "100:thin,vocoder", "120:thin,tiled"
TARGETS += "89:thin-int8,thin-fp8", "90:thin-int8"  # with 8-bit weights, the tiled ones are far from their limits
SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one program may have

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PINNED_TRITON, reason="needs COSYEXPORT_TEST_KERNEL_TRITON")]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([PINNED_TRITON, *sys.path]),
        "TRITON_INTERPRET": "0",
        "TRITON_DEFAULT_FP_FUSION": "0",
        "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton")),
    }
    script = Path(__file__).parents[1] / "compile_kernels.py"
    lines = subprocess.check_output([sys.executable, script, *TARGETS], env=environment, text=True).splitlines()
    kernels = [json.loads(line) for line in lines]
    assert {kernel["card"] for kernel in kernels} == set(SHARED_KB)
    assert {kernel["kernel"].partition(".")[0] for kernel in kernels} == {"talker", "flow", "vocoder"}
    return kernels


def test_no_kernel_spills_registers(kernels):
    assert [kernel for kernel in kernels if kernel["spilled"]] == []


def test_every_kernel_fits_its_cards_shared_memory(kernels):
    assert [kernel for kernel in kernels if kernel["shared"] > 1024 * SHARED_KB[kernel["card"]]] == []


def test_the_thin_products_weights_go_straight_to_registers(kernels):
    """Each detour through shared memory adds barriers, and the detours together double the time of a token.

    A detour between lanes takes 56 shuffles or more, and makes 8-bit weights slower than 16.
    """
    thin = [kernel for kernel in kernels if "thin_products" in kernel["kernel"]]
    assert thin and [kernel for kernel in thin if kernel["barriers"] > 8 or kernel["shuffles"] > 24] == []


@pytest.mark.parametrize("fault", ["two_byte_accesses", "stalled_loops"])
def test_the_flows_kernels_fetch_whole_vectors_ahead_of_their_use(kernels, fault):
    """Triton gives up on either without a word: when it loses a pointer's alignment, or has to load an address."""
    assert [kernel for kernel in kernels if kernel["kernel"].startswith("flow.") and kernel[fault]] == []


def test_rounding_does_not_follow_tritons_default(kernels):
    assert all(kernel["fp_fusion"] for kernel in kernels)
