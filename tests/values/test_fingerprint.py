"""The digest that decides whether two calls have the same arguments."""

import array
import collections
import dataclasses
import datetime as dt
import enum
import functools
import io
import ipaddress
import pathlib
import random
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from hashlib import sha256
from zoneinfo import ZoneInfo

import httpx
import pydantic
import pytest

import auditable_sdk as audit
from auditable_sdk._values.digest import fingerprint
from support import allow

NOON = dt.datetime(2026, 1, 2, 12, tzinfo=dt.UTC)


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: object


class Model(pydantic.BaseModel):
    x: object


class Plain:
    def __init__(self, x):
        self.x = x

    def close(self): ...

    @functools.cached_property
    def cached(self):
        return 1


class Money:
    def __init__(self, cents):
        self._cents, self._uses = cents, 0

    @property
    def cents(self):
        self._uses += 1
        return self._cents


def ring(item):
    items = [item]
    items.append(items)
    return items


def different():
    return [
        *(None, "None", True, False, 1, 0, -1, 1.0, "1", b"1", Decimal(1), Decimal(-1), Decimal(10), Fraction(1), 1j),
        *(2**64, 2**64 + 1, float(2**64), 10**5000, 10**5000 + 1, 0.1 + 0.2, 0.3, float("nan"), float("inf")),
        *(Decimal("NaN"), Decimal("Infinity"), Decimal("1." + "0" * 40 + "1"), Decimal("1e999999999")),
        *("", "a" * 2_000_000 + "x", "a" * 2_000_000 + "y", "\ud800", "\ud801", "\\ud800", "é", "e\u0301"),
        *([], (), {}, set(), [[]], [None], ["a", "b"], ["b", "a"], ["ab"], [["a"], "b"], ("a", "b"), {"a", "b"}),
        *({"a": "b"}, {"b": "a"}, {1: 1}, {"1": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 1}, [1] * 999, [1] * 998 + [True]),
        *(NOON, NOON.replace(tzinfo=None), NOON.replace(microsecond=1), NOON.date(), NOON.time(), NOON.timetz()),
        *(dt.timedelta(1), uuid.UUID(int=1), pathlib.Path("a"), "a", Colour.RED, "red", range(2), range(3)),
        *(ring(1), ring(2), {"x": 1}, Plain, Point, len, max, PlainLike(1)),
        *(make(x) for make in (Point, lambda x: Model(x=x), Plain, Money, ValueError, slice) for x in (1, 2)),
        *(make(x) for make in (ipaddress.ip_address, lambda x: Plain(Plain(x))) for x in (1, 2)),
        *(make(x) for make in (re.compile, pydantic.SecretStr, io.StringIO, collections.UserString) for x in "ab"),
        *(make(x) for make in (io.BytesIO, functools.partial(array.array, "b")) for x in (b"a", b"b")),
        *({1: 5}.values(), {1: 6}.values(), ZoneInfo("Europe/Paris"), ZoneInfo("Asia/Tokyo")),
    ]


class PlainLike(Plain):
    pass


def test_different_values_have_different_digests():
    places = collections.defaultdict(list)
    for place, value in enumerate(different()):
        places[fingerprint(value)].append((place, type(value)))
    assert [clash for clash in places.values() if len(clash) > 1] == []


def test_values_made_again_have_the_same_digests():
    first, second = different(), different()
    assert list(map(fingerprint, first)) == list(map(fingerprint, second))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"a": 1}, collections.defaultdict(int, a=1)),
        ({0, 8}, frozenset([8, 0])),
        (Decimal("10"), Decimal("10.00")),
        (Decimal("0"), Decimal("-0.0")),
        (0.0, -0.0),
        (NOON, NOON.astimezone(ZoneInfo("Asia/Tokyo"))),
        (b"a", bytearray(b"a")),
        ([[1]] * 2, [[1], [1]]),
        (["a" * 99] * 2, ["a" * 99, "".join(["a"] * 99)]),
        (uuid.UUID(int=1), type("DriverUUID", (uuid.UUID,), {})(int=1)),
        (1.5, type("Float64", (float,), {})(1.5)),
    ],
)
def test_equal_values_agree(one, other):
    assert fingerprint(one) == fingerprint(other)


def test_ordered_dict_counts_as_a_dict_whatever_it_holds():
    draw = random.Random(9)
    texts = ["", "a", "ab", "b", "1:s", "\0", "é", "\ud800", "a" * 8, "a" * 9, "a" * 64, "a" * 65]
    items = [*texts, None, True, 0, -255, 2**64 - 1, 2**64, -0.0, 1.5, float("nan"), Colour.RED, [], {}]
    for _ in range(2000):
        flat = {draw.choice([*texts, 1, Colour.RED]): draw.choice(items) for _ in range(draw.randrange(4))}
        ordered = collections.OrderedDict(flat)
        assert fingerprint([flat, flat]) == fingerprint([ordered, ordered]), flat


