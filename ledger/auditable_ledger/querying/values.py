"""Values in SQLite's five types, as they go to PostgreSQL and come back."""

import json
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap, Loader
from psycopg.types import numeric, string


class _Flag(Loader):
    def load(self, data: Any) -> int:
        return int(data == b"t")


class _Number(Loader):
    def load(self, data: Any) -> int | float:
        text = bytes(data)
        return int(text) if len(text) < 40 and text.lstrip(b"-").isdigit() else float(text)


class _Item(Loader):
    """JSON, of which an object or an array stays text."""

    def load(self, data: Any) -> Any:
        text = bytes(data)
        return text.decode() if text[:1] in b"[{" else json.loads(text)


def _adapters() -> AdaptersMap:
    """A type that SQLite lacks, such as a date, comes back as its text."""
    adapters = AdaptersMap(types=psycopg.adapters.types)
    psycopg.postgres.register_default_adapters(adapters)
    for info in adapters.types:
        if info.name not in ("int2", "int4", "int8", "float4", "float8", "bytea"):
            adapters.register_loader(info.oid, string.TextLoader)
        if info.array_oid:
            adapters.register_loader(info.array_oid, string.TextLoader)
    for name, loader in ("bool", _Flag), ("numeric", _Number), ("jsonb", _Item):
        adapters.register_loader(name, loader)
    return adapters


ADAPTERS = _adapters()


def widened(value: Any) -> Any:
    """The driver would send a small number in two bytes, and the product of two would overflow."""
    return numeric.Int4(value) if isinstance(value, int) and abs(value) < 2**31 else value
