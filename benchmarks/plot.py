"""Draw traffic.json and results.json into docs/images/. Needs matplotlib."""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

HERE = Path(__file__).parent
IMAGES = HERE.parent / "docs" / "images"
OUR_COLOUR = "#1f6fb2"
OTHERS_COLOUR = "#a8a8a8"
# Fixed, so that a bar of one length means the same in both rows.
MARGINS = {"left": 0.3, "right": 0.98, "top": 0.85, "bottom": 0.24, "wspace": 0.55}

THROUGHPUT = "seconds of audio a second"
FIRST_AUDIO = "first audio for one client, ms"
# For each bar, its key in the headline of traffic.json.
MEASURED = {
    THROUGHPUT: {
        "16 streams, known voices": "known_16_x",
        "16 streams, new recordings": "recorded_16_x",
        "64 streams, known voices": "known_64_x",
    },
    FIRST_AUDIO: {"known voice": "known_1_first_audio_ms", "new recording": "recorded_1_first_audio_ms"},
}
# docs/benchmarks.md names the source of each.
PUBLISHED = {
    THROUGHPUT: {"sglang-omni, 16 streams, H200": 110, "faster-cosyvoice, 16 offline, Hopper": 90},
    FIRST_AUDIO: {"sglang-omni": 122, "faster-cosyvoice": 73, "vllm-omni": 248},
}
FIXED_PANELS = {"audio_per_s": "seconds of audio a second", "first_audio_p95_ms": "first audio at p95, ms"}


def draw_traffic(results: dict[str, Any]) -> Figure:
    """Others' figures get a row of their own: they come from other weights, machines and clients."""
    figure = plt.figure(figsize=(9, 4))
    our_row, others_row = figure.subfigures(2, 1)
    _heading(our_row, f"cosyexport on one {results['machine']['device']}: random weights of full size, in process")
    _heading(others_row, "Published by others, and not run here: the released weights, over HTTP")
    panels = [row.subplots(1, 2, gridspec_kw=MARGINS) for row in (our_row, others_row)]
    for ours, others, quantity in zip(*panels, MEASURED, strict=True):
        others.sharex(ours)
        _bars(ours, {label: results["headline"][key] for label, key in MEASURED[quantity].items()}, OUR_COLOUR)
        _bars(others, PUBLISHED[quantity], OTHERS_COLOUR)
        others.set_xlabel(quantity)
    return figure


def _bars(panel: Axes, values: dict[str, float], colour: str) -> None:
    panel.bar_label(panel.barh(list(values), list(values.values()), height=0.7, color=colour), fmt="%.0f", padding=3)
    panel.set_ylim(2.5, -0.5)
    panel.margins(x=0.12)
    panel.tick_params(left=False)
    panel.spines[["top", "right"]].set_visible(False)


def _heading(row: SubFigure, text: str) -> None:
    row.suptitle(text, x=0.01, horizontalalignment="left", fontsize=10, fontweight="bold")


def draw_fixed(results: dict[str, Any]) -> Figure:
    figure, panels = plt.subplots(1, len(FIXED_PANELS), figsize=(9, 3.2), layout="constrained")
    for panel, (field, title) in zip(panels, FIXED_PANELS.items(), strict=True):
        for mode in ("streaming", "offline"):
            loads = {load["concurrency"]: load[field] for load in results["loads"] if load["mode"] == mode}
            panel.plot(list(loads), list(loads.values()), marker="o", label=mode)
        panel.set(title=title, xlabel="requests at once", xticks=list(loads), ylim=0)
        panel.grid(alpha=0.3)
    panels[0].legend(title=results["machine"]["device"])
    return figure


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    for source, draw, image in (("traffic", draw_traffic, "traffic"), ("results", draw_fixed, "benchmark")):
        results = json.loads((HERE / f"{source}.json").read_text(encoding="utf-8"))
        draw(results).savefig(IMAGES / f"{image}.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
