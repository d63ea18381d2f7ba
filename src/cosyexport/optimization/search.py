"""The search: first the flows that need no training, then rounds of distillation, each chosen by the last."""

from __future__ import annotations

import copy
import time
from dataclasses import replace
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from cosyexport.artifacts.contents import Contents
from cosyexport.models.flow import Estimator
from cosyexport.optimization.augmentation import Examples
from cosyexport.optimization.batches import Solver, keep_stream_in_float32, make_batch
from cosyexport.optimization.distillation import Trainer
from cosyexport.optimization.judge import Judge
from cosyexport.optimization.material import Material
from cosyexport.optimization.rounds import Round, next_round
from cosyexport.optimization.schedules import TimeTuner, student_settings
from cosyexport.optimization.trials import Settings, Trial, fastest_within
from cosyexport.optimization.workspace import Workspace
from cosyexport.profiles.rungs import FP16
from cosyexport.progress import bar, log, step

UNGUIDED_STEPS = 1, 2, 4  # more do not help: the distance is then that of the missing guidance
GUIDED_STEPS = 2, 3, 4, 5, 6, 7, 8, 9
WORTH_TUNING = 1.4  # times the budget: better times gain no more than this
TUNING_ROWS = {"cuda": 8, "cpu": 2}
TUNING_FRAMES = 300
SHORTEST_ROUND_S = 1.0
RATE_AFTER_DIVERGING = 0.3
SAVE_EVERY_S = 30.0
LINES_PER_ROUND = 5  # where no bar is drawn
BAR = "{l_bar}{bar}| {remaining} left{postfix}"
FIRST_WITH_BF16 = 8, 0  # Ampere


