"""Gates and sources on methods, and arguments that are not compared."""

import asyncio
import gc
import json
import sqlite3
from types import SimpleNamespace

import pytest

import auditable_sdk as audit
from support import allow, column, deny, needs_approval, python, statuses

SERVICE = """
import json, pathlib
import auditable_sdk as audit

def add_back(state, action):
    return {"left": state["left"] + action.args["amount"]}

class Billing:
    def __init__(self, tenant):
        self.tenant, self.file = tenant, pathlib.Path(f"{tenant}.json")

    @audit.source("budget/{self.tenant}")
    def left(self):
        return json.loads(self.file.read_text())

    def add(self, amount):
        self.file.write_text(str(json.loads(self.file.read_text()) + amount))

    @audit.gate(reads={"left": "budget/{self.tenant}"}, writes=["budget/{self.tenant}"], key="pay/{self.tenant}/{id}",
                policy=lambda state, action: (state["left"] >= action.args["amount"], "budget"), watch="1d",
                rewind=add_back, compensate=lambda action: action.instance.add(action.args["amount"]))
    def pay(self, id, amount):
        self.add(-amount)
        return self.tenant
"""


@pytest.fixture
def billing(ledger, tmp_path):
    (tmp_path / "service.py").write_text(SERVICE)
    for tenant in "acme", "globex":
        (tmp_path / f"{tenant}.json").write_text("100")
    scope = {"__name__": "service"}
    exec(SERVICE, scope)
    return scope["Billing"]


def held(function, *args):
    return pytest.raises(audit.ReviewRequired, function, *args).value.action_id


def test_tenants_share_neither_keys_nor_state(billing):
    acme, globex = billing("acme"), billing("globex")
    assert [acme.pay(1, 80), globex.pay(1, 70), billing.pay(acme, 1, 80)] == ["acme", "globex", "acme"]
    assert (acme.left(), globex.left()) == (20, 30)
    assert column("select args from actions")[0] == '{"id":1,"amount":80,"self":{"tenant":"acme"}}'
    assert column("select resource from touches join steps using (step_id) where name = 'left' order by 1") == [
        "budget/acme",
        "budget/globex",
    ]


def test_a_sweep_elsewhere_needs_provide_and_reverses_nothing_without_it(billing):
    globex = billing("globex")
    globex.pay(1, 80)
    globex.add(-50)
    sweep = "import service; {}; print([(r.status, r.error) for r in audit.sweep()])"
    assert "audit.provide(Billing, lambda tenant: Billing(tenant))" in python(sweep.format("pass"))
    wrong = "audit.provide(service.Billing, lambda tenant: service.Billing('acme'))"
    assert "does not have the self.tenant" in python(sweep.format(wrong))
    assert statuses() == ["committed"] and column("select count(*) from reviews") == [0]
    assert python(sweep.format("audit.provide(service.Billing, service.Billing)")) == "[('compensated', None)]\n"
    assert (globex.left(), billing("acme").left()) == (50, 100)


def test_a_sweep_here_uses_an_instance_only_while_the_program_keeps_it(billing):
    acme = billing("acme")
    acme.pay(1, 80)
    assert [result.error for result in audit.sweep()] == [None]
    del acme
    gc.collect()
    assert "audit.provide" in audit.sweep()[0].error


def test_a_field_named_only_in_writes_binds_the_approval_and_a_sweep_can_run_it(ledger):
    paid = []

    class Billing:
        def __init__(self, account_id):
            self.account = SimpleNamespace(id=account_id)

        @audit.gate(policy=needs_approval, writes=["credit/{self.account.id}"])
        async def credit(self, amount):
            paid.append((self.account.id, audit.current_action().instance is self))

    audit.approve(held(asyncio.run, Billing("acme").credit(5)), by="ann")
    held(asyncio.run, Billing("globex").credit(5))
    audit.provide(Billing, lambda account_id: Billing(account_id))
    audit.sweep(run_approved=True)
    assert paid == [("acme", True)]


def test_a_subclass_is_another_caller_and_its_own_source_is_asked(ledger):
    class Bank:
        tenant = "acme"

        @audit.source("limit/{self.tenant}")
        def limit(self):
            return 10

        @audit.gate(reads={"limit": "limit/{self.tenant}"}, key="pay/{id}", policy=lambda s, a: (s["limit"] > 0, ""))
        def pay(self, id):
            return id

    class Frozen(Bank):
        def limit(self):
            return 0

    assert Bank().pay(1) == 1
    pytest.raises(audit.KeyConflict, Frozen().pay, 1)
    pytest.raises(audit.ActionBlocked, Frozen().pay, 2)


def test_a_gate_that_reads_another_tenant_does_not_ask_its_own_instance(billing):
    class Transfers(billing):
        @audit.gate(reads={"theirs": "budget/{to}"}, key="t/{self.tenant}", policy=lambda s, a: (False, str(s)))
        def send(self, to):
            pass

    billing("globex").add(5)
    pytest.raises(audit.ActionBlocked, Transfers("acme").send, "globex").match("audit.provide")
    audit.provide(billing, billing)
    pytest.raises(audit.ActionBlocked, Transfers("acme").send, "globex").match("'theirs': 105")


