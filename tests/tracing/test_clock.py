"""Timestamps, whose text is put together from cached parts."""

import random
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from auditable_ledger import clock


def test_timestamps_are_exact_across_every_boundary_and_never_go_back(monkeypatch):
    draw, micros, latest = random.Random(9), 1_798_761_599_998_000, 0  # two milliseconds before a new year
    source = SimpleNamespace(
        time_ns=lambda: micros * 1000 + 999, strftime=clock.time.strftime, gmtime=clock.time.gmtime
    )
    monkeypatch.setattr(clock, "time", source)
    monkeypatch.setattr(clock, "_offset_file", None)
    monkeypatch.setattr(clock, "_latest", 0)
    for turn in range(8000):
        micros += 1 if turn < 4000 else draw.choice([0, -1500, 1, 999, 1000, 999_999, 10**6, 86_400 * 10**6])
        latest = max(micros, latest + 1)
        assert clock.now() == clock.stamp(datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=latest))
    micros = 1_700_000_000_000_007
    clock.follow(None)
    assert clock.now() == "2023-11-14T22:13:20.000007Z"
