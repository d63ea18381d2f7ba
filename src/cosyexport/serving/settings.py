"""What an operator chooses. Light to import, so that the command line can show the defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from importlib.util import find_spec

from cosyexport.errors import CosyExportError, install_advice

API_KEY_VARIABLE = "COSYEXPORT_API_KEY"
TALKER_KEY_VARIABLE = "COSYEXPORT_TALKER_API_KEY"
EXTRAS = {"serve": ("fastapi", "uvicorn", "prometheus_client"), "ray": ("fastapi", "prometheus_client", "ray")}


@dataclass(frozen=True)
class Settings:
    voices: str | None = None  # a folder
    default_voice: str | None = None
    model_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 64  # requests, running or waiting
    max_characters: int = 4096  # OpenAI's limit
    max_body_mb: float = 8.0  # 30 s of 16-bit stereo at 48 kHz fit, in base64
    client_timeout: float = 30.0  # seconds to send the body, or to take the next part of the answer
    drain_timeout: float = 30.0

    def __post_init__(self) -> None:
        for name in ("max_queue", "max_characters", "max_body_mb", "client_timeout", "drain_timeout"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise CosyExportError(f"--{name.replace('_', '-')} is {value!r}. Give a number above 0.")
        check_api_key(self.api_key)

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 1e6)


def check_api_key(key: str | None) -> None:
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise CosyExportError("The API key is empty, or has a space or a character outside ASCII. Copy it again.")


def require_extra(extra: str) -> None:
    if missing := [name for name in EXTRAS[extra] if find_spec(name) is None]:
        raise CosyExportError(f"Serving needs {', '.join(missing)}. {install_advice(extra)}")
