"""The graphs together. Errors that add up over the steps make the graph to blame step down."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from cosyexport.artifacts.contents import cases_file
from cosyexport.artifacts.fused import Fused
from cosyexport.artifacts.kinds.graph import Graph
from cosyexport.artifacts.settle import OnBackend, Unavailable, settle
from cosyexport.artifacts.verdict import Candidate, Fingerprint, Verdict
from cosyexport.engines.backend import RunOptions
from cosyexport.engines.runner import Runner, own_stream
from cosyexport.engines.scratch import Scratch
from cosyexport.progress import step
from cosyexport.runtime.pipeline import Pipeline
from cosyexport.runtime.talker.model import TalkerModel
from cosyexport.runtime.talker.remote import RemoteTalker
from cosyexport.runtime.talker.sampling import sample
from cosyexport.validators.cases.store import PIPELINE
from cosyexport.validators.checks import Check, Outcome
from cosyexport.validators.compare.end_to_end import check_pipeline


def open_pipeline(
    graphs: Sequence[Graph],
    fused: Sequence[Fused] = (),
    remote: RemoteTalker | None = None,
    batch_invariant: bool = False,
    rows_are_alike: bool = True,
    cache_gb: float | None = None,
) -> Pipeline:
    """The runtime on settled graphs. The engine of one that fused kernels replace is not opened."""
    contents = graphs[0].contents
    replaced = {name: runner for kernels in fused for name, runner in kernels.runners.items()}
    scratch: dict[str, Scratch] = defaultdict(Scratch)  # a stage's graphs share one stream
    runners = {graph.name: replaced.get(graph.name) or _open(graph, scratch[graph.spec.stage]) for graph in graphs}
    if remote is not None:
        return Pipeline(contents.dims, runners, remote, batch_invariant, cache_gb)
    embeddings = contents.embeddings(runners["talker"].device)
    sampler = next((kernels.sampler for kernels in fused if kernels.sampler), sample)
    talker = TalkerModel(contents.dims.talker, runners["talker"], embeddings, sampler, rows_are_alike=rows_are_alike)
    return Pipeline(contents.dims, runners, talker, batch_invariant, cache_gb)


def _open(graph: Graph, scratch: Scratch) -> Runner:
    verdict = graph.recorded()
    assert verdict is not None
    return graph.open(verdict, RunOptions(scratch=scratch, captured=True))


@dataclass(frozen=True, kw_only=True)
class _WithSaferGraph(Candidate):
    graph: Graph
    blamed: Verdict  # the graph's own, with the pipeline's failure for its checks


class WholePipeline(OnBackend):
    def __init__(self, graphs: Sequence[Graph]) -> None:
        super().__init__(graphs[0].contents, graphs[0].backend, PIPELINE)
        self.needs = self.graphs = graphs
        self.gigabytes = sum(g.spec.memory.gigabytes(self.contents.gigabytes(g.spec.weights)) for g in graphs)

    def why_not(self) -> str | None:
        return None if all((verdict := g.current()) and verdict.passed for g in self.graphs) else "A graph failed."

    def fingerprint(self, candidate: Candidate) -> Fingerprint:
        verdicts = filter(None, (graph.recorded() for graph in self.graphs))
        parts = {verdict.graph: (verdict.graph_sha256, verdict.plan_sha256) for verdict in verdicts}
        return Fingerprint(
            device=self.backend.device_name,
            library=self.backend.library,
            graph_sha256=hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest(),
            cases_sha256=self.contents.bundle.sha256(cases_file(self.name)),
        )

    def candidates(self, failed: Verdict | None) -> list[Candidate]:
        precision = self.contents.options.precision
        if failed is None:
            return [Candidate(rung=precision)]
        failure = failed.failures[0]
        for graph in self.graphs:
            if failure.output in graph.spec.blamed_for and (own := graph.current()) and own.passed:
                blamed = replace(own, checks=[replace(failure, case=f"whole pipeline, {failure.case}")])
                if graph.candidates(blamed):
                    return [_WithSaferGraph(rung=precision, graph=graph, blamed=blamed)]
        return []

    def build(self, candidate: Candidate) -> None:
        if isinstance(candidate, _WithSaferGraph) and not settle(candidate.graph, candidate.blamed).passed:
            raise Unavailable(f"No safer rung of the {candidate.graph.name} graph passes.")

    def check(self, candidate: Candidate, is_last: bool, outputs: Sequence[str] | None = None) -> Outcome:
        with step(f"Verifying the whole pipeline with {self.backend}"), own_stream(self.backend.device):
            with closing(open_pipeline(self.graphs)) as pipeline:
                tf32 = self.backend.rounds_to_tf32
                outcome = check_pipeline(pipeline, self.contents.cases, self.backend_name, tf32, outputs)
            return replace(outcome, checks=[self._excused(c) if c.is_near_miss else c for c in outcome.checks])

    def _excused(self, check: Check) -> Check:
        """Allow for the reference's own error, if the graph to blame has no safer rung."""
        graph = next(graph for graph in self.graphs if check.output in graph.spec.blamed_for)
        if (errors := graph.reference_errors(graph.spec.rung(check.precision))) is None:
            return check
        utterances = self.contents.cases.samples(PIPELINE)
        checked = utterances[:1] if check.case == "alone" else utterances
        return check.allowing_for(errors.of_utterances(checked, check.output))
