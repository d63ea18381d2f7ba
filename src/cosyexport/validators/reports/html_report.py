"""A report as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from importlib.resources import files

import jinja2
from markupsafe import Markup

from cosyexport.bundle.manifest import Manifest
from cosyexport.checkpoint.config.dims import MelDims
from cosyexport.models.peaks import Peaks
from cosyexport.profiles.rungs import FP16, FP16_MAX
from cosyexport.tables import printable
from cosyexport.validators.cases.store import Sample
from cosyexport.validators.reports import charts, media
from cosyexport.validators.reports.report import REPLAY, Report, describe, reasons, summarize

TEMPLATE = files("cosyexport") / "data" / "parity.html.jinja"


def render_html(
    report: Report, manifest: Manifest, peaks: Mapping[str, Peaks], utterance: Sample | None, mel: MelDims
) -> str:
    """`peaks` has those of each graph that can run in fp16. `utterance` is the one that `report.audio` speaks."""
    environment = jinja2.Environment(
        autoescape=True, finalize=_text, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        report=report,
        manifest=manifest,
        counts=Counter(check.status for check in report.checks),
        summaries=sorted(summarize(report.checks), key=lambda row: ("fail", "pass", "not run").index(row[0].status)),
        reasons=reasons(report),
        scale=charts.error_scale(report.checks),
        backends=list(dict.fromkeys(check.backend for check in report.checks if check.tolerance)),
        length_charts=charts.length_charts(report.checks),
        headrooms={graph: charts.headrooms(own) for graph, own in peaks.items()},
        peak_scale=charts.LogScale(0, 6),
        utterance=utterance,
        mel=mel,
        describe=describe,
        media=media,
        FP16_MAX=FP16_MAX,
        SAFE_PEAK=FP16.safe_peak,
        REPLAY=REPLAY,
    )


def _text(value: object) -> object:
    return value if isinstance(value, Markup) else printable(str(value))
