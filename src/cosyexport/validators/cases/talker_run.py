"""One teacher-forced run of the talker, with the reference's answer."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TalkerCase:
    """``logits[i]`` is the float32 reference's output after position ``steps[i]`` of ``ids``.

    ``ids`` is the whole input in the joint numbering: a text id as it is, a speech or control id
    as ``dims.talker.text_vocab + id``.
    """

    name: str
    ids: Tensor  # (n,) int64
    steps: Tensor  # (k,) int64
    logits: Tensor  # (k, head_size) float32
    rounded_logits: Tensor | None = None  # what the reference makes of the case in the precision under test
