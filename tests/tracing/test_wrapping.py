"""A decorated function looks and acts as it did."""

import asyncio
import copy
import functools
import inspect
import json
import os
import pickle
import subprocess
import sys
import textwrap
import typing
from decimal import Decimal

import pytest

import auditable_sdk as audit
import support
from support import allow, column

pytestmark = pytest.mark.usefixtures("ledger")


@pytest.fixture(params=["tool", "gate"])
def wrap(request):
    def gate(function):
        takes_self = inspect.isroutine(function) and "self" in inspect.signature(inspect.unwrap(function)).parameters
        return audit.gate(policy=allow, ignore=["self"] * takes_self)(function)

    return audit.tool if request.param == "tool" else gate


def calls():
    return [(row["name"], json.loads(row["args"])) for row in audit.query("select * from steps order by started_at")]


def plain(team: str, /, amount: Decimal = Decimal(1), *more: int, memo: "str | None" = None, **extra: bool) -> dict:
    """Pay a team."""
    return {"team": team}


async def coroutine(team: str) -> dict:
    """Pay a team later."""
    return {"team": team}


def generator(team: str) -> typing.Iterator[str]:
    """List a team."""
    yield team


async def async_generator(team: str) -> typing.AsyncIterator[str]:
    """List a team later."""
    yield team


