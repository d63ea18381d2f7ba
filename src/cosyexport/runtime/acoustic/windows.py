"""Which tokens the flow sees at a time. All counts here are speech tokens, from the end of the voice's prompt."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from cosyexport.checkpoint.config.dims import FlowDims
from cosyexport.errors import CosyExportError

OFFLINE_CONTEXT = 50  # of finished mel, which a window continues as it would a prompt
OFFLINE_OVERLAP = 25  # at a window's end, thrown away and made again with what follows them
FIRST_CHUNK = 25
LONGEST_SKIP = 100  # the scheduler expects no longer window after a first one
HEAD_START = 5  # the fewest tokens that are worth a chunk of their own
UNLIMITED = 2**40

Read = Callable[[int], list[int]]  # the next so many tokens; fewer at the end
HasTime = Callable[[float], bool]  # whether the listener can wait for so many times the speech that it has had


@dataclass(frozen=True)
class Window:
    """The flow makes the frames of tokens [start, end), and those of [keep_from, keep_to) are kept."""

    start: int
    keep_from: int
    keep_to: int
    end: int
    tokens: list[int]  # from `start`, with the encoder's look-ahead past `end`
    streaming: bool
    last: bool
    continued: bool = False  # whether the next window has the same start, and so can reuse this one
    is_head_start: bool = False


@dataclass(frozen=True)
class Chunking:
    left_context: int = 0  # all that fits the profile. Any other value is a window, which changes the mel
    first_chunk: int | None = None  # FIRST_CHUNK, with a head start where the planner offers one
    max_chunk: int = 100
    early_first_chunk: bool = False  # end it after exactly `first_chunk` tokens, not on the mask's next border


WHOLE = Chunking(0, UNLIMITED, UNLIMITED)  # the chunk mask, in as few windows as the profile allows


def never(times: float) -> bool:
    return False


class _TokenBuffer:
    """The tokens that later windows may still need."""

    def __init__(self, read: Read, lookahead: int) -> None:
        self._read = read
        self._lookahead = lookahead
        self._tokens: list[int] = []
        self._first = 0
        self.total = UNLIMITED  # until the end is seen

    def reach(self, end: int) -> int:
        """Read far enough to make the frames before `end`, and to know whether any follow. Returns `total`."""
        missing = end + max(self._lookahead, 1) - self._first - len(self._tokens)
        if missing > 0 and self.total == UNLIMITED:
            tokens = self._read(missing)
            self._tokens += tokens
            if len(tokens) < missing:
                self.total = self._first + len(self._tokens)
        return self.total

    def window(self, start: int, keep_from: int, keep_to: int, end: int, streaming: bool) -> Window:
        """Make a window, and forget the tokens before it."""
        del self._tokens[: start - self._first]
        self._first = start
        tokens = self._tokens[: end + self._lookahead - start]
        return Window(start, keep_from, keep_to, end, tokens, streaming, keep_to == self.total)


class Planner:
    """Divides one piece's tokens into windows, as they arrive."""

    def __init__(
        self, dims: FlowDims, max_frames: int, prompt_tokens: int, head_start: bool = False, vocoder_lookahead: int = 0
    ) -> None:
        """With a `head_start`, what lies before a border within the first chunk is made sooner. The mel is the same.

        One that ended within the `vocoder_lookahead` (frames) would give no audio, and only delay the first chunk.
        """
        self._head_start = head_start
        self._shortest_head_start = max(HEAD_START, vocoder_lookahead // dims.frames_per_token + 1)
        self._lookahead = dims.encoder.lookahead
        self._prompt = prompt_tokens
        self._chunk = dims.chunk_frames // dims.frames_per_token
        self._frames_per_token = dims.frames_per_token
        self._max_frames = max_frames
        self.room = max_frames // dims.frames_per_token - prompt_tokens

    def check_room(self, tokens: int = UNLIMITED) -> None:
        """Refuse a prompt that leaves room neither for all the `tokens` nor for one chunk at a time."""
        needed = min(tokens, self._chunk)
        if self.room < needed:
            prompt = self._prompt * self._frames_per_token
            new = needed * self._frames_per_token
            raise CosyExportError(
                f"The voice's prompt takes {prompt} of the flow's {self._max_frames} frames, which leaves no room "
                f"to speak. Use a shorter recording, or export the bundle with --max-frames {prompt + new} or more."
            )

    def offline(self, read: Read) -> Iterator[Window]:
        """Windows with full attention: one if the tokens fit, and overlapping ones if not."""
        buffer = _TokenBuffer(read, self._lookahead)
        done = 0
        context = min(OFFLINE_CONTEXT, self.room // 4)
        overlap = min(OFFLINE_OVERLAP, self.room // 4)
        while True:
            start = max(0, done - context)
            buffer.reach(start + self.room)
            if done == buffer.total:
                return
            end = min(start + self.room, buffer.total)
            keep_to = end if end == buffer.total else end - overlap
            yield buffer.window(start, done, keep_to, end, streaming=False)
            done = keep_to

    def streaming(self, read: Read, chunking: Chunking, has_time: HasTime = never) -> Iterator[Window]:
        """Windows under the chunk mask. They end on its borders, which count from the start of the prompt.

        Their size doubles. An exact stream of default chunks skips a size if it `has_time` for that.
        """
        buffer = _TokenBuffer(read, self._lookahead)
        is_exact = chunking.left_context == 0
        has_default_start = chunking.first_chunk is None and not chunking.early_first_chunk
        skip_to = min(chunking.max_chunk, LONGEST_SKIP) if is_exact and has_default_start else 0
        size = chunking.first_chunk or FIRST_CHUNK
        wanted = size if chunking.early_first_chunk else self._border_after(size - 1)
        start, end = self._span(0, wanted, chunking.left_context)
        done = self._border_after(self._shortest_head_start - 1)
        if self._head_start and has_default_start and done < end and buffer.reach(done) == UNLIMITED:
            yield replace(buffer.window(0, 0, done, done, streaming=True), continued=True, is_head_start=True)
        else:
            done = 0
        while True:
            buffer.reach(end)
            if is_exact:
                buffer.reach(min(wanted, self.room))
            if done == buffer.total:
                return
            if is_exact and buffer.total <= min(wanted, self.room):
                start, end = 0, buffer.total  # all of it fits after all
            end = min(end, buffer.total)
            window = buffer.window(start, done, end, end, streaming=True)
            done = end
            size = min(2 * size, chunking.max_chunk)
            wanted = self._border_after(done + size - 1)
            start, end = self._span(done, wanted, chunking.left_context)
            yield replace(window, continued=start == window.start and not window.last)
            if size < skip_to and has_time(skip_to / done):
                size = skip_to
                wanted = self._border_after(done + size - 1)
                start, end = self._span(done, wanted, chunking.left_context)

    def _span(self, done: int, wanted: int, left_context: int) -> tuple[int, int]:
        """Where the window starts and ends that continues after `done`, up to `wanted` if that fits."""
        if left_context:
            start = max(0, done - left_context)
            furthest = max(self._border_before(start + self.room), self._border_after(done))
            end = min(wanted, furthest)
            return max(start, end - self.room), end
        # The start moves in strides that depend on the position alone. Under the chunk mask a frame depends on where
        # its window starts and not on where it ends, so every choice of chunks gives the same mel.
        limit = self._border_before(self.room)
        stride = max(1, self.room // 4 // self._chunk) * self._chunk
        if done >= limit:
            limit += ((done - limit) // stride + 1) * stride
        return max(0, limit - self.room), min(wanted, limit)

    def _border_before(self, position: int) -> int:
        """The last border at or before `position`."""
        return position - (self._prompt + position) % self._chunk

    def _border_after(self, position: int) -> int:
        return self._border_before(position) + self._chunk
