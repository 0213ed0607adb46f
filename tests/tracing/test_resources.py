"""Templates, the sources that they find, and the mistakes that fail at decoration."""

import asyncio
import dataclasses
import enum
import functools
import importlib
import itertools
import random
import sys
import textwrap
import types
import uuid
from decimal import Decimal

import pydantic
import pytest

import auditable_sdk as audit
from auditable_sdk._tracing.resources import Template, Unfillable
from auditable_sdk._values.encode import capture
from support import allow, column

pytestmark = pytest.mark.usefixtures("ledger")


@dataclasses.dataclass
class Order:
    id: object


class Ticket(pydantic.BaseModel):
    id: object


class Team(enum.Enum):
    OPS = "ops"


class Sku:
    def __str__(self):
        return "SKU-1"


def filled(text, **arguments):
    return Template(text, arguments, "test").fill(arguments, [])[1]


def state_seen(template, value):
    @audit.gate(reads={"it": template}, policy=allow)
    def act(x):
        return audit.current_action().before["it"]

    return act(value)


@pytest.mark.parametrize(
    ("text", "value", "name"),
    [
        ("order/{x.id}", Order(7), "order/7"),
        ("order/{x.id}", Ticket(id=7), "order/7"),
        ("order/{x.items}", {"items": 7}, "order/7"),
        ("order/{x[0].id}", [Order(7)], "order/7"),
        ("order/{x[order-id]}", {"order-id": 7}, "order/7"),
        ("team/{x}", Team.OPS, "team/ops"),
        ("sku/{x}", Sku(), "sku/SKU-1"),
        ("sum/{x}", Decimal("1.50"), "sum/1.50"),
        ("ids/{x}", [1, 2], "ids/[1, 2]"),
        ("id/{x}", uuid.UUID(int=1), "id/00000000-0000-0000-0000-000000000001"),
        ("file/{x}", "a/b%2F", "file/a%2Fb%252F"),
        ("{{literal}}/{x}", "{x}", "{literal}/{x}"),
        ("{x}2/{x}", 1, "12/1"),
    ],
)
def test_template_fills(text, value, name):
    assert filled(text, x=value) == name


@pytest.mark.parametrize("text", ["r/{a}/{b}", "r/{a}-{b}", "r/{a}--{b}", "r/{a}-/{b}", "{a}2/{b}", "{a}é{b}"])
def test_different_values_never_share_a_name(text):
    parts = ["", "/", "%", "-", "2F", "2D", "2", "é"]
    values = {"".join(pair) for pair in itertools.product(parts, repeat=2)}
    template = Template(text, "ab", "test")
    names = {template.fill({"a": a, "b": b}, [])[1] for a in values for b in values}
    assert len(names) == len(values) ** 2


def test_long_names_are_cut_and_stay_different():
    one, two = (filled("doc/{x}", x="a " * 5000 + end) for end in "12")
    assert one != two and len(one) < 200 and "[cut:" in one


@pytest.mark.parametrize(
    "value",
    [object(), {1, 2}, {"a": 1}, [object()], Order({1, 2}), Ticket(id={1}), (n for n in ()), lambda: 1, iter([])],
    ids=lambda value: type(value).__name__,
)
def test_key_that_would_differ_between_processes_blocks_the_gate(value):
    ran = []

    @audit.gate(policy=allow, key="pay/{x}")
    def pay(x):
        ran.append(x)

    with pytest.raises(audit.ActionBlocked, match=r"no stable text|cannot be recorded"):
        pay(value)
    assert ran == []
    with pytest.raises(Unfillable, match="no stable text"):
        filled("pay/{x}", x=value)


def test_tool_runs_and_warns_when_a_placeholder_cannot_be_filled(caplog):
    @audit.tool(reads=["order/{order.id}", "shop/main"])
    def look(order):
        return "ran"

    assert look(None) == "ran"
    assert column("select resource from touches") == ["shop/main"]
    assert "look is recorded without order/{order.id}" in caplog.text


