"""Check a talker that gives only tokens: each greedy one must be the reference's choice, or a near tie."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from cosyexport.models.talker import Talker
from cosyexport.profiles.rungs import Rung
from cosyexport.runtime.talker.remote import RemoteTalker
from cosyexport.validators.checks import Check, Subject, Tolerance

DECODED_TOKENS = 24
# Logits within their tolerance are each off by about that share of their root mean square. Two that swap places are
# then seldom more than 4 such errors apart. A wrong model's choice is about 4 whole root mean squares behind.
TIE_IN_TOLERANCES = 6


def check_decoded_run(
    subject: Subject, rung: Rung, remote: RemoteTalker, reference: Talker, text: Sequence[int], speech: Sequence[int]
) -> Check:
    """The reference reads the server's own tokens, so that one near tie does not part the two for good."""
    dims = reference.dims
    lengths = {"min_tokens": DECODED_TOKENS, "max_tokens": DECODED_TOKENS}
    tokens = list(remote.generate(text, speech, seed=0, temperature=0.0, **lengths))
    after_text = [dims.text_vocab + id_ for id_ in (dims.task, *speech, *tokens[:-1])]
    ids = torch.tensor([dims.text_vocab + dims.sos, *text, *after_text], device=reference.head.weight.device)
    logits = reference(ids, torch.arange(len(ids) - len(tokens), len(ids))).cpu()[:, : dims.speech_tokens]
    behind = logits.amax(dim=1) - logits[range(len(tokens)), tokens]
    error = float((behind / logits.square().mean(dim=1).sqrt()).max())
    limit = Tolerance("behind the reference's choice", TIE_IN_TOLERANCES * rung.limits.usual)
    return subject.judge("decoded run", "tokens", error, limit, len(ids))
