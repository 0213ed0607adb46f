"""Durations, as people write them."""

import math
import re
import sys
from datetime import timedelta

Duration = str | float | timedelta

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = r"(\d+(?:\.\d+)?)\s*(ms|[smhdw])\s*"


def seconds(duration: Duration, name: str) -> float:
    """`name` is the setting that the duration was given for."""
    total = math.nan
    if isinstance(duration, timedelta):
        total = duration.total_seconds()
    elif isinstance(duration, str):
        text = duration.strip().lower()
        if re.fullmatch(r"\d+(\.\d+)?", text):
            total = float(text)
        # "6M" could be minutes or months.
        elif re.fullmatch(f"(?:{_PART})+", text) and not re.search("M(?![Ss])", duration):
            total = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        total = duration
    if not 0 <= total <= sys.float_info.max:
        raise ValueError(f'{name}={duration!r} is not a duration. Give "90s", "7d", seconds or a timedelta.')
    return float(total)