@pytest.mark.parametrize("value", [7, "7", "a/b", Team.OPS, uuid.UUID(int=1), Decimal("1.0")])
def test_source_is_found_by_shape_and_given_the_value_itself(value):
    audit.source("budget/{team}")(lambda team, fresh=True: (type(team), team, fresh))
    assert state_seen("budget/{x}", value) == (type(value), value, True)
    assert state_seen("budget/{x.id}", Order(value)) == (type(value), value, True)
    assert column("select distinct name from steps") == ["act"]


def test_source_that_takes_an_object_is_given_it():
    audit.source("order/{order.id}")(lambda order: order)
    assert state_seen("order/{x.id.id}", Order(Order(7))) == Order(7)
    with pytest.raises(audit.ActionBlocked, match="needs the whole order"):
        state_seen("order/{x}", 7)


def test_literal_segment_fills_a_sources_placeholder_and_the_most_specific_source_wins():
    @audit.source("seat/{team}/{row}")
    async def seat(team: Team, *, row: int):
        await asyncio.sleep(0)
        return team, row

    assert state_seen("seat/ops/12", None) == (Team.OPS, 12)
    audit.source("seat/ops/{row}")(lambda row: "specific")
    assert state_seen("seat/ops/12", None) == "specific"


def test_missing_source_blocks_and_says_what_to_write():
    with pytest.raises(audit.ActionBlocked, match=r"no source reads nowhere/\{x\}"):
        state_seen("nowhere/{x}", 1)


DECORATORS = {
    "tool": lambda text: audit.tool(writes=[text]),
    "source": audit.source,
    "gate": lambda text: audit.gate(policy=allow, key=text),
}


