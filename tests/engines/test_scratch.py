import torch
from hypothesis import given
from hypothesis import strategies as st

from cosyexport.engines.backends import CPU
from cosyexport.engines.runner import GPU_ALIGNMENT
from cosyexport.engines.scratch import SMALLEST_BLOCK, Scratch

SHAPES = st.lists(st.integers(1, 9), max_size=3)
TYPES = st.sampled_from([torch.float16, torch.float32, torch.int32, torch.int64, torch.float64])


@given(st.lists(st.tuples(SHAPES, TYPES), min_size=1, max_size=6))
def test_slots_are_aligned_and_apart_and_every_call_shares_them(kinds):
    scratch, tensors = Scratch(), [torch.full(shape, n, dtype=dtype) for n, (shape, dtype) in enumerate(kinds)]
    slots = scratch.like(tensors)
    for slot, tensor in zip(slots, tensors, strict=True):
        slot.copy_(tensor)
        assert slot.dtype == tensor.dtype and (slot.data_ptr() - slots[0].data_ptr()) % GPU_ALIGNMENT == 0
    assert all(map(torch.equal, slots, tensors))
    assert scratch.like(tensors[::-1])[0].data_ptr() == slots[0].data_ptr()


def test_a_block_has_room_for_a_little_more_than_was_asked():
    scratch = Scratch()
    first = scratch.reserve(SMALLEST_BLOCK, CPU)
    assert scratch.reserve(SMALLEST_BLOCK + 1000, CPU) is first
    assert len(scratch.reserve(3 * SMALLEST_BLOCK, CPU)) >= 3 * SMALLEST_BLOCK
