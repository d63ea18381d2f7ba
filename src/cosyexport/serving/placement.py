"""A bundle and its settings as plain values, for a process that Triton or Ray starts somewhere else."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from cosyexport.errors import CosyExportError
from cosyexport.serving.settings import TALKER_KEY_VARIABLE, Settings
from cosyexport.speaking.utterance import Setup

SETUP = "bundle", "backend", "device", "revision"
LOADING = "batch_invariant", "cache_gb", "talker", "talker_url", "talker_model", "talker_api_key"


def flatten(setup: Setup, settings: Settings) -> dict[str, Any]:
    """Folders become absolute: the other process has another working directory."""
    values = {name: getattr(setup, name) for name in SETUP} | dict(setup.options) | asdict(settings)
    for name in ("bundle", "voices"):
        if values[name] is not None and Path(values[name]).is_dir():
            values[name] = str(Path(values[name]).absolute())
    return {name: value for name, value in values.items() if value is not None}


def unflatten(values: Mapping[str, Any]) -> tuple[Setup, Settings]:
    groups = SETUP, LOADING, [field.name for field in fields(Settings)]
    known = [name for group in groups for name in group]
    if unknown := sorted(set(values) - set(known)):
        raise CosyExportError(f"There is no setting {unknown[0]}. Use some of: {', '.join(known)}.")
    if "bundle" not in values:
        raise CosyExportError("The settings name no bundle. Set `bundle` to a folder or a Hugging Face id.")
    setup, loading, settings = ({name: values[name] for name in group if name in values} for group in groups)
    loading.setdefault("talker_api_key", os.environ.get(TALKER_KEY_VARIABLE) or None)
    return Setup(**setup, options=loading), Settings(**settings)