@pytest.mark.parametrize("decorator", DECORATORS)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a/{teem}", "names no parameter. The parameters are: team, id"),
        ("a/{}", "names no parameter"),
        ("a/{0}", "names no parameter"),
        ("a/{team.}", "names no parameter"),
        ("a/{team", "literal brace"),
        ("a/{team!r}", "takes no format"),
        ("a/{team:>4}", "takes no format"),
        ("a/{team}{id}", "run together"),
        ("a/{team}2{id}", "run together"),
        ("", "is a string"),
    ],
)
def test_bad_template_fails_at_decoration(decorator, text, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DECORATORS[decorator](text)(lambda team, id=0: None)


def test_other_mistakes_fail_at_decoration():
    def rows(team):
        yield team

    mistakes = {
        "needs the resource": lambda: audit.source(rows),
        "'region' is not in": lambda: audit.source("a/{team}")(lambda team, region: 1),
        "give a list of resources": lambda: audit.tool(reads={"a": "a/{team}"})(rows),
        "not on 'type'": lambda: audit.tool(Order),
        "not on 'str'": lambda: audit.tool("name"),
        "not on 'property'": lambda: audit.tool(property(rows)),
        "printable text": lambda: audit.tool(name="")(rows),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


def test_source_may_be_a_bound_or_static_method_and_an_unbound_one_needs_an_instance():
    class Bank:
        def balance(self, team):
            return 5

        @classmethod
        def rate(cls, team):
            return 6

        @audit.source("fee/{team}")
        @staticmethod
        def fee(team):
            return 7

    for number, unbound in enumerate([Bank.balance, vars(Bank)["rate"], functools.cache(Bank.balance)]):
        audit.source(f"unbound-{number}/{{team}}")(unbound)
        with pytest.raises(audit.ActionRefused, match="is a method, and"):
            state_seen(f"unbound-{number}/{{x}}", "ops")
    audit.source("balance/{team}")(Bank().balance)
    audit.source("rate/{team}")(Bank.rate)
    assert [state_seen(name + "/{x}", "ops") for name in ("balance", "rate", "fee")] == [5, 6, 7]


@pytest.mark.parametrize("decorator", DECORATORS)
def test_decorator_above_a_frameworks_is_refused(decorator):
    from langchain_core.tools import tool
    from mcp.server.fastmcp import FastMCP

    def look(team: str) -> str:
        """Look."""

    server = FastMCP("test")
    for theirs in tool, server.tool():
        with pytest.raises(TypeError, match="directly above the def"):
            DECORATORS[decorator]("a/{team}")(theirs(look))


def test_function_that_only_a_discarded_server_held_may_be_decorated():
    from mcp.server.fastmcp import FastMCP

    def look(team: str) -> str:
        return team

    FastMCP("discarded").tool()(look)
    assert audit.tool(look)("ops") == "ops"


def test_two_sources_of_one_shape_are_refused():
    @audit.source("budget/{team}")
    def first(team):
        return 1

    with pytest.raises(ValueError, match=r"second .* and .*first .* are both sources"):

        @audit.source("budget/{name}")
        def second(name):
            return 2

    assert state_seen("budget/{x}", "ops") == 1


def test_same_method_of_two_objects_is_two_sources():
    class Bank:
        def balance(self, team):
            return 1

    audit.source("budget/{team}")(Bank().balance)
    with pytest.raises(ValueError, match="both sources"):
        audit.source("budget/{team}")(Bank().balance)


def test_factory_may_define_its_source_again():
    for amount in 1, 2:
        audit.source("budget/{team}")(lambda team, amount=amount: amount)
    assert state_seen("budget/{x}", "ops") == 2


DEFINITIONS = {
    "function": "@audit.source(NAME)\ndef read(team): return {0}",
    "bound method": "class Bank:\n  def read(self, team): return {0}\naudit.source(NAME)(Bank().read)",
    "callable object": "class Bank:\n  def __call__(self, team): return {0}\naudit.source(NAME)(Bank())",
}


def definition(kind, amount):
    name = f"\nNAME = 'again/{kind}/{{team}}'\n"
    return "import auditable_sdk as audit" + "\n" * amount + name + DEFINITIONS[kind].format(amount) + "\n"


@pytest.fixture
def module(tmp_path, monkeypatch):
    from auditable_sdk._tracing import sources

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sources, "registry", {})
    yield tmp_path / "edited_module.py"
    sys.modules.pop("edited_module", None)


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_reloaded_module_replaces_its_source(kind, module):
    module.write_text(definition(kind, 1))
    loaded = importlib.import_module(module.stem)
    module.write_text(definition(kind, 2))
    importlib.reload(loaded)
    assert state_seen(f"again/{kind}/{{x}}", "ops") == 2


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_notebook_cell_run_again_replaces_its_source(kind):
    notebook = {"__name__": "__main__"}
    for number in 1, 2:
        exec(compile(definition(kind, number), f"<cell {number}>", "exec"), notebook)
    assert state_seen(f"again/{kind}/{{x}}", "ops") == 2


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_definition_pasted_twice_in_a_module_is_refused(kind, module):
    module.write_text(textwrap.dedent(definition(kind, 1) + definition(kind, 2)))
    with pytest.raises(ValueError, match="both sources"):
        importlib.import_module(module.stem)


@pytest.mark.parametrize("text", ["fixed", "{a}", "order/{a}/{b}", "{a}-{b}:x", "sk-{a}", "{a}/{token}"])
def test_shortcut_for_plain_values_fills_the_same_names(text):
    """Only an exact dict of arguments takes the shortcut."""
    template, draw = Template(text, None, "test"), random.Random(9)
    capture({"a": 1, "b": 1}, [])  # which learns that these names are not those of secrets
    values = ["", "x", "a/b", "50%", "a-b", "é", "\ud800", "pwd=abc", "a" * 16, "a " * 1100, 0, -7, 2**999, True, 1.0]
    for _ in range(100):
        given = {name: draw.choice(values) for name in ("a", "b", "token")}
        slow = types.MappingProxyType(given)
        assert (template.fill(given, []), template.identity(given)) == (
            template.fill(slow, []),
            template.identity(slow),
        )
