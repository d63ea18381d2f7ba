"""The talker's thread: it admits waiting generations, steps the decode batch and retires what has finished."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable

from cosyexport.engines.kernels.talker.packing import PackedTalker
from cosyexport.errors import SynthesisError
from cosyexport.runtime.cuda_graphs import release_cached_memory
from cosyexport.runtime.talker.batch import STEP_POSITIONS, STEPS_AHEAD, Batch, Step
from cosyexport.runtime.talker.model import TalkerModel
from cosyexport.runtime.talker.packed_batch import PackedBatch, rows_with_room
from cosyexport.runtime.talker.padded_batch import PaddedBatch
from cosyexport.runtime.talker.prefix_cache import PrefixCache
from cosyexport.runtime.talker.sampling import NOT_FINITE, Stops
from cosyexport.runtime.talker.sequence import Generation, Sequence
from cosyexport.runtime.talker.waiting_line import WaitingLine, is_pressing
from cosyexport.runtime.worker import Worker

WARM_PROMPTS = 12, 100, 200, 400, 520, 600, 700, 900  # positions
INVARIANT_CONTEXTS = (1024, 2048)  # a longer sequence shares its padded batch with fewer others
PATIENCE_S = 0.04  # how long a reader whose audio is due may be kept waiting for a fuller batch
PAUSE_S = 0.001


class TalkerScheduler(Worker[Generation]):
    """Continuous batching. `backlog` counts the requests that are waiting for the flow, which shares the GPU."""

    def __init__(
        self,
        model: TalkerModel,
        batch_invariant: bool,
        backlog: Callable[[], int] = lambda: 0,
        free_memory: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__("talker", model.device, free_memory, urgent=True)
        self.model = model
        self.prefixes = PrefixCache()
        self._batch_invariant = batch_invariant
        self._backlog = backlog
        self._line = WaitingLine()
        self._batches: dict[int | None, Batch] = {}  # several only where `_batch_for` keeps sequences apart
        self._admitted: dict[Generation, Batch] = {}
        self._in_flight: deque[Step] = deque()
        self._is_speech = range(model.dims.speech_tokens).__contains__
        self._ahead = STEPS_AHEAD if model.runner.capturable else 0

    @property
    def max_rows(self) -> int:
        """How many generations one step can hold."""
        if isinstance(self.model.runner, PackedTalker):
            return rows_with_room(self.model)
        return self.model.spec.longest("rows")

    def advance(self) -> None:
        self._drop_finished()
        busy: list[Batch] = []
        if self._worth_a_step():
            self._admit_waiting()
            busy = [batch for batch in self._batches.values() if _has_work(batch)]
            self._in_flight.extend(batch.launch() for batch in busy)
        elif not self._in_flight:
            self.pause(PAUSE_S)
        while self._in_flight and self._steps_behind_oldest() >= self._ahead * len(busy):
            for generation, tokens in self._in_flight.popleft().results():
                self._deliver(generation, tokens)
        self._drop_finished()

    def warm_up(self) -> None:
        """From another thread: capture the usual prefills, and a step of each batch size at the usual contexts."""
        if isinstance(self.model.runner, PackedTalker):
            runner = self.model.runner
            self.call(lambda: self._packed_batch(runner).warm_up()).result()
            return
        rows = self.model.spec.longest("rows")
        steps = [rows + STEPS_AHEAD + 1 + row for row in range(rows)]  # all meet in the batch, and end one by one
        for length in WARM_PROMPTS:
            prompt = [0] * max(2, min(length, self.model.spec.longest("context") - max(steps) - 1))
            generations = [Generation(Sequence((0,), 1.0, len(prompt) + n), prompt, n, n) for n in steps]
            self.submit(*generations)
            for generation in generations:
                generation.read(generation.max_tokens + 1)
            release_cached_memory()

    def abandon(self, error: Exception) -> None:
        for generation, batch in reversed(self._admitted.items()):
            batch.retire(generation)
        self._admitted.clear()
        self._in_flight.clear()
        super().abandon(error)

    def _steps_behind_oldest(self) -> int:
        """How many steps keep the GPU busy while the host waits for the oldest launch, and hands its tokens out."""
        return sum(step.count for step in self._in_flight) - self._in_flight[0].count

    def _worth_a_step(self) -> bool:
        """Whether to step now. One row holds up the flow as long as many do, so a thin step waits if it can."""
        if not any(each.is_awaited for each in self.jobs) and any(map(_is_in_first_chunk, self.jobs)):
            return False
        if len(self.jobs) >= self._backlog():
            return True
        now = time.monotonic()
        return any(each.awaited_since + PATIENCE_S <= now and is_pressing(each, now) for each in self.jobs)

    def _admit_waiting(self) -> None:
        """Admit them in the line's order, but only so many that the decoding rows are not held up."""
        if len(self.jobs) == len(self._admitted):
            return
        room = STEP_POSITIONS - len(self._admitted)
        waiting = [generation for generation in self.jobs if generation not in self._admitted]
        for generation in self._line.ordered(waiting, time.monotonic()):
            if room <= 0:
                return
            try:
                room -= self._admit(generation)
            except Exception as error:
                self.retry_or_fail(generation, error)

    def _admit(self, generation: Generation) -> int:
        """Give a generation a row, if one is free. Returns how many positions that adds to the prefill."""
        sequence = generation.sequence
        batch = self._batch_for(generation)
        if not self._line.has_row_for(generation, batch, time.monotonic()):
            return 0
        if sequence.cache is None:
            sequence.cache = self.prefixes.get(sequence.prefix)
            if sequence.cache is not None:
                sequence.uncached = []
        positions = len(sequence.uncached) + len(generation.ids)
        batch.admit(generation)
        self._admitted[generation] = batch
        self._line.admitted(generation)
        sequence.cache = None
        sequence.uncached = []
        return positions

    def _batch_for(self, generation: Generation) -> Batch:
        """Choose a generation's batch. In batch-invariant mode, its steps' shape follows from the sequence alone."""
        if isinstance(self.model.runner, PackedTalker):
            return self._packed_batch(self.model.runner)
        spec = self.model.spec
        rows = spec.longest("rows")
        if not self._batch_invariant:
            return self._padded_batch(None, rows)
        if not self.model.rows_are_alike:
            free = (n for n in range(rows) if n not in self._batches or not self._batches[n].generations)
            return self._padded_batch(next(free, 0), 1)
        usual, long = INVARIANT_CONTEXTS
        wanted = min(max(generation.sequence.capacity, usual), spec.longest("context"))
        context = spec.padded(rows=1, new=1, context=wanted)["context"]
        return self._padded_batch(context, max(1, min(rows, rows * long // context)), context)

    def _padded_batch(self, key: int | None, rows: int, context: int | None = None) -> Batch:
        if key not in self._batches:
            self._batches[key] = PaddedBatch(self.model, rows, context)
        return self._batches[key]

    def _packed_batch(self, runner: PackedTalker) -> PackedBatch:
        batch = self._batches.get(None)
        if not isinstance(batch, PackedBatch):
            batch = self._batches[None] = PackedBatch(self.model, runner, self._batch_invariant)
        return batch

    def _deliver(self, generation: Generation, tokens: list[int]) -> None:
        if generation.over:
            return  # steps that ran ahead of its end
        del tokens[generation.max_tokens - len(generation.tokens) :]
        spoken = list(itertools.takewhile(self._is_speech, tokens))
        generation.stopped = len(spoken) < len(tokens)
        if generation.stopped and tokens[len(spoken)] == NOT_FINITE:
            message = f"The talker ({self.model.runner.rung.name}) gave NaN or infinity. Export the bundle with --fp32."
            generation.fail(SynthesisError(message))
            return
        sequence = generation.sequence
        # Only now is it known that nothing in the prompt has spoilt the prefix for others.
        if not sequence.spoken and self.prefixes.wants(sequence.prefix):
            self.prefixes.put(sequence.prefix, self._admitted[generation].cache(generation, len(sequence.prefix)))
        sequence.spoken += spoken
        generation.add(spoken)
        if generation.stopped or len(generation.tokens) == generation.max_tokens:
            self._finish(generation)

    def _finish(self, generation: Generation) -> None:
        """End a generation. A sequence that waits for more text keeps its cache, but not its row."""
        sequence = generation.sequence
        batch = self._admitted[generation]
        if generation.stops == Stops.FILL:
            sequence.cache = batch.cache(generation, generation.start + len(generation.tokens) + generation.stopped)
            self._line.will_return(generation, time.monotonic())
        if not generation.stopped:
            sequence.uncached = [self.model.dims.text_vocab + generation.tokens[-1]]
        self._admitted.pop(generation).retire(generation)
        generation.finish()

    def _drop_finished(self) -> None:
        finished = {generation for generation in self.jobs if generation.over}  # any thread may cancel one
        for generation in finished & self._admitted.keys():
            self._admitted.pop(generation).retire(generation)
        if finished:
            self.jobs = [generation for generation in self.jobs if generation not in finished]


def _has_work(batch: Batch) -> bool:
    return any(generation.launched < generation.max_tokens for generation in batch.generations)


def _is_in_first_chunk(generation: Generation) -> bool:
    """Whether its reader is making the first audio for a listener, of the tokens that it has had."""
    playback = generation.sequence.playback
    return generation.has_been_read and playback.live and not playback.has_begun
