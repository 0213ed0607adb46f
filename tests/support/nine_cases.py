"""The reference cases of the nine-dimension contract."""

import json

from support import shared

_PROSE = "semantic", "reasons", "actions", "why"


def cases(*, bugs=False):
    lines = shared("data/nine-dimensions/cases.jsonl").read_text().splitlines()
    return [case for case in map(json.loads, lines) if (case["kind"] == "bug") == bugs]


def comparable(result):
    """As the cases were recorded: with no prose, and each flag cut to its prefix."""
    if isinstance(result, list):
        return [*map(comparable, result)]
    if not isinstance(result, dict):
        return result
    kept = {key: comparable(value) for key, value in result.items() if key not in _PROSE}
    return kept | ({"flags": [flag[:6] for flag in kept["flags"]]} if "flags" in kept else {})