class Search:
    def __init__(
        self, contents: Contents, device: torch.device, material: Material, workspace: Workspace, budget: float
    ) -> None:
        reference = contents.reference(device)
        self._teacher = reference.flow
        keep_stream_in_float32(self._teacher.estimator)
        self._device = device
        self._material = material
        self._workspace = workspace
        self._budget = budget
        self._max_frames = contents.options.limits.max_frames
        self._solver = Solver(_product_type(contents, device))
        self._untrained: dict[Settings, Trial] = {}
        self.progress, self._saved_weights = workspace.progress()
        with step("Running the bundle's flow on what is held out"):
            self.judge = Judge(reference, self._solver, material.held_out)

    @property
    def trials(self) -> list[Trial]:
        return [*self._untrained.values(), *self.progress.students]

    def try_without_training(self) -> None:
        """Try fewer steps, from the cheapest up, until one of the flows meets the budget."""
        dims = self._teacher.dims
        candidates = [Settings(steps) for steps in UNGUIDED_STEPS]
        candidates += [Settings(steps, dims.guidance) for steps in GUIDED_STEPS]
        candidates.sort(key=self._passes)
        with step("Trying fewer steps"):
            for settings in bar(candidates, "Trying", unit="flow"):
                if self._passes(settings) >= self._passes_to_beat():
                    break
                trial = self._measure_untrained(settings)
                if trial.fault(self._budget) and trial.worst_share <= WORTH_TUNING * self._budget:
                    self._measure_untrained(self._tuner.tuned(settings))

    def distil(self, seconds: float) -> None:
        """Train until the clock of all runs shows so many seconds."""
        progress = self.progress
        if progress.seconds:
            log.info("Resuming after %.1f minutes of training.", progress.seconds / 60)
        while progress.round or seconds - progress.seconds >= SHORTEST_ROUND_S:
            if progress.round is None:
                progress.round = self._next_round(seconds)
                if progress.round is None:
                    return
                self._saved_weights = self._starting_weights()
            # A run that asks for less time than the one before it ends the round sooner.
            end = min(progress.round.end, max(seconds, progress.seconds))
            progress.round = replace(progress.round, end=end)
            student = copy.deepcopy(self._teacher.estimator)
            student.load_state_dict(self._saved_weights)
            self._saved_weights = {}
            if progress.seconds < end:
                self._train(student, progress.round)
            self._finish_round(student, progress.round.steps)

    def weights_of(self, trial: Trial) -> dict[str, Tensor]:
        """A student's weights, by their names in the reference's estimator."""
        return self._workspace.student(self.progress.students.index(trial))

    def _passes(self, settings: Settings) -> int:
        return settings.applied_to(self._teacher.dims).passes

    def _passes_to_beat(self) -> int:
        """Those of the fastest flow that meets the budget without training."""
        return (fastest_within(self._untrained.values(), self._budget) or self._teacher.dims).passes

    @cached_property
    def _tuner(self) -> TimeTuner:
        examples = Examples(self._material, self._teacher.dims, np.random.default_rng(0))
        drawn = [examples.draw(TUNING_FRAMES) for _ in range(TUNING_ROWS[self._device.type])]
        return TimeTuner(self._teacher, self._solver, make_batch(self._teacher, drawn, streaming=True))

    def _measure_untrained(self, settings: Settings) -> Trial:
        if settings not in self._untrained:
            self._untrained[settings] = self.judge.measure(self._teacher.estimator, settings, self._budget)
        return self._untrained[settings]

    def _next_round(self, seconds: float) -> Round | None:
        """None if no student could be faster than what is known to meet the budget."""
        most_steps = self._passes_to_beat() - 1
        if most_steps < 1:
            return None
        round = next_round(self.progress.students, self._budget, self.progress.seconds, seconds)
        return replace(round, steps=min(round.steps, most_steps))

    def _starting_weights(self) -> dict[str, Tensor]:
        """Those of the latest student that did not diverge, or else the teacher's."""
        for trial in reversed(self.progress.students):
            if not trial.has_diverged:
                return self.weights_of(trial)
        return self._teacher.estimator.state_dict()

    def _train(self, student: Estimator, round: Round) -> None:
        progress = self.progress
        dims = student_settings(round.steps).applied_to(self._teacher.dims)
        trainer = Trainer(
            self._teacher, student, dims, self._solver, self._material, self._max_frames, progress.updates
        )
        length = round.end - round.start
        caution = RATE_AFTER_DIVERGING ** sum(trial.has_diverged for trial in progress.students)
        saved = told = progress.seconds
        before = replace(progress)
        distances = []
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        with (
            step(f"Distilling to {round.steps} step(s), for {length / 60:.1f} minutes"),
            bar(None, "Distilling", total=length, initial=progress.seconds - round.start, bar_format=BAR) as shown,
        ):
            while progress.seconds < round.end:
                began = time.monotonic()
                distances.append(trainer.update(caution * (round.end - progress.seconds) / length))
                took = time.monotonic() - began
                progress.seconds += took
                progress.updates += 1
                shown.set_postfix_str(f"{distances[-1]:.2f} dB", refresh=False)
                shown.update(min(took, length - shown.n))
                if progress.seconds - saved >= min(SAVE_EVERY_S, length / LINES_PER_ROUND):
                    self._workspace.save_progress(progress, student.state_dict())
                    saved = progress.seconds
                if shown.disable and progress.seconds - told >= length / LINES_PER_ROUND:
                    log.info("Update %d: %.2f dB from the teacher.", progress.updates, fmean(distances))
                    told = progress.seconds
                    distances.clear()
        pace = 60 * (progress.updates - before.updates) / (progress.seconds - before.seconds)
        log.info("Trained at %.0f updates a minute, of %d frames%s.", pace, trainer.frames, _peak_memory(self._device))

    def _finish_round(self, student: Estimator, steps: int) -> None:
        progress = self.progress
        trial = self.judge.measure(student, student_settings(steps))
        has_improved = trial.distance_db < self._measure_untrained(Settings(steps)).distance_db
        trial = replace(trial, trained_seconds=progress.seconds, has_diverged=not has_improved)
        log.info("%s: %s of a take, %s.", trial.name, f"{trial.share:.2f}", trial.fault(self._budget) or "within")
        if has_improved:
            self._workspace.save_student(len(progress.students), student.state_dict())
        progress.students.append(trial)
        progress.round = None
        self._workspace.save_progress(progress, {})


def _peak_memory(device: torch.device) -> str:
    if device.type != "cuda":
        return ""
    return f", in at most {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB of the GPU's memory"


def _product_type(contents: Contents, device: torch.device) -> torch.dtype:
    """fp16 is eight times as exact as bf16, so it is taken wherever the flow's activations fit it."""
    if device.type == "cpu":
        return torch.float32
    if contents.cases.peaks.within("flow").largest("in", "out") <= FP16.safe_peak:
        return torch.float16
    if torch.cuda.get_device_capability(device) >= FIRST_WITH_BF16:
        return torch.bfloat16
    return torch.float32
