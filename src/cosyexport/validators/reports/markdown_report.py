"""A report as Markdown, short enough for a CI job's summary."""

from __future__ import annotations

from collections.abc import Mapping

from cosyexport.tables import markdown_table, markdown_text, printable
from cosyexport.validators.reports.report import COLUMNS, REPLAY, Report, reasons, table_rows


def render_markdown(report: Report, model: str, provenance: Mapping[str, str] | None = None) -> str:
    sections = [
        f"## Parity of {markdown_text(model)}: {'pass' if report.passed else 'FAIL'}",
        markdown_text(", ".join(f"{network}: {files}" for network, files in (provenance or {}).items())),
        *(markdown_text(f"Ran with {backend['library']} on {backend['device']}.") for backend in report.backends),
        markdown_table(COLUMNS, table_rows(report)),
        "\n".join(f"- {markdown_text(line)}" for line in (*reasons(report), *report.notes, *report.explanations)),
        REPLAY if report.replays else "",
        *(f"    {printable(command)}" for command in report.replays),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
