"""One graph on one back end: its plan, its verdict, and whether they are still current."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from cosyexport.artifacts.contents import EMBEDDINGS, Contents, graph_file
from cosyexport.engines.backend import PLAIN, Backend, BackendRunner, RunOptions
from cosyexport.engines.runner import Runner
from cosyexport.engines.scratch import Scratch
from cosyexport.errors import CosyExportError
from cosyexport.exporters.onnx.graphs import export_graph, usable_rungs
from cosyexport.files import sha256_of
from cosyexport.profiles.rungs import Rung
from cosyexport.profiles.spec import GraphSpec
from cosyexport.progress import step
from cosyexport.validators.checks import Check
from cosyexport.validators.reports.report import check_from_json


@dataclass(frozen=True)
class Record:
    """`engines/<key>/<graph>.json`. It speaks only of exactly these hashes, on this device and library."""

    graph: str
    rung: str
    device: str
    library: str
    graph_sha256: str
    profile_sha256: str = ""
    plan: str | None = None
    plan_sha256: str | None = None
    cases_sha256: str | None = None
    passed: bool | None = None
    stepped_down: list[str] = field(default_factory=list)  # why each faster rung was left
    generic_kernels: bool = False  # those compiled for each shape failed, so the plan runs without them
    checks: list[Check] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def read_record(contents: Contents, name: str) -> Record | None:
    if not contents.bundle.has(name):
        return None
    data = contents.bundle.read_json(name)
    try:
        return Record(**{**data, "checks": [check_from_json(check) for check in data["checks"]]})
    except (TypeError, KeyError):
        return None  # not ours to trust: the graph is verified again


def export_rung(contents: Contents, name: str, rung: Rung) -> None:
    spec = contents.specs[name]
    if not contents.graph_files(spec, rung):
        with step(f"Exporting the {name} graph in {rung.name}"), contents.bundle.adding() as scratch:
            export_graph(contents.reference(), spec, rung, contents.cases.peaks, scratch / graph_file(spec, rung))


def ladder_of(contents: Contents, spec: GraphSpec) -> tuple[Rung, ...]:
    return usable_rungs(spec, contents.options.precision, contents.cases.peaks)


class Slot:
    def __init__(self, contents: Contents, backend: Backend, name: str) -> None:
        self.contents, self.backend, self.spec = contents, backend, contents.specs[name]
        self._bundle, self._folder = contents.bundle, f"engines/{backend.key}"
        self.record_file = f"{self._folder}/{name}.json"

    def ladder(self) -> list[Rung]:
        """Split products help only an engine that rounds to TF32."""
        first, *others = ladder_of(self.contents, self.spec)
        return [
            first,
            *(rung for rung in others if self.backend.offers(rung) and (self.backend.rounds_to_tf32 or not rung.split)),
        ]

    def recorded(self) -> Record | None:
        """The record, if it is of this device and library and of a rung that this graph has."""
        record = read_record(self.contents, self.record_file)
        if record is None or (record.device, record.library) != (self.backend.device_name, self.backend.library):
            return None
        return record if record.graph == self.spec.name and record.rung in [r.name for r in self.spec.ladder] else None

    def built(self) -> Record | None:
        """The record, if what it describes is still what would run."""
        if (record := self.recorded()) is None:
            return None
        fresh = self._fresh(self.spec.rung(record.rung))
        if (record.graph_sha256, record.profile_sha256) != (fresh.graph_sha256, fresh.profile_sha256):
            return None
        plan = f"{self._folder}/{record.plan}"
        if record.plan and not (self._bundle.has(plan) and self._bundle.sha256(plan) == record.plan_sha256):
            return None
        return record

    def verdict(self) -> Record | None:
        """The record, if it also holds a verdict on the bundle's present cases."""
        record = self.built()
        if record and {check.case for check in record.checks if check.status == "fail"} & {"load", "run"}:
            return None  # the back end gave up, which may not happen again
        return record if record and record.passed is not None and record.cases_sha256 == self._cases_hash() else None

    def build(self, rung: Rung, stepped_down: list[str]) -> Record:
        """Export the rung if the bundle lacks it, and build its plan unless that is up to date."""
        export_rung(self.contents, self.spec.name, rung)
        if (record := self.built()) and record.rung == rung.name and self._plan_is_whole(record):
            return record
        record = replace(self._fresh(rung), stepped_down=stepped_down)
        outdated = [
            name for name in self._bundle.listed(self._folder) if Path(name).name.startswith(f"{self.spec.name}.")
        ]
        with self._bundle.adding() as scratch:
            (scratch / self._folder).mkdir(parents=True)
            plan = scratch / self._folder / f"{self.spec.name}.{rung.name}.plan"
            if self.backend.build(self.spec, self.contents.graph(self.spec, rung), plan) == plan:
                record = replace(record, plan=plan.name, plan_sha256=sha256_of(plan))
            _write(scratch / self.record_file, record)
        if outdated := set(outdated) - {self.record_file, f"{self._folder}/{record.plan}"}:  # type: ignore[assignment]
            self._bundle.remove(outdated)
        return record

    def open(self, record: Record, options: RunOptions = PLAIN) -> BackendRunner:
        rung = self.spec.rung(record.rung)
        if record.plan is None:
            return self.backend.open(self.spec, rung, self.contents.graph(self.spec, rung))
        plan = self._bundle.path(name := f"{self._folder}/{record.plan}")
        if self._bundle.sha256(name) != record.plan_sha256:
            raise CosyExportError(f"{plan} was built anew by another process in the meantime. Try again.")
        kernels = self._bundle.path(self._kernels(record)) if self._bundle.has(self._kernels(record)) else None
        spec = replace(self.spec, specialized=self.spec.specialized and not record.generic_kernels)
        return self.backend.open(spec, rung, plan, replace(options, kernel_cache=kernels))

    def judge(self, record: Record, checks: list[Check], kernels: bytes | None = None) -> Record:
        passed = bool(checks) and all(check.status == "pass" for check in checks)
        record = replace(record, checks=checks, passed=passed, cases_sha256=self._cases_hash())
        with self._bundle.adding() as scratch:
            _write(scratch / self.record_file, record)
            if kernels and passed:
                (scratch / self._kernels(record)).write_bytes(kernels)
        return record

    def unbuilt(self, rung: Rung, stepped_down: list[str]) -> Record:
        return replace(self._fresh(rung), stepped_down=stepped_down)

    def _fresh(self, rung: Rung) -> Record:
        graph = self.contents.digest(self.contents.graph_files(self.spec, rung))
        return Record(
            self.spec.name, rung.name, self.backend.device_name, self.backend.library, graph, self.spec.profile_hash
        )

    def _plan_is_whole(self, record: Record) -> bool:
        plan = f"{self._folder}/{record.plan}"
        return bool(record.plan) and (self._bundle.is_deferred(plan) or self._bundle.is_intact(plan))

    def _kernels(self, record: Record) -> str:
        return f"{self._folder}/{record.graph}.{record.rung}.kernels"

    def _cases_hash(self) -> str:
        return self.contents.digest([f"cases/{self.spec.name}.safetensors", EMBEDDINGS])


def _write(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record.to_json(), indent=1) + "\n", encoding="utf-8")


def open_graphs(contents: Contents, backend: Backend, records: Mapping[str, Record]) -> dict[str, Runner]:
    shared = Scratch()  # all but the talker take turns on one stream
    return {
        name: Slot(contents, backend, name).open(record, RunOptions(None, None if name == "talker" else shared, True))
        for name, record in records.items()
    }