def test_shortcut_for_flat_dicts_gives_the_same_digests():
    """Only an exact dict takes the shortcut, and an OrderedDict counts as a dict."""
    draw = random.Random(9)
    texts = ["", "a", "ab", "b", "1:s", "\0", "é", "\ud800", "a" * 8, "a" * 9, "a" * 64, "a" * 65]
    items = [*texts, None, True, 0, -255, 2**64 - 1, 2**64, -0.0, 1.5, float("nan"), Colour.RED, [], {}]
    for _ in range(2000):
        flat = {draw.choice([*texts, 1, Colour.RED]): draw.choice(items) for _ in range(draw.randrange(4))}
        slow = collections.OrderedDict(flat)
        assert fingerprint([flat, flat]) == fingerprint([slow, slow]), flat


def test_using_an_object_does_not_change_its_digest():
    transport = httpx.MockTransport(lambda request: httpx.Response(200, headers={"set-cookie": "a=1"}))
    with httpx.Client(transport=transport) as client:
        things = [client, Money(1), Plain(1), iter([1, 2])]
        before = fingerprint(things)
        assert (client.get("https://bank.invalid").status_code, things[1].cents, things[2].cached) == (200, 1, 1)
        assert next(things[3]) == 1
        assert fingerprint(things) == before


def test_format_is_as_described():
    def node(tag, *parts):
        return b"#" + sha256(tag + b"\0" + b"".join(parts)).digest()

    amount = b"$" + sha256(b"d0,15,-1").digest()
    expected = node(b"{", b"2:sa" + node(b"list", b"3:iff", b"5:=None"), b"2:sb" + amount)
    assert fingerprint({"b": Decimal("1.50"), "a": [255, None]}) == sha256(expected).hexdigest()


PINNED = {
    "scalars": [None, True, -1, 2**64 + 1, 1.5, float("nan"), "é\ud800", "a" * 65, b"\xff"],
    "numbers": [Decimal("2083.20"), Decimal("-Infinity"), Fraction(1, 3), 1j, range(3)],
    "times": [NOON, NOON.replace(tzinfo=None), NOON.date(), NOON.timetz(), dt.timedelta(-1, 1, 1)],
    "names": [uuid.UUID(int=1), pathlib.PurePosixPath("/a"), pydantic.HttpUrl("https://example.com/")],
    "containers": [(1,), {1, "a"}, {(1,): {}}, collections.deque([1]), ring(1), list(range(999))],
    "classes": [Colour.RED, Point(1), Model(x=1), collections.namedtuple("Row", "a")(1), pydantic.SecretStr("a")],
    "objects": [Plain(1), Money(1), object(), iter([]), len, io.BytesIO(b"a"), ValueError(1), re.compile("a")],
}
# Existing ledgers hold digests made this way. A change here turns each of their repeated keys into a conflict.
GOLDEN = {
    "scalars": "49b103649f098b4f62631aaeef77f9fd56042c4f9b3d708bdf52e34121bc83f0",
    "numbers": "0c626c09311efabc44cb8ef3aa2001c7f6d43a16e9ae7d2aba14550b851535f1",
    "times": "be6e912220a8026d965a9b5d66cfbbfc95b043e2ec8e45d2203edf1ecabd822d",
    "names": "a11bb27fdde08fcbda82ed1dcbb4a97c09530e94b342b52b3d77adf2a5b6e981",
    "containers": "4973f62d787975d073221eacc5f9effda44b0ff243c0dedca6c363dad0e061a0",
    "classes": "a9750c0c5407d57a136d0d83b2c5ed21f8525f7b2ccca4ba07f8c44957d816aa",
    "objects": "e27cc0ec16b2ac6af7063dcb654847fa8f7d8ac9edf78b9a2bba7017a8b91561",
}


@pytest.mark.parametrize("name", PINNED)
def test_digests_never_change(name):
    assert fingerprint(PINNED[name]) == GOLDEN[name]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (2**64, 2**64 + 1),
        (1, "1"),
        (1, True),
        ("a " * 10**6 + "x", "a " * 10**6 + "y"),
        ({"password": "first-one"}, {"password": "second-one"}),
    ],
    ids=["huge", "text", "bool", "cut", "redacted"],
)
def test_key_conflicts_even_where_the_stored_arguments_look_alike(ledger, first, second):
    paid = []

    @audit.gate(policy=allow, key="only")
    def pay(value):
        paid.append(value)

    pay(first)
    pay(value=first)
    with pytest.raises(audit.KeyConflict):
        pay(second)
    assert len(paid) == 1


def test_arguments_that_cannot_be_recorded_never_share_a_key(ledger):
    paid = []
    pay = audit.gate(policy=allow, key="only")(lambda value: paid.append(value))
    small, large = Plain(Money(10)), Plain(Money(1000))
    assert fingerprint(small) != fingerprint(large)
    for value in small, large:
        with pytest.raises(audit.ActionBlocked, match="cannot be recorded"):
            pay(value)
    assert paid == []
