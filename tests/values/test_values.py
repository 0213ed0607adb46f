"""Values come back from the ledger as they went in."""

import collections
import dataclasses
import datetime as dt
import enum
import json
import pathlib
import sqlite3
import sys
import types
import typing
import uuid
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import auditable_sdk as audit
import support
from auditable_sdk._values.copy import clone
from auditable_sdk._values.decode import Classes, restore
from auditable_sdk._values.digest import fingerprint
from auditable_sdk._values.encode import capture
from auditable_sdk._values.unavailable import ValueUnavailable, noting_uses
from support import allow, column

PARIS = ZoneInfo("Europe/Paris")


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, Decimal(2))


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    item: object


class Pair(typing.NamedTuple):
    left: object
    right: object


class Model(pydantic.BaseModel, extra="allow"):
    item: typing.Any
    note: str = pydantic.Field("none", alias="Note")


def back(value, function=lambda: None):
    stored = capture(value, [])
    return restore(stored.json, json.loads(json.dumps(stored.marks)), Classes(function))


def exact(value):
    """Tells apart what `==` does not: types, NaNs, signed zeros, trailing zeros, zones and order."""
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(exact(item)) for item in value)
    if isinstance(value, dict):
        return type(value), [exact(pair) for pair in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exact(item) for item in value]
    if isinstance(value, Box):
        return Box, exact(value.item)
    if isinstance(value, pydantic.BaseModel):
        return type(value), exact(dict(value)), sorted(value.model_fields_set)
    return type(value), hex(value) if type(value) is int else repr(value)


texts = st.text(st.sampled_from('ab "\\u\0\né😀\ud800\udfffd8'), max_size=8)
zones = st.sampled_from([None, dt.UTC, PARIS, dt.timezone(dt.timedelta(hours=-3, seconds=1))])
atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([2**63, -(2**63) - 1, 2**64 + 1, *Colour, Access.READ | Access.WRITE]),
    st.floats(),
    texts,
    st.binary(max_size=8),
    st.decimals().filter(lambda number: not number.is_snan()),
    st.uuids(),
    st.dates(),
    st.datetimes(timezones=zones),
    st.times(timezones=zones),
    st.timedeltas(),
    st.fractions(),
)
values = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.sets(atoms, max_size=3),
        st.frozensets(atoms, max_size=3),
        st.dictionaries(texts, inner, max_size=3),
        st.dictionaries(st.integers(), inner, max_size=3),
        st.dictionaries(atoms | st.tuples(atoms), inner, max_size=3),
        st.builds(Box, inner),
        st.builds(Pair, inner, inner),
        st.builds(lambda item: Model(item=item), inner),
    ),
    max_leaves=8,
)


@settings(max_examples=300)
@given(values)
def test_any_value_survives_capture_and_copying_with_its_digest(value):
    for twin in back(value), clone(value, everything=False):
        assert exact(twin) == exact(value)
        assert fingerprint(twin) == fingerprint(value)


