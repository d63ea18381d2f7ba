"""The sequences that the talker decodes side by side, and their KV cache. All of it stays on the device."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import TalkerDims
from cosyexport.engines.runner import Runner, tensor_dtype
from cosyexport.profiles.graphs import cache_inputs
from cosyexport.runtime.cuda_graphs import CudaGraphs, upload
from cosyexport.runtime.talker.sampling import Sampler, sample
from cosyexport.runtime.talker.sequence import Turn

RESERVED_CONTEXT = 1024  # positions for each row; the cache grows beyond that when it must


class Embeddings:
    """The text table is large and little used, so it stays on the host."""

    def __init__(self, text: Tensor, speech: Tensor, device: torch.device) -> None:
        self._text, self._host_speech = text, speech.float().cpu()
        self.speech = self._host_speech.to(device)

    def __call__(self, ids: list[int]) -> Tensor:
        """Joint ids -> (len(ids), width) on the device."""
        index, vocab = torch.tensor(ids, dtype=torch.int64), len(self._text)
        rows = self._host_speech[(index - vocab).clamp_min(0)]
        rows[index < vocab] = self._text[index[index < vocab]].float()
        return upload(rows, torch.float32, self.speech.device)


class TalkerEngine:
    """The talker's graph with what goes round it."""

    def __init__(
        self,
        dims: TalkerDims,
        runner: Runner,
        embed: Embeddings,
        sampler: Sampler = sample,
        replay: bool = True,
        rows_are_alike: bool = True,
    ) -> None:
        self.dims, self.runner, self.embed, self.sampler = dims, runner, embed, sampler
        self.rows_are_alike = rows_are_alike  # whether a sequence gets the same bits in any row of a step
        self.spec, self.device = runner.spec, runner.device
        self.cache_dtype = tensor_dtype(self.spec.outputs[1], runner.rung)
        self.replay = CudaGraphs(replay and runner.capturable)

    def run(self, embeddings: Tensor, past: Tensor, last: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """cache: (2 * layers, rows, kv_heads, context, head_dim). Returns the logits and the new entries."""
        outputs = self.runner({"embeddings": embeddings, "past": past, "last": last, **cache_inputs(cache.unbind())})
        return outputs["logits"], outputs["entries"]

    def cache_shape(self, rows: int, context: int) -> tuple[int, ...]:
        return 2 * self.dims.layers, rows, self.dims.kv_heads, context, self.dims.head_dim

    def empty_cache(self, rows: int, context: int) -> Tensor:
        return torch.zeros(self.cache_shape(rows, context), dtype=self.cache_dtype, device=self.device)

    def prefill(self, cache: Tensor | None, embeddings: Tensor) -> Tensor:
        """One sequence's cache (2 * layers, kv_heads, length, head_dim), extended by `embeddings` (new, width)."""
        cache = self.empty_cache(1, 0)[:, 0] if cache is None else cache
        for start in range(0, len(embeddings), self.spec.longest("new")):
            part, past = embeddings[start : start + self.spec.longest("new")], cache.shape[2]
            sizes = self.spec.padded(rows=1, new=max(2, len(part)), context=past)  # one would be a decode step
            _, entries = self.replay(
                "prefill",
                self.run,
                torch.nn.functional.pad(part, (0, 0, 0, sizes["new"] - len(part)))[None],
                *upload([[past], [len(part) - 1]], torch.int32, self.device),
                torch.nn.functional.pad(cache, (0, 0, 0, sizes["context"] - past))[:, None],
            )
            cache = torch.cat([cache, entries[:, 0, :, : len(part)]], dim=2)
        return cache


@dataclass
class Step:
    """A decode step that may still be running."""

    turns: list[Turn | None]
    _tokens: Tensor
    _copied: torch.cuda.Event | None

    def results(self) -> list[tuple[Turn, int]]:
        if self._copied is not None:
            self._copied.synchronize()
        return [(turn, token) for turn, token in zip(self.turns, self._tokens.tolist(), strict=False) if turn]


class Lane:
    """With a fixed `context`, every step has one shape, so that no row's result can depend on the others."""

    def __init__(self, engine: TalkerEngine, max_rows: int, context: int | None = None) -> None:
        self.engine, self.max_rows, self._fixed_context = engine, max_rows, context
        self.turns: list[Turn] = []
        dims, device = engine.dims, engine.device
        rows = engine.spec.padded(rows=max_rows, new=1, context=1)["rows"]
        self._inputs = torch.zeros(rows, 1, dims.width, device=device)
        self._recent = torch.full((rows, dims.sampling.repeat_window), -1, device=device)
        self._settings = torch.zeros(rows, 5, device=device)
        self._last = torch.zeros(rows, dtype=torch.int32, device=device)
        # Each shape of the cache is a view of one block, which keeps the addresses in recorded steps valid.
        reserved = math.prod(engine.cache_shape(rows, context or RESERVED_CONTEXT))
        self._block = torch.empty(reserved, dtype=engine.cache_dtype, device=device)
        self._cache = self._view(0, 0)

    def admit(self, turn: Turn) -> None:
        """Prefill all but the last id. That one goes through the next step, with everyone else."""
        memory, row = turn.memory, len(self.turns)
        embeddings = self.engine.embed(memory.unseen + turn.ids)
        cache = self.engine.prefill(memory.cache, embeddings[:-1])
        memory.cache, memory.unseen, turn.start = None, [], cache.shape[2]
        self._resize([*self.turns, turn])
        self._cache[:, row].zero_()  # a masked position still spoils the sum if it holds NaN
        self._cache[:, row, :, : turn.start] = cache
        self._inputs[row] = embeddings[-1:]
        window = self._recent.shape[1]
        self._recent[row] = upload(([-1] * window + memory.spoken)[len(memory.spoken) :], torch.int64, cache.device)
        self.turns.append(turn)

    def retire(self, turn: Turn, keep: int = 0) -> None:
        """Free the turn's row. Its memory takes the first `keep` positions of the cache."""
        row, last = self.turns.index(turn), len(self.turns) - 1
        if keep:
            turn.memory.cache = self._cache[:, row, :, :keep].clone()
        if row != last:
            for rows in (self._cache.transpose(0, 1), self._inputs, self._recent):
                rows[row] = rows[last]
        self.turns[row] = self.turns[last]
        self.turns.pop()

    def launch(self) -> Step:
        """Start a step for every row, without waiting for the one before."""
        self._resize(self.turns)
        rows, engine = self._cache.shape[1], self.engine
        settings = [turn.settings() for turn in self.turns] + [(0.0,) * 5] * (rows - len(self.turns))
        self._settings[:rows].copy_(upload(settings, torch.float32, engine.device))
        name = "decode", self._block.data_ptr(), self._inputs.data_ptr(), self._cache.shape
        tokens, logits = engine.replay(name, self._decode)
        wanted = [turn if turn.launched < turn.max_tokens else None for turn in self.turns]
        for row, turn in enumerate(wanted):
            if turn is not None:
                self._after_launch(turn, row, logits)
        host = tokens.to("cpu", non_blocking=True)
        return Step(wanted, host, torch.cuda.current_stream().record_event() if tokens.is_cuda else None)

    def _after_launch(self, turn: Turn, row: int, logits: Tensor) -> None:
        if turn.forced is not None:
            turn.logits.append(logits[row].cpu().clone())
            self._inputs[row, 0] = self.engine.embed.speech[turn.forced[turn.launched]]
        turn.launched += 1

    def _decode(self) -> tuple[Tensor, Tensor]:
        engine, cache, rows = self.engine, self._cache, self._cache.shape[1]
        inputs, recent, settings = self._inputs[:rows], self._recent[:rows], self._settings[:rows]
        past = settings[:, 0].long()
        logits, entries = engine.run(inputs, past, self._last[:rows], cache)
        cache.scatter_(3, past.view(1, rows, 1, 1, 1).expand_as(entries), entries)
        tokens = engine.sampler(logits, settings[:, 1:], recent, engine.dims)
        recent.copy_(torch.cat([recent, tokens[:, None]], dim=1)[:, 1:])
        torch.index_select(engine.embed.speech, 0, tokens.clamp_min(0), out=inputs[:, 0])
        return tokens, logits

    def _resize(self, turns: list[Turn]) -> None:
        """Give the cache the shape that holds the next step of `turns`, keeping the rows in use."""
        longest = max(turn.start + turn.launched + 1 for turn in turns)
        rows, context = (self.max_rows, self._fixed_context) if self._fixed_context else (len(turns), longest)
        sizes = self.engine.spec.padded(rows=rows, new=1, context=context)
        shape = self.engine.cache_shape(sizes["rows"], sizes["context"])
        if shape == self._cache.shape:
            return
        kept = self._cache[:, : len(self.turns), :, : sizes["context"]].clone()
        if math.prod(shape) > len(self._block):
            self._block = self._block.new_empty(math.prod(shape))
        self._cache = self._view(sizes["rows"], sizes["context"]).zero_()
        self._cache[:, : kept.shape[1], :, : kept.shape[3]] = kept

    def _view(self, rows: int, context: int) -> Tensor:
        shape = self.engine.cache_shape(rows, context)
        return self._block[: math.prod(shape)].view(shape)
