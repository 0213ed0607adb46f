"""A decorated function stays decorated, or the attempt to lose its decorator fails."""

import functools
import sys
import textwrap

import pytest

import auditable_sdk as audit
import support
from support import allow, optional, statuses

pytestmark = pytest.mark.usefixtures("ledger")

DECORATORS = {
    "gate": "audit.gate(policy=lambda state, action: (False, 'never'))",
    "tool": "audit.tool",
    "source": "audit.source('thing')",
}


@pytest.fixture(params=["tool", "gate", "source"])
def wrap(request):
    return {"tool": audit.tool, "gate": audit.gate(policy=allow), "source": audit.source("thing")}[request.param]


@pytest.mark.parametrize("decorator", DECORATORS)
def test_a_function_of_a_script_is_not_pickled_by_value(decorator):
    out = support.python(f"""
        import cloudpickle, functools, pickle
        @{DECORATORS[decorator]}
        def pay(): pass
        def closing(inner): return lambda: inner()
        for thing in pay, lambda: pay(), closing(pay), functools.partial(pay), {{"tools": [pay]}}:
            try:
                cloudpickle.dumps(thing)
            except pickle.PicklingError as error:
                print(error)
        cloudpickle.dumps(pay.__wrapped__)
    """)
    assert out.count("pay cannot be pickled by value") == 5


@pytest.mark.parametrize("library", ["cloudpickle", "dill"])
def test_closures_methods_and_classes_are_not_pickled_by_value(library):
    pytest.importorskip(library)
    out = support.python(f"""
        import pickle, {library}
        class Desk:
            @audit.tool
            def pay(self): pass
        class Office:
            @classmethod
            @audit.tool
            def pay(cls): pass
        def factory():
            @{DECORATORS["gate"]}
            async def pay(): pass
            return pay
        things = [Desk, Desk(), Desk().pay, Desk.pay, Office, Office.pay, factory()]
        while things:
            try:
                {library}.dumps(things.pop())
            except pickle.PicklingError as error:
                print(error)
    """)
    assert out.count("pay cannot be pickled by value") == 7


def test_a_gate_of_a_module_reaches_a_joblib_worker_as_a_gate(tmp_path):
    (tmp_path / "shop.py").write_text(f"import auditable_sdk as audit\n@{DECORATORS['gate']}\ndef pay(): pass")
    out = support.python("""
        import joblib, shop
        try:
            joblib.Parallel(n_jobs=2)([joblib.delayed(shop.pay)()])
        except audit.ActionBlocked as error:
            print(error.reason)
    """)
    assert out == "never\n" and statuses() == ["blocked"]


def test_a_method_decorated_under_another_name_is_unpickled_with_its_decorator():
    support.python("""
        import pickle
        class Desk:
            def _pay(self): pass
            pay = audit.tool(_pay)
        pickle.loads(pickle.dumps(Desk().pay))()
    """)
    assert support.column("select name from steps") == ["_pay"]


def pydantic_agent():
    from pydantic_ai import Agent

    return Agent("test").tool_plain


def pydantic_toolset():
    from pydantic_ai import FunctionToolset

    return FunctionToolset().tool_plain(retries=2)


def standalone_fastmcp():
    return optional("fastmcp").FastMCP().tool


def registry(keep):
    return lambda: functools.partial(lambda table, function: keep(table, function) or function, {})


HOSTS = {
    "pydantic agent": pydantic_agent,
    "pydantic toolset": pydantic_toolset,
    "fastmcp": standalone_fastmcp,
    "dict": registry(lambda table, function: table.update(pay=function)),
    "rows": registry(lambda table, function: table.update(pay=("Pays.", function))),
}


@pytest.mark.parametrize("host", HOSTS)
def test_it_fails_above_a_decorator_that_keeps_the_function_and_not_beneath(wrap, host):
    register, other = HOSTS[host](), HOSTS[host]()
    with pytest.raises(TypeError, match="directly above the def"):

        @wrap
        @register
        def above() -> str:
            """Pays."""

    @other
    @wrap
    def beneath() -> str:
        """Pays."""

    beneath()
    assert len(support.column("select 1 from steps")) == 1


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        wrapper.calls += 1
        return function(*args, **kwargs)

    wrapper.calls = 0
    return wrapper


def test_it_fails_above_a_hosts_decorator_however_it_is_applied(wrap):
    from pydantic_ai import Agent, RunContext

    agent = Agent("test")

    @agent.tool
    def refund(ctx: RunContext = None) -> str: ...

    with pytest.raises(TypeError, match="directly above the def"):
        wrap(refund)
    with pytest.raises(TypeError, match="directly above the def"):

        @wrap
        @passing
        @agent.tool_plain
        def pay() -> str: ...


def test_it_fails_above_a_registry_in_a_program_with_no_source():
    code = "kept = []\n@audit.tool\n@(lambda f: kept.append(f) or f)\ndef pay(): pass"
    assert "directly above the def" in support.start(code).communicate()[1]


@pytest.mark.parametrize("name", ["passing", "cache", "validate_call", "tenacity", "tool", "staticmethod", "marking"])
def test_a_decorator_that_only_wraps_or_marks_may_be_beneath(wrap, name):
    import pydantic

    beneath = {
        "passing": passing,
        "cache": functools.cache,
        "validate_call": pydantic.validate_call,
        "tenacity": pytest.importorskip("tenacity").retry,
        "tool": audit.tool,
        "staticmethod": staticmethod,
        "marking": lambda function: setattr(function, "marked", True) or function,
    }[name]

    @wrap
    @beneath
    def pay():
        return 7

    assert pay() == 7


def test_a_debuggers_view_of_variables_is_no_registry(tmp_path):
    script = """
        import sys, auditable_sdk as audit
        def trace(frame, event, argument):
            frame.f_locals
            return trace
        sys.settrace(trace)
        @audit.tool
        @(lambda function: function)
        def pay(): return 7
        sys.settrace(None)
        print(pay())
    """
    (tmp_path / "debugged.py").write_text(textwrap.dedent(script))
    assert support.finish(support.spawn([sys.executable, "debugged.py"])) == "7\n"


def test_the_functions_of_a_programs_own_table_can_be_decorated_in_place():
    import pydantic_ai  # noqa: F401

    def pay():
        return 7

    spec = {"description": "Pays.", "fn": pay}
    spec["fn"] = audit.tool(spec["fn"])
    assert spec["fn"]() == 7