@pytest.mark.parametrize(
    "value",
    [
        Decimal("2083.20"),
        Decimal("sNaN"),
        -(10**5000),
        complex(1, float("inf")),
        dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=PARIS),
        dt.time(9, tzinfo=PARIS),
        dt.timedelta(microseconds=-1),
        Fraction(1, 3),
        bytearray(b"\xff"),
        pathlib.Path("a/b"),
        pathlib.PureWindowsPath("c:/a"),
        collections.deque([1], maxlen=3),
        types.SimpleNamespace(amount=Decimal(1)),
        "\\ud800 is not \ud800",
        {1: "number", "1": "text"},
        {"json": 1, "marks": [[[], "decimal"]]},
        ["[redacted]", "[cut]"],
        Model(item=Box(1), Note="aliased", surplus=Decimal(1)),
        pydantic.RootModel[list[Decimal]]([1]),
        pydantic.HttpUrl("https://example.com/a"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_value_comes_back(value):
    assert exact(back(value)) == exact(value)


def test_subclasses_of_builtins_come_back_as_the_builtin():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    row = db.execute("select 1 as a").fetchone()
    db.close()
    odd = [ordered, collections.Counter("aa"), row, type("Text", (str,), {})("a")]
    assert exact(back(odd)) == exact([{"b": 2, "a": 1}, {"a": 2}, {"a": 1}, "a"])
    assert fingerprint(back(odd)) == fingerprint(odd)


def test_dataclass_keeps_what_post_init_worked_out_and_does_not_run_it_again():
    @dataclasses.dataclass
    class Price:
        cents: int

        def __post_init__(self):
            self.cents *= 100
            self.tax = self.cents // 10

    assert vars(back(Price(2))) == {"cents": 200, "tax": 20}


def test_dataclass_that_gained_fields_gets_their_defaults():
    stored = capture(dataclasses.make_dataclass("Grown", ["a"])(1), [])
    fields = ["a", ("b", int, 2), ("c", list, dataclasses.field(default_factory=list))]
    grown = dataclasses.make_dataclass("Grown", fields, slots=True)
    stored.marks[0][2] = "elsewhere:Grown"

    def function(value: grown): ...

    assert restore(stored.json, stored.marks, Classes(function)) == grown(1, 2, [])


def test_moment_is_kept_when_the_zones_rules_have_changed():
    moment = restore('"2026-07-01T12:00:00+05:00"', [[[], "datetime", "Europe/Paris", 0]], Classes())
    assert moment == dt.datetime(2026, 7, 1, 7, tzinfo=dt.UTC)


@pytest.mark.parametrize("tag", ["dataclass", "model", "enum", "namedtuple", "url", "pickle"])
@pytest.mark.parametrize("name", ["planted:Thing", "os:system", "pathlib:Path", "test:print"])
def test_stored_data_imports_and_calls_nothing(tmp_path, monkeypatch, tag, name):
    (tmp_path / "planted.py").write_text("class Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert restore('{"a":1}', [[[], tag, name]], Classes(back)) == {"a": 1}
    assert "planted" not in sys.modules


def test_lost_value_refuses_use_and_its_neighbours_do_not():
    with noting_uses() as uses:
        value = back({"amount": 5, "password": "x", "things": {object()}})
    assert value["amount"] == 5 and uses == []
    for name in "password", "things":
        with pytest.raises(ValueUnavailable, match=f"{name} is not in the ledger"):
            value[name]


def test_sql_reads_arguments_naturally(ledger):
    @audit.tool
    def book(amount, order, when, id, colour, tags, data, by_seat, ratio, huge):
        return Box(Decimal(3))

    when = dt.datetime(2026, 1, 2, 3, tzinfo=PARIS)
    nan = float("nan")
    book(Decimal("1.50"), Model(item=7), when, uuid.UUID(int=1), Colour.RED, ("a",), b"hi", {12: "Ann"}, nan, 2**64)
    expected = {
        "amount": "1.50",
        "order.item": 7,
        "when": "2026-01-02T03:00:00+01:00",
        "id": "00000000-0000-0000-0000-000000000001",
        "colour": "red",
        "tags[0]": "a",
        "data": "aGk=",
        "by_seat.12": "Ann",
        "ratio": "nan",
        "huge": "18446744073709551616",
    }
    assert {path: column("select json_extract(args, ?) from steps", "$." + path)[0] for path in expected} == expected
    assert column("select json_extract(args, '$.amount') + json_extract(result, '$.item') from steps") == [4.5]


@pytest.mark.parametrize("wrap", [audit.tool, audit.gate(policy=allow)], ids=["tool", "gate"])
def test_mutation_during_or_after_the_call_changes_nothing(ledger, wrap):
    @wrap
    def fill(basket):
        basket["items"].append("during")
        return basket

    fill({"items": []})["items"].append("after")
    assert audit.query("select args, result from steps") == [
        {"args": '{"basket":{"items":[]}}', "result": '{"items":["during"]}'}
    ]


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda inner: (inner,), lambda outer: outer[0]),
        (lambda inner: Pair(inner, 1), lambda outer: outer.left),
        (Box, lambda outer: outer.item),
        (lambda inner: Model(item=1, surplus=inner), lambda outer: outer.surplus),
        (lambda inner: collections.defaultdict(list, a=inner, stream=sys.stderr), lambda outer: outer["a"]),
        (lambda inner: collections.OrderedDict(a=inner), lambda outer: outer["a"]),
        (lambda inner: collections.deque([inner]), lambda outer: outer[0]),
        (lambda inner: types.SimpleNamespace(a=inner, stream=sys.stderr), lambda outer: outer.a),
    ],
)
def test_callbacks_copy_shares_no_data_with_the_original(wrap, unwrap):
    original = wrap([1])
    twin = clone(original, everything=False)
    assert twin == original and type(twin) is type(original)
    unwrap(twin).append(2)
    assert unwrap(original) == [1]


