"""The graphs together. Errors that add up over the steps make the graph to blame step down."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from cosyexport.artifacts.assembly import bundle_pipeline
from cosyexport.artifacts.contents import cases_file
from cosyexport.artifacts.kinds.graph import Engines, Graph
from cosyexport.artifacts.settle import Artifact, Unavailable, settle
from cosyexport.artifacts.verdict import Candidate, Fingerprint, Verdict
from cosyexport.engines.runner import own_stream
from cosyexport.progress import step
from cosyexport.validators.cases.store import PIPELINE
from cosyexport.validators.checks import Check, Outcome
from cosyexport.validators.compare.end_to_end import check_pipeline


@dataclass(frozen=True, kw_only=True)
class _WithSaferGraph(Candidate):
    graph: Graph
    blamed: Verdict  # the graph's own, with the pipeline's failure for its checks


class WholePipeline(Artifact):
    name = PIPELINE

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.needs = self.graphs = graphs
        self.contents = graphs[0].contents
        self.backend = graphs[0].backend
        self.backend_name = self.backend.name
        self.gigabytes = sum(g.spec.memory.gigabytes(self.contents.gigabytes(g.spec.weights)) for g in graphs)

    @property
    def verdict_file(self) -> str:
        return f"engines/{self.backend.key}/{self.name}.json"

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
            runners = Engines(self.graphs).beside({})
            with closing(bundle_pipeline(self.contents, runners)) as pipeline:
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
