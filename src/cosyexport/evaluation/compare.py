"""`compare`: give two bundles the same tokens and voices, and measure how their speech and their speed differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cosyexport.engines.memory import free_memory
from cosyexport.engines.runner import memory_errors
from cosyexport.errors import CosyExportError
from cosyexport.evaluation.comparison import Comparison, Difference
from cosyexport.evaluation.distances import kl_divergence, level_db, other_take_start, token_log_probabilities
from cosyexport.evaluation.listeners import Listeners
from cosyexport.evaluation.pages import render_page
from cosyexport.evaluation.renditions import Line, Rendition, read_lines, render
from cosyexport.files import disk_errors, write_atomically
from cosyexport.models.reference import true_float32
from cosyexport.preflight import Setup
from cosyexport.progress import bar, log, step
from cosyexport.runtime.talker.prompts import Prompter
from cosyexport.runtime.voices.encoders import SPEECH_TOKENIZER
from cosyexport.validators.measures import mel_distance
from cosyexport.validators.reports import media

PAGE = "compare.html"
RESULT = "compare.json"
MOST_ROWS_SHOWN = 24  # a page holds its audio, at about a megabyte a row


@dataclass(frozen=True)
class CompareJob:
    list_file: Path | None = None
    voice: str | None = None  # these two serve the rows that name no voice
    voice_text: str | None = None
    asr: str | None = None
    is_asr_required: bool = False
    folder: Path | None = None  # for the page and the JSON


@memory_errors()
def compare(first: Setup, second: Setup, job: CompareJob) -> Comparison:
    _check_comparable(first, second)
    lines = read_lines(first, job.list_file, job.voice, job.voice_text)
    for line in lines:
        second.with_room(second.frontend.fitted(line.voice))
    listeners = Listeners(first, lines, job.asr, job.is_asr_required)
    if job.folder:
        _make_folder(job.folder)

    # One at a time, so that neither takes the other's memory or time.
    before, first_pace = render(first, lines)
    free_memory()
    tokens = [rendition.tokens for rendition in before]
    after, second_pace = render(second, lines, tokens)
    free_memory()
    with step("Measuring"), true_float32():
        takes = _take_distances(first, lines, before)
        divergences = _talker_divergences(first, second, lines, tokens)
    rows = []
    for number, line in enumerate(bar(lines, "Listening", unit="utterance")):
        old, new = before[number], after[number]
        difference = Difference(
            line.name,
            line.text,
            distance_db=_distance(new.streamed_mel, old.streamed_mel),
            whole_distance_db=_distance(new.whole_mel, old.whole_mel),
            take_distance_db=takes[number],
            loudness_db=level_db(torch.from_numpy(new.audio)) - level_db(torch.from_numpy(old.audio)),
            talker_kl=divergences[number],
            spoken=(listeners.score(number, old.own_audio), listeners.score(number, new.own_audio)),
        )
        rows.append(difference)
    comparison = Comparison(
        bundles=(first.bundle, second.bundle),
        passes=(first.contents.dims.flow.passes, second.contents.dims.flow.passes),
        paces=(first_pace, second_pace),
        backend=str(first.chosen),
        asr=job.asr if listeners.whisper else None,
        rows=rows,
        audio=[(old.audio, new.audio) for old, new in zip(before, after, strict=True)],
    )
    if job.folder:
        _write(comparison, first, job.folder)
    return comparison


def _check_comparable(first: Setup, second: Setup) -> None:
    def kind(setup: Setup) -> object:
        dims = setup.contents.dims
        return dims.family, dims.mel, dims.flow.frames_per_token, dims.flow.encoder.vocab, dims.talker.head_size

    if kind(first) != kind(second):
        raise CosyExportError(
            f"{first.bundle} and {second.bundle} are different kinds of model, so they cannot be given the same speech "
            "tokens. Compare two forms or fine-tunes of one model, or use `cosyexport eval --baseline`."
        )
    tokenizers = {setup.contents.bundle.sha256(f"frontend/{SPEECH_TOKENIZER}") for setup in (first, second)}
    if len(tokenizers) > 1:
        log.warning("The bundles have different speech tokenizers, so a token may not mean the same to both.")


def _make_folder(folder: Path) -> None:
    with disk_errors(folder, only_writes=True):
        folder.mkdir(parents=True, exist_ok=True)


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return mel_distance(torch.from_numpy(actual), torch.from_numpy(expected))


def _take_distances(setup: Setup, lines: Sequence[Line], renditions: Sequence[Rendition]) -> list[float]:
    """How far each streamed mel is from one with another starting noise. Only the reference can be given that."""
    device = setup.chosen.device
    flow = setup.contents.reference(device).flow
    most_tokens = setup.contents.options.limits.max_frames // flow.dims.frames_per_token
    distances = []
    for line, rendition in zip(bar(lines, "Another take", unit="utterance"), renditions, strict=True):
        voice = line.voice
        tokens = np.concatenate([voice.tokens, rendition.tokens])[:most_tokens]  # a later window sees less of its past
        positions = other_take_start(flow.dims) + torch.arange(len(tokens) * flow.dims.frames_per_token)
        inputs = [torch.tensor(part, device=device) for part in (tokens, voice.mel, voice.speaker)]
        take = flow(*inputs, streaming=True, positions=positions.to(device)).cpu().numpy()
        distances.append(_distance(take, rendition.streamed_mel[:, : take.shape[1]]))
    return distances


def _talker_divergences(
    first: Setup, second: Setup, lines: Sequence[Line], tokens: Sequence[np.ndarray]
) -> list[float]:
    talkers = [(setup, setup.contents.reference(setup.chosen.device).talker) for setup in (first, second)]
    divergences = []
    for line, spoken in zip(bar(lines, "Talkers", unit="utterance"), tokens, strict=True):
        expectations: list[Tensor] = []
        for setup, talker in talkers:
            prompter = Prompter(setup.frontend, talker.dims.text_vocab)  # a fine-tune may have added text tokens
            prompt = prompter.first_piece(line.text, setup.frontend.fitted(line.voice), line.instruct)
            expectations.append(token_log_probabilities(talker, prompt, spoken.tolist()))
        divergences.append(kl_divergence(*expectations))
    return divergences


def _write(comparison: Comparison, first: Setup, folder: Path) -> None:
    """Write the JSON, and a page with the utterances that differ most."""
    rows = sorted(zip(comparison.rows, comparison.audio, strict=True), key=lambda pair: -pair[0].distance_db)
    mel = first.contents.dims.mel
    shown = []
    for row, (old, new) in rows[:MOST_ROWS_SHOWN]:
        shown.append((row, media.recording(old, old, mel), media.recording(new, old, mel)))
    write_atomically(folder / RESULT, comparison.to_json())
    write_atomically(folder / PAGE, render_page("compare", comparison=comparison, shown=shown))