def test_unusual_values_are_recorded_and_verify(ledger):
    def echo(value):
        return value

    gated = audit.gate(policy=allow, key="k/{value}")(echo)
    for wrapped in audit.tool(reads=["r/{value}"])(echo), gated:
        for value in [float("nan")], float("inf"), b"\xff", "lone \udc80", "nul \0", 2**64:
            with audit.run("run \ud800"):
                assert exact(wrapped(value)) == exact(wrapped(value)) == exact(value)
    assert column("select count(*) from steps where json_valid(args) and json_valid(result)") == [24]
    with pytest.raises(audit.ActionBlocked, match="blank"):  # a bare NaN is a missing value, which makes no key
        gated(float("nan"))
    support.verified()


KINDS = """
from __future__ import annotations
import abc, dataclasses, datetime as dt, enum, typing, uuid, zoneinfo
from decimal import Decimal
import pydantic

T = typing.TypeVar("T")

class Method(abc.ABC): ...

@dataclasses.dataclass
class Card(Method):
    last: str

class Line(pydantic.BaseModel):
    price: Decimal
    link: pydantic.HttpUrl

class Page(pydantic.BaseModel, typing.Generic[T]):
    items: list[T]

@dataclasses.dataclass(frozen=True)
class Order:
    class State(enum.Enum):
        OPEN = 1
    state: State
    lines: Page[Line] | None
    method: Method
    rest: tuple

class Receipt(typing.NamedTuple):
    id: uuid.UUID
    order: Order

def order():
    when = dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    rest = when, b"\\xff", {(1, 2): {3}}, float("nan"), 2**70, "\\ud800"
    lines = Page[Line](items=[Line(price="1.50", link="https://example.com/")])
    return Order(Order.State.OPEN, lines, Card("4242"), rest)
"""
SHOP = """
from __future__ import annotations
import functools, os, uuid
import auditable_sdk as audit
import kinds

audit.source("open")(lambda: not os.path.exists("closed"))

def policy(state, action):
    print("policy", ascii(action.args["order"]))
    return state["open"], ""

def undo(action):
    print("undo", ascii(action.args["order"]), ascii(action.result))

def function(shop, order: kinds.Order, unknown: Missing = None) -> kinds.Receipt:
    print("effect")
    return kinds.Receipt(uuid.UUID(int=1), order)

class Callable:
    def __call__(self, order: kinds.Order) -> kinds.Receipt:
        return function("shop", order)

gate = audit.gate(reads={"open": "open"}, policy=policy, key="only", watch="1d", compensate=undo)
buy = gate(%s)
"""


@pytest.mark.parametrize("target", ["functools.partial(function, 'shop')", "Callable()"])
def test_new_process_gets_typed_values_by_the_functions_annotations(sidecar, tmp_path, target):
    (tmp_path / "kinds.py").write_text(KINDS)
    (tmp_path / "shop.py").write_text(SHOP % target)
    buy = "import kinds, shop; print(ascii(shop.buy(kinds.order())))"
    judged, effect, receipt = support.python(buy).splitlines()
    order = judged.removeprefix("policy ")
    assert effect == "effect" and "Card(last='4242')" in order and order in receipt

    assert support.python(buy).splitlines() == [receipt]
    (tmp_path / "closed").touch()
    [action] = column("select action_id from actions")
    *judgings, undone = support.python(f"import shop; audit.replay({action!r}); audit.sweep()").splitlines()
    assert set(judgings) == {judged}
    assert undone == f"undo {order} {receipt}"
