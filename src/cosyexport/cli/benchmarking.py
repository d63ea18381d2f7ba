"""`bench`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

import click

from cosyexport.cli.group import backend_options, main
from cosyexport.cli.speaking import check_combination
from cosyexport.errors import CosyExportError
from cosyexport.serving.settings import API_KEY_VARIABLE
from cosyexport.tables import columns

STAGES = {
    "talker_token": "talker, one token",
    "estimator_500": "estimator step, 500 frames",
    "estimator_3000": "estimator step, 3000 frames",
    "flow": "flow, one utterance",
    "vocoder_500": "vocoder, 500 frames",
    "utterance": "one utterance",
}
URL_ONLY = "voice", "model", "tokens"
BUNDLE_ONLY = "backend", "device", "baseline", "batch_invariant"


@main.command()
@click.argument("bundle", required=False)
@backend_options
@click.option("--concurrency", "-c", multiple=True, type=int, default=(1, 4, 8, 16), help="Give it once for each load.")
@click.option("--rounds", default=5, help="How often each measurement is repeated.")
@click.option("--baseline/--no-baseline", default=True, help="Time the PyTorch reference too.")
@click.option("--batch-invariant", is_flag=True, help="Measure what that mode costs.")
@click.option("--url", help=f"Load this server of OpenAI's speech API instead. Key: ${API_KEY_VARIABLE}.")
@click.option("--voice", help="With --url: one of the server's voices. [a recording, sent with each request]")
@click.option("--model", help="With --url: the model's name. [the first that the server lists]")
@click.option("--tokens", default=250, type=click.IntRange(0), help="With --url: speech tokens; 0 leaves it open.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the tables.")
def bench(as_json: bool, url: str | None, **given: Any) -> None:
    """Time each stage, first audio and throughput: a 4 s voice, 40 text tokens, 10 s of speech.

    With --url, BUNDLE is optional: its tokenizer cuts the text to the same 40 tokens.
    """
    check_combination(dict.fromkeys(URL_ONLY, "url"), {"url": BUNDLE_ONLY})
    if url is None and given["bundle"] is None:
        raise CosyExportError("There is nothing to time. Give BUNDLE, or a server with --url.")
    from cosyexport.benchmark.fixed import Bench, run_bench
    from cosyexport.serving.url_bench import UrlBench, run_url_bench

    options = {name: value for name, value in given.items() if name not in (URL_ONLY if url is None else BUNDLE_ONLY)}
    if url is None:
        results, lines = run_bench(Bench(**options)), _lines
    else:
        key = os.environ.get(API_KEY_VARIABLE) or None
        results, lines = run_url_bench(UrlBench(url, **options, api_key=key)), _url_lines
    click.echo(json.dumps(results, indent=1) if as_json else "\n".join(lines(results)))


def _url_lines(results: dict[str, Any]) -> Iterator[str]:
    yield f"{results['model']} at {results['url']}: {results['workload']['audio_s']:g} s in the median answer.\n"
    yield load_table(results["loads"])


def _lines(results: dict[str, Any]) -> Iterator[str]:
    machine, memory, voice = results["machine"], results["memory_gb"], results["new_voice"]
    yield f"{machine['device']}; " + ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    yield ", ".join(f"{graph} {rung}" for graph, rung in results["bundle"]["rungs"].items()) + "\n"
    stages = [_stage_row(label, results["stages"][name]) for name, label in STAGES.items() if name in results["stages"]]
    yield columns([("stage", "ms", "PyTorch ms", "faster by", "floor ms", "above floor"), *stages]) + "\n"
    yield load_table(results["loads"]) + "\n"
    gpu = f"{memory['gpu']:.1f} GB on the GPU, " if memory["gpu"] else ""
    yield f"Peak memory: {gpu}{memory['host']:.1f} GB on the host."
    yield f"Start: {results['start_s']['load']:.1f} s to load, {results['start_s']['warm_up']:.1f} s to warm up."
    caveat = "" if voice["representative"] else " (unrepresentative: a stand-in's prompt encoders are tiny)"
    yield f"A new voice: {voice['ms']:.0f} ms{caveat}."


def _stage_row(label: str, stage: dict[str, Any]) -> tuple[str, ...]:
    ms, baseline, floor = stage["ms"], stage["baseline_ms"], stage["floor_ms"]
    compared = (f"{baseline:.2f}", f"{baseline / ms:.1f}x") if baseline else ("-", "-")
    return label, f"{ms:.2f}", *compared, f"{floor:.3g}", f"{ms / floor:.1f}x"


def load_table(loads: list[dict[str, Any]]) -> str:
    formats = {
        "mode": ("mode", "s"),
        "concurrency": ("requests", "d"),
        "audio_per_s": ("audio s / s", ".1f"),
        "rtf": ("real-time factor", ".4f"),
        "first_audio_p50_ms": ("first audio p50 ms", ".0f"),
        "first_audio_p95_ms": ("p95 ms", ".0f"),
        "underruns": ("underruns", "d"),
    }
    rows = [[format(load[field], spec) for field, (_, spec) in formats.items()] for load in loads]
    return columns([[title for title, _ in formats.values()], *rows])