def test_a_sweep_does_not_judge_one_tenant_on_anothers_state(ledger):
    undone = []

    class Shop:
        def __init__(self, tenant):
            self.tenant, self.open = tenant, True

        @audit.source("order/{id}")
        def order(self, id):
            return self.open

        @audit.gate(
            reads={"open": "order/{id}"},
            key="{self.tenant}/{id}",
            policy=lambda state, action: (state["open"], ""),
            watch="1d",
            compensate=lambda action: undone.append(action.instance.tenant),
        )
        def ship(self, id):
            pass

    shops = Shop("acme"), Shop("globex")
    for shop in shops:
        shop.ship(1)
    shops[0].open = False
    assert "not the same to all instances" in audit.sweep()[1].reason and undone == ["acme"]


def test_a_method_must_say_what_tells_instances_apart(ledger):
    class Shop:
        def sell(self, n):
            return n

    for options in {}, {"key": "{n}"}, {"key": "{self}/{n}"}, {"cost": "self.amount"}:
        with pytest.raises(TypeError, match=r'\{self\.tenant\}.*ignore=\["self"\]'):
            audit.gate(policy=allow, **options)(Shop.sell)
    Shop.sell = audit.gate(policy=allow, key="{n}", ignore=["self"])(Shop.sell)
    assert (Shop().sell(2), Shop().sell(2), column("select args from actions")) == (2, 2, ['{"n":2}'])


def test_a_self_under_another_name_is_an_ordinary_argument(ledger):
    class Shop:
        sell = audit.gate(policy=allow, name="sell")(lambda this, n: n)

    pytest.raises(audit.ActionBlocked, Shop().sell, 1).match("its argument this holds a")


def test_class_methods_and_fallbacks(ledger):
    class Shop:
        region = "eu"

        @classmethod
        @audit.source("open/{cls.region}")
        def is_open(cls):
            return cls.region == "eu"

        @classmethod
        @audit.gate(reads={"open": "open/{cls.region}"}, policy=lambda state, action: (state["open"], ""))
        def sell(cls):
            return cls.region

        @audit.gate(policy=deny, ignore=["self"], fallback=lambda self, n: (self.region, n))
        def ship(self, n):
            pass

    class Abroad(Shop):
        region = "us"

    assert Shop.sell() == "eu" and Abroad().ship(3) == ("us", 3)
    pytest.raises(audit.ActionBlocked, Abroad.sell)


def test_an_argument_that_cannot_be_recorded_is_blocked_with_both_remedies(ledger):
    class Client:
        pass

    gate = audit.gate(policy=allow, fallback=lambda action: "paid another way")(lambda order: pytest.fail("it ran"))
    message = r'argument order holds a .*Client.*audit\.register_type.*ignore=\["order"\]'
    pytest.raises(audit.ActionBlocked, gate, {"lines": [Client()]}).match(message)
    assert audit.gate(policy=allow, mode="shadow", name="shadow")(lambda client: "ran")(Client()) == "ran"
    assert column("select verdict from actions order by seq") == ["BLOCK", "BLOCK"]


def test_what_is_ignored_is_recorded_if_it_can_be_and_never_compared(ledger):
    calls = []
    pay = audit.gate(policy=allow, key="{id}", ignore=["db", "note"])(lambda db, id, note: calls.append(note))
    for note in "late", "it was late":
        pay(sqlite3.connect(":memory:"), 1, note)
    assert calls == ["late"]
    assert json.loads(column("select args from actions")[0]) == {"db": "[Connection]", "id": 1, "note": "late"}
    with pytest.raises(ValueError, match="'nope', which is no parameter"):
        audit.gate(policy=allow, ignore=["nope"])(lambda db: 0)


def test_a_field_of_a_hosts_context_counts_and_the_rest_is_never_recorded(ledger):
    from pydantic_ai import Agent, RunContext
    from pydantic_ai.models.test import TestModel

    @audit.gate(policy=needs_approval, key="refund/{order}", writes=["books/{ctx.deps.tenant}"])
    def refund(ctx: RunContext[dict], order: str) -> str:
        return "paid"

    def go(tenant):
        return Agent(TestModel(), tools=[refund]).run_sync("hello", deps={"tenant": tenant, "db": "private"})

    audit.approve(held(go, "acme"), by="ann")
    pytest.raises(audit.KeyConflict, go, "globex")
    assert "the agent must make the call again" in audit.sweep(run_approved=True)[0].error
    assert "paid" in go("acme").output
    assert column("select args from actions") == ['{"order":"a","ctx":{"deps":{"tenant":"acme"}}}']


def test_with_no_key_and_an_ignored_argument_only_the_held_run_spends_the_approval(ledger):
    @audit.gate(policy=needs_approval, ignore=["db"])
    def credit(db, amount):
        return db

    def within(run):
        with audit.run(run):
            return credit(run, 5)

    first = held(within, "acme")
    assert held(within, "acme") == first
    audit.approve(first, by="ann")
    assert held(within, "globex") != first and within("acme") == "acme"
