"""Damage good input: byte by byte, and value by value where it is JSON."""

import json

ODD_VALUES = [
    *(None, True, 0, -1, 2**63, 2**64, 10**30, 1.5, 1e308, [], {}, [[]], {"a": None}, [0, 0], ["run"] * 300),
    *("", " ", "\0", "\ud800", "*", "x" * 27, "9999-12-31T23:59:59.999999Z", "é" * 5000),
    *("failed", "approved", "running", "compensated", "erasure", "rotation", "outcome", "release", "touch"),
]
EXTREMES = [b"", b"[" * 200_000, b'{"a":' * 100_000, b"\n" * (20 << 20), b"a\n" * (10 << 20), b"9" * 100_000]


def of(good, chance, count, extremes=True):
    if extremes:
        yield from EXTREMES
        yield from (good[: len(good) // 2] + extreme for extreme in EXTREMES)
    for _ in range(count):
        if good[:1] == b"{" and chance.random() < 0.6:
            yield json.dumps(_changed(json.loads(good), chance)).encode()
        else:
            yield _spliced(good, chance)


def _spliced(data, chance):
    for _ in range(chance.randint(1, 3)):
        start, other, length = chance.randrange(len(data) + 1), chance.randrange(len(data) + 1), chance.randint(1, 40)
        insert = chance.choice([b"", chance.randbytes(1), chance.randbytes(length), data[other : other + length]])
        data = data[:start] + insert + data[start + chance.choice([0, 1, 1, length, len(data)]) :]
    return data


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _changed(value, chance):
    holder, key = chance.choice(list(_places(value)))
    if isinstance(holder[key], str) and holder[key].startswith('{"') and chance.random() < 0.8:
        holder[key] = json.dumps(_changed(json.loads(holder[key]), chance))
    elif chance.random() < 0.15:
        del holder[key]
    else:
        holder[key] = chance.choice(ODD_VALUES)
    return value
