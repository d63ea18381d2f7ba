"""The talker's thread: at every step it admits waiting turns and retires finished ones."""

from __future__ import annotations

from collections import deque

from cosyexport.errors import SynthesisError
from cosyexport.runtime.cuda_graphs import release_cached_memory
from cosyexport.runtime.talker.decode_batch import Lane, Step, TalkerEngine
from cosyexport.runtime.talker.sampling import NOT_FINITE, Stops
from cosyexport.runtime.talker.sequence import Memory, Turn
from cosyexport.runtime.worker import Worker, request_error

STEPS_AHEAD = 2  # queued on a GPU before the host reads a token, so that it never waits for the host
WARM_PROMPTS = 12, 100, 200, 400, 520, 600, 700, 900  # positions
INVARIANT_CONTEXTS = (1024, 2048)  # a longer sequence shares its lane with fewer others


class TalkerWorker(Worker[Turn]):
    def __init__(self, engine: TalkerEngine, batch_invariant: bool) -> None:
        super().__init__("talker", engine.device, urgent=True)
        self.engine, self._batch_invariant = engine, batch_invariant
        self._lanes: dict[int | None, Lane] = {}  # by their fixed context, or by seat where each has one row
        self._seated: dict[Turn, Lane] = {}
        self._running: deque[Step] = deque()
        self._ahead = STEPS_AHEAD if engine.runner.capturable else 0

    def advance(self) -> None:
        self._drop_finished()
        for turn in self.jobs:
            if turn not in self._seated:
                self._admit(turn)
        busy = [lane for lane in self._lanes.values() if any(t.launched < t.max_tokens for t in lane.turns)]
        self._running.extend(lane.launch() for lane in busy)
        while len(self._running) > self._ahead * len(busy):
            for turn, token in self._running.popleft().results():
                self._deliver(turn, token)
        self._drop_finished()

    def warm_up(self) -> None:
        """From another thread: record the usual prefills, and a step of each batch size at the usual contexts."""
        spec = self.engine.spec
        rows, room = spec.longest("rows"), spec.longest("context") - spec.longest("rows") - STEPS_AHEAD - 2
        for length in WARM_PROMPTS:
            steps = [rows + STEPS_AHEAD + 1 - row for row in range(rows)]  # they end one by one
            turns = [Turn(Memory((0,), 1.0, length + n), [0] * max(2, min(length, room)), n, n) for n in steps]
            self.submit(*turns)
            for turn in turns:
                turn.read(turn.max_tokens + 1)
            release_cached_memory()

    def abandon(self, error: Exception) -> None:
        for lane in self._lanes.values():
            lane.turns.clear()
        self._seated.clear()
        self._running.clear()
        super().abandon(error)

    def _admit(self, turn: Turn) -> None:
        try:
            lane = self._lane_for(turn)
            if len(lane.turns) < lane.max_rows:
                lane.admit(turn)
                self._seated[turn] = lane
        except Exception as error:
            turn.fail(request_error(error))

    def _lane_for(self, turn: Turn) -> Lane:
        """In batch-invariant mode, the lane and so the shape of every step follow from the sequence alone."""
        spec, context = self.engine.spec, None
        rows = spec.longest("rows")
        if self._batch_invariant and not self.engine.rows_are_alike:
            return self._lane_alone(rows)
        if self._batch_invariant:
            usual, long = INVARIANT_CONTEXTS
            wanted = min(max(turn.memory.capacity, usual), spec.longest("context"))
            context = spec.padded(rows=1, new=1, context=wanted)["context"]
            rows = max(1, min(rows, rows * long // context))
        if context not in self._lanes:
            self._lanes[context] = Lane(self.engine, rows, context)
        return self._lanes[context]

    def _lane_alone(self, count: int) -> Lane:
        """A free one of `count` lanes that have one row each, or a taken one if none is free."""
        seat = next((n for n in range(count) if n not in self._lanes or not self._lanes[n].turns), 0)
        if seat not in self._lanes:
            self._lanes[seat] = Lane(self.engine, 1)
        return self._lanes[seat]

    def _deliver(self, turn: Turn, token: int) -> None:
        if turn.over:
            return  # a step that ran ahead of its end
        if token == NOT_FINITE:
            rung = self.engine.runner.rung.name
            turn.fail(SynthesisError(f"The talker ({rung}) gave NaN or infinity. Export the bundle with --fp32."))
            return
        turn.stopped = token >= self.engine.dims.speech_tokens
        if not turn.stopped:
            turn.memory.spoken.append(token)
            turn.add(token)
        if turn.stopped or len(turn.tokens) == turn.max_tokens:
            self._hand_back(turn)

    def _hand_back(self, turn: Turn) -> None:
        """A turn that waits for more text keeps its cache, but not its row."""
        fed = turn.start + len(turn.tokens) + turn.stopped
        self._seated.pop(turn).retire(turn, keep=fed if turn.stops == Stops.FILL else 0)
        if not turn.stopped:
            turn.memory.unseen = [self.engine.dims.text_vocab + turn.tokens[-1]]
        turn.finish()

    def _drop_finished(self) -> None:
        finished = {turn for turn in self.jobs if turn.over}  # another thread may cancel one at any moment
        for turn in finished & self._seated.keys():
            self._seated.pop(turn).retire(turn)
        if finished:
            self.jobs = [turn for turn in self.jobs if turn not in finished]