def looks(function):
    questions = (
        "isfunction",
        "ismethod",
        "isroutine",
        "iscoroutinefunction",
        "isgeneratorfunction",
        "isasyncgenfunction",
    )
    return (
        [getattr(inspect, name)(function) for name in (*questions, "signature", "getdoc", "getsource")],
        [getattr(function, name) for name in ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")],
        typing.get_type_hints(function),
        inspect.getfullargspec(function),
    )


@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
def test_tool_looks_like_its_function(function):
    assert looks(audit.tool(function)) == looks(function)


@pytest.mark.parametrize("function", [plain, coroutine])
def test_gate_and_source_look_like_their_function(function):
    assert looks(audit.gate(policy=allow)(function)) == looks(function)
    assert looks(audit.source(function.__name__ + "/{team}")(function)) == looks(function)


def test_running_coroutine_and_generators_carry_the_functions_name():
    running = audit.tool(coroutine)("ops")
    assert inspect.iscoroutine(running) and running.__qualname__ == "coroutine"
    assert asyncio.run(running) == {"team": "ops"}
    assert audit.tool(generator)("ops").__name__ == "generator"
    assert audit.tool(async_generator)("ops").__name__ == "async_generator"


def test_arguments_are_recorded_by_name_with_defaults(wrap):
    wrapped = wrap(plain)
    wrapped("ops")
    wrapped("ops", 2, 3, 4, memo="m", team=True)
    assert calls() == [
        ("plain", {"team": "ops", "amount": "1", "more": [], "memo": None, "extra": {}}),
        ("plain", {"team": "ops", "amount": 2, "more": [3, 4], "memo": "m", "extra": {"team": True}}),
    ]


def test_result_and_exception_are_the_functions_own(wrap):
    result, error = object(), StopIteration("mine")

    @wrap
    def act(fail):
        if fail:
            raise error
        return result

    assert act(False) is result
    with pytest.raises(StopIteration) as raised:
        act(True)
    assert raised.value is error and error.__context__ is None and vars(error) == {}
    assert audit.query("select status, error from steps order by started_at") == [
        {"status": "ok", "error": None},
        {"status": "error", "error": "StopIteration: mine"},
    ]


def test_call_that_does_not_fit_raises_pythons_own_error_and_is_recorded():
    @audit.tool
    def add(a, b):
        return a + b

    with pytest.raises(TypeError, match="missing 1 required positional argument: 'b'"):
        add(1)
    assert calls() == [("add", {"a": 1})]


def test_every_kind_of_method_works_and_self_is_not_recorded(wrap):
    class Desk:
        def bare(self, x: int) -> tuple:
            return self, x

        @wrap
        def instance(self, x: int) -> tuple:
            return self, x

        @wrap
        @classmethod
        def class_above(cls, x: int) -> tuple:
            return cls, x

        @classmethod
        @wrap
        def class_below(cls, x: int) -> tuple:
            return cls, x

        @wrap
        @staticmethod
        def static_above(x: int) -> tuple:
            return None, x

        @staticmethod
        @wrap
        def static_below(x: int) -> tuple:
            return None, x

    class Branch(Desk):
        def __len__(self):
            return 0

    desk = Branch()
    firsts = {"instance": desk, "class_above": Branch, "class_below": Branch}
    names = [*firsts, "static_above", "static_below"]
    for name in names:
        method = getattr(desk, name)
        assert method(1) == method(x=1) == (firsts.get(name), 1)
        assert getattr(Branch, name)(*[desk][: name == "instance"], 1) == (firsts.get(name), 1)
        assert inspect.signature(method) == inspect.signature(desk.bare)
        assert inspect.ismethod(method) == (name in firsts)
    assert Desk.instance(self=desk, x=1) == (desk, 1)
    assert calls() == [(name, {"x": 1}) for name in [*(n for n in names for _ in range(3)), "instance"]]


def test_async_methods_work(wrap):
    class Desk:
        @wrap
        async def instance(self, x):
            return x

        @wrap
        @classmethod
        async def above(cls, x):
            return x

        @classmethod
        @wrap
        async def below(cls, x):
            return x

    for method in Desk().instance, Desk.above, Desk.below:
        assert inspect.iscoroutinefunction(method)
        assert asyncio.run(method(1)) == 1
    assert calls() == [("instance", {"x": 1}), ("above", {"x": 1}), ("below", {"x": 1})]


def test_method_behind_another_descriptor_keeps_its_argument_names(wrap):
    class Desk:
        @wrap
        @functools.cache  # noqa: B019
        def login(self, user, password):
            return user

    assert Desk().login("ann", "abc") == "ann"
    assert calls() == [("login", {"user": "ann", "password": "[redacted]"})]


def test_method_taken_apart_is_still_decorated(wrap):
    class Desk:
        @wrap
        def pay(self, cls):
            return cls

    desk = Desk()
    assert desk.pay.__func__(desk, cls="first") == "first"
    assert calls() == [("pay", {"cls": "first"})]


def test_bound_methods_partials_and_callable_objects(wrap):
    class Bank:
        def pay(self, team, amount):
            return amount

        def __call__(self, amount):
            return amount

    class Later:
        async def __call__(self, amount):
            return amount

    def send(host, amount, currency):
        return amount

    assert wrap(Bank().pay)("ops", 1) == 1
    assert wrap(functools.partial(send, "bank", currency="EUR"))(2) == 2
    assert wrap(Bank())(3) == 3
    assert asyncio.run(wrap(Later())(4)) == 4
    assert calls() == [
        ("pay", {"team": "ops", "amount": 1}),
        ("send", {"amount": 2, "currency": "EUR"}),
        ("Bank", {"amount": 3}),
        ("Later", {"amount": 4}),
    ]
    assert column("select result from steps order by started_at") == ["1", "2", "3", "4"]


def test_builtin_without_a_signature_can_be_a_tool():
    assert audit.tool(name="largest")(max)(1, 2) == 2
    assert calls() == [("largest", {"args": [1, 2], "kwargs": {}})]


def test_async_function_behind_a_sync_decorator_is_recorded_when_it_ends():
    @audit.tool
    def inner():
        return 1

    async def fetch(team):
        return inner() + 1

    hidden = audit.tool(functools.wraps(fetch)(lambda team: fetch(team)))
    assert asyncio.run(hidden("ops")) == 2
    outer, child = audit.query("select * from steps order by started_at")
    assert (outer["result"], child["parent_id"]) == ("2", outer["step_id"])


def test_cancelled_coroutine_is_recorded_as_cancelled():
    @audit.tool
    async def wait():
        await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(wait())
        await asyncio.sleep(0)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert column("select status from steps") == ["cancelled"]


def test_stub_put_in_the_functions_place_is_what_runs(wrap, monkeypatch):
    decorated = wrap(lambda team: "real")
    with monkeypatch.context() as patch:
        patch.setattr(decorated, "__wrapped__", lambda team: "stub")
        assert decorated("ops") == "stub"

    assert type(decorated).__call__(decorated, team="ops") == "real"
    assert column("select result from steps order by started_at") == ['"stub"', '"real"']


@pytest.mark.parametrize("decorator", ["audit.tool", "gate"])
def test_copies_and_pickles_are_still_decorated(decorator):
    support.python(f"""
        import copy, pickle
        def gate(function):
            ignore = ["self"] * (function.__name__ == "method")
            return audit.gate(policy=lambda s, a: (True, ""), ignore=ignore)(function)
        wrap = {decorator}

        @wrap
        def pay(x): return x

        def bare(x): return x
        renamed = wrap(bare)

        class Desk:
            size = 0
            def __len__(self): return 0
            @wrap
            def method(self, x): return x + self.size
            @wrap
            @classmethod
            def above(cls, x): return x
            @classmethod
            @wrap
            def below(cls, x): return x
            @wrap
            @staticmethod
            def static(x): return x

        ways = copy.copy, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))
        for way in ways:
            assert way(pay) is pay and way(renamed) is renamed
            for function in pay, renamed, Desk().method, Desk.above, Desk.below, Desk.static:
                assert way(function)(7) == 7
    """)
    assert column("select result from steps") == ["7"] * 18


def test_deep_copy_of_an_object_rebinds_its_decorated_callback(wrap):
    class Desk:
        @wrap
        def who(self):
            return self

    desk = Desk()
    desk.callback = desk.who
    twin = copy.deepcopy(desk)
    assert twin.callback() is twin


def test_pickling_a_decorated_partial_fails_clearly(wrap):
    with pytest.raises(pickle.PicklingError, match="Use a def"):
        pickle.dumps(wrap(functools.partial(plain, "ops")))


def lookup(order_id: int, fields: list[str] | None = None) -> str:
    """Look up an order.

    Args:
        order_id: Which order.
        fields: What to show.
    """
    return f"order {order_id}"


async def lookup_later(order_id: int) -> str:
    """Look up an order."""
    return f"order {order_id}"


@pytest.mark.parametrize("function", [lookup, lookup_later])
def test_langchain_tool_schema_is_unchanged(wrap, function):
    from langchain_core.tools import tool
    from langchain_core.utils.function_calling import convert_to_openai_tool

    wrapped = tool(parse_docstring=function is lookup)(wrap(function))
    assert convert_to_openai_tool(wrapped) == convert_to_openai_tool(tool(parse_docstring=function is lookup)(function))
    with audit.run("chat"):
        assert asyncio.run(copy.deepcopy(wrapped).ainvoke({"order_id": "7"})) == "order 7"
    assert audit.query("select run_id, args ->> 'order_id' as id from steps") == [{"run_id": "chat", "id": 7}]


@pytest.mark.parametrize("function", [lookup, lookup_later])
def test_mcp_tool_schema_is_unchanged(wrap, function):
    from mcp.server.fastmcp import FastMCP

    ours, theirs = FastMCP("ours"), FastMCP("theirs")
    ours.tool()(wrap(function))
    theirs.tool()(function)
    assert asyncio.run(ours.list_tools()) == asyncio.run(theirs.list_tools())
    asyncio.run(ours.call_tool(function.__name__, {"order_id": 7}))
    assert column("select result from steps") == ['"order 7"']


USER_FILE = """\
from collections.abc import AsyncIterator, Iterator
from decimal import Decimal
from typing import Any

import auditable_sdk as audit

def policy(state: dict[str, Any], action: audit.Action) -> tuple[bool, str]: return True, ""
def bad_policy(state: dict[str, Any], action: audit.Action) -> bool: return True

@audit.tool
def bare(x: int, *, y: str = "") -> bytes: return b""
@audit.tool(reads=["a/{x}"])
def rows(x: int) -> Iterator[int]: yield x
@audit.tool
async def stream(x: int) -> AsyncIterator[int]: yield x
@audit.source("budget/{team}")
async def budget(team: str) -> Decimal: return Decimal()
@audit.gate(policy=policy, watch="7d")
def pay(amount: Decimal) -> str: return ""

class Desk:
    @audit.gate(policy=policy)
    def method(self, x: int) -> int: return x
    @classmethod
    @audit.tool
    def made(cls, x: int) -> int: return x
    @audit.gate(policy=policy)
    @staticmethod
    def static(x: int) -> int: return x

with audit.run("r", agent="a") as run, audit.step("s") as step:
    step.reads("a/1", 5)
    reveal_type(run.id)  # str
reveal_type(bare)  # def (x: int, *, y: str =) -> bytes
reveal_type(rows)  # def (x: int) -> typing.Iterator[int]
reveal_type(stream)  # def (x: int) -> typing.AsyncIterator[int]
reveal_type(budget)  # def (team: str) -> typing.Coroutine[Any, Any, decimal.Decimal]
reveal_type(pay)  # def (amount: decimal.Decimal) -> str
reveal_type(Desk().method)  # def (x: int) -> int
reveal_type(Desk.made)  # def (x: int) -> int
reveal_type(Desk().static)  # def (x: int) -> int
bare("1")  # [arg-type]
pay(1.5)  # [arg-type]
Desk().method()  # [call-arg]
audit.gate(policy=bad_policy)  # [arg-type]
audit.gate(policy=policy, wach="7d")  # [call-arg]
"""


def test_mypy_strict_sees_the_functions_own_types(tmp_path):
    (tmp_path / "user.py").write_text(USER_FILE)
    command = [sys.executable, "-m", "mypy", "--strict", "--no-error-summary", "--follow-imports=silent", "user.py"]
    path = os.pathsep.join([str(support.ROOT), str(support.ROOT / "ledger")])
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"MYPYPATH": path})
    said = {}
    for line in done.stdout.splitlines():
        _, number, text = line.split(":", 2)
        if "Revealed type" in text:
            said[int(number)] = text.split('"')[1].replace("builtins.", "")
        elif text.startswith(" error"):
            said[int(number)] = text.split()[-1]
    lines = enumerate(textwrap.dedent(USER_FILE).splitlines(), 1)
    assert said == {number: line.partition("  # ")[2] for number, line in lines if "  # " in line}, done


def test_arguments_are_named_in_the_signatures_order_whatever_the_parameters_are_called():
    def copy(*args, **kwargs): ...

    kinds = inspect.Parameter
    copy.__signature__ = inspect.Signature(
        [
            kinds("from", kinds.POSITIONAL_ONLY),
            kinds("_0", kinds.POSITIONAL_OR_KEYWORD, default=2),
            kinds("rest", kinds.VAR_POSITIONAL),
            kinds("mode", kinds.KEYWORD_ONLY, default="r"),
            kinds("options", kinds.VAR_KEYWORD),
        ]
    )
    audit.tool(copy)(1, mode="w", _0=3, **{"from": 4})
    audit.tool(copy)(1)
    assert column("select args from steps order by started_at") == [
        '{"from":1,"_0":3,"rest":[],"mode":"w","options":{"from":4}}',
        '{"from":1,"_0":2,"rest":[],"mode":"r","options":{}}',
    ]
