"""The times of fewer steps: a student's, and those at which an untrained flow ends nearest to its usual end."""

from __future__ import annotations

from dataclasses import replace

from cosyexport.models.flow import Flow, time_grid
from cosyexport.optimization.batches import Batch, Solver
from cosyexport.optimization.trials import Settings

MOVES = 0.4, 0.2  # shares of the way to a neighbouring time
DIGITS = 4


def student_settings(steps: int) -> Settings:
    """Even steps without guidance. With the original's short first step, a student ends 3 to 8% further away."""
    return Settings(steps, times=tuple(round(step / steps, DIGITS) for step in range(steps)))


class TimeTuner:
    """Tunes the solver's times, one after another.

    Gradients would not do: the estimator sees sines of a thousand times the time.
    """

    def __init__(self, flow: Flow, solver: Solver, batch: Batch) -> None:
        self._flow = flow
        self._solver = solver
        self._batch = batch
        self._target = solver.mel(flow.estimator, flow.dims, batch)

    def tuned(self, settings: Settings) -> Settings:
        """The settings with better times, or as they are if none were found."""
        best = settings
        least_error = self._error(settings)
        for move in MOVES:
            for step in range(1, settings.steps):
                for neighbour in step - 1, step + 1:
                    moved = self._moved(best, step, neighbour, move)
                    error = self._error(moved)
                    if error < least_error:
                        best, least_error = moved, error
                        break
        return best

    def _moved(self, settings: Settings, step: int, neighbour: int, share: float) -> Settings:
        grid = time_grid(settings.applied_to(self._flow.dims)).tolist()
        grid[step] += share * (grid[neighbour] - grid[step])
        return replace(settings, times=tuple(round(time, DIGITS) for time in grid[:-1]))

    def _error(self, settings: Settings) -> float:
        mel = self._solver.mel(self._flow.estimator, settings.applied_to(self._flow.dims), self._batch)
        return float(self._batch.mean_error(mel, self._target))
