import asyncio
import signal
from decimal import Decimal

import pytest

import auditable_sdk as audit
from auditable_ledger import reader
from support import allow, client, column, open_reviews, python, statuses, verified, wait_until


class Provider:
    """Loses its first reply, after or before acting."""

    def __init__(self, lands=True, **options):
        self.sent, self.calls, self.lands = [], 0, lands
        self.error = TimeoutError("no reply")
        options = {"reconcile": lambda action: "found" if self.sent else None} | options
        self.send = audit.gate(policy=allow, key="send/{n}", name="send", **options)(self._send)

    def _send(self, n):
        self.calls += 1
        if self.lands or self.calls > 1:
            self.sent.append(n)
        if self.calls == 1:
            raise self.error
        return "sent"

    def lose_reply(self):
        with pytest.raises(type(self.error)) as caught:
            self.send(1)
        assert caught.value is self.error
        return self


def test_a_repeat_returns_the_recorded_result_in_any_run(payments, funds):
    first = payments.pay("ops", "1", Decimal("3000.00"))
    with audit.run():
        assert payments.pay(amount=Decimal(3000), invoice="1", team="ops") == first
    assert funds.paid() == ["1"] and statuses() == ["committed"]
    assert column("select status from steps order by seq") == ["ok", "repeated"]


def test_a_key_with_other_arguments_or_from_another_gate_conflicts(payments, funds):
    payments.pay("ops", "1", Decimal(10))
    with pytest.raises(audit.KeyConflict, match="with other arguments") as caught:
        payments.pay("ops", "1", Decimal(11))
    assert [caught.value.action_id] == column("select action_id from actions")
    other = audit.gate(policy=allow, key="pay/{invoice}")(lambda team, invoice, amount: 1 / 0)
    with pytest.raises(audit.KeyConflict, match="by the gate pay"):
        other("ops", "1", Decimal(10))
    assert funds.paid() == ["1"]


def test_with_no_key_each_call_is_a_new_action(ledger):
    sent = []
    send = audit.gate(policy=allow)(sent.append)
    send(1), send(1)
    assert sent == [1, 1]


def test_a_blocked_key_is_free_again_even_for_other_arguments(payments, funds):
    pytest.raises(audit.ActionBlocked, payments.pay, "ops", "1", Decimal(9000))
    payments.pay("ops", "1", Decimal(90))
    assert statuses() == ["blocked", "committed"]


def test_a_compensated_key_is_spent(payments, funds):
    payments.pay("ops", "1", Decimal(3000))
    funds.cut(1)
    audit.sweep()
    funds.cut(-5000)
    with pytest.raises(audit.ActionBlocked, match="was reversed"):
        payments.pay("ops", "1", Decimal(3000))
    assert funds.paid() == ["1"]


def test_a_clean_error_frees_the_key_and_counts_as_no_write(ledger):
    provider = Provider(lands=False, clean_errors=[TimeoutError], writes=["inbox"]).lose_reply()
    assert statuses() == ["failed"] and column("select resource from touches") == []
    assert provider.send(1) == "sent" and provider.sent == [1]


@pytest.mark.parametrize("error", [TimeoutError("x"), StopIteration(), KeyboardInterrupt(), SystemExit(3)])
def test_any_other_exception_propagates_unchanged_and_reconcile_finds_the_result(ledger, error):
    provider = Provider()
    provider.error = error
    provider.lose_reply()
    assert statuses() == ["in_doubt"]
    assert [provider.send(1) for _ in range(5)] == ["found"] * 5
    assert provider.sent == [1] and statuses() == ["committed"] and column("select count(*) from steps") == [6]


def test_not_found_counts_only_after_settle(ledger):
    provider = Provider(lands=False).lose_reply()
    ledger.clock.advance("30s", monotonic=True)
    with pytest.raises(audit.ActionInDoubt, match="may still land") as caught:
        provider.send(1)
    assert [caught.value.action_id] == column("select action_id from actions") and provider.calls == 1
    ledger.clock.advance("31s", monotonic=True)
    assert provider.send(1) == "sent"
    assert statuses() == ["failed", "committed"] and provider.sent == [1]


def test_settle_runs_from_the_end_of_a_slow_call(ledger):
    @audit.gate(policy=allow, key="slow", reconcile=lambda action: None)
    def slow():
        ledger.clock.advance("10m", monotonic=True)
        raise TimeoutError

    pytest.raises(TimeoutError, slow)
    pytest.raises(audit.ActionInDoubt, slow)


def test_a_no_given_before_settle_does_not_count_because_reconcile_was_slow(ledger):
    provider = Provider(lands=False, reconcile=lambda action: ledger.clock.advance("10m", monotonic=True)).lose_reply()
    pytest.raises(audit.ActionInDoubt, provider.send, 1)


@pytest.mark.parametrize("reconcile", [lambda action: 1 / 0, lambda action: False])
def test_a_faulty_reconcile_leaves_the_doubt(ledger, reconcile):
    provider = Provider(reconcile=reconcile, settle=0).lose_reply()
    with pytest.raises(audit.ActionInDoubt, match="reconcile failed"):
        provider.send(1)
    (result,) = audit.sweep()
    assert result.status == "in_doubt" and "reconcile failed" in result.error and provider.calls == 1


def test_with_no_reconcile_one_review_opens_and_nothing_is_retried(ledger):
    provider = Provider(reconcile=None, settle=0).lose_reply()
    for _ in range(5):
        pytest.raises(audit.ActionInDoubt, provider.send, 1)
    assert [(result.verdict, result.status) for result in audit.sweep()] == [("HUMAN_REVIEW", "in_doubt")]
    assert provider.sent == [1] and len(open_reviews()) == 1 and column("select count(*) from steps") == [6]


def test_a_sweep_reconciles(ledger):
    provider = Provider(lands=False).lose_reply()
    assert [result.status for result in audit.sweep()] == ["in_doubt"]
    provider.sent.append(1)
    assert [result.status for result in audit.sweep(dry_run=True)] == ["in_doubt"]
    assert [result.status for result in audit.sweep()] == ["committed"]
    assert provider.send(1) == "found" and audit.sweep() == []


def test_the_intent_is_durable_before_the_effect_and_the_outcome_before_the_return(sidecar):
    def on_disk():
        return [row["status"] for row in reader.rows(client().directory, "select status from actions")]  # no flush

    assert audit.gate(policy=allow)(on_disk)() == ["running"]
    assert on_disk() == ["committed"]


def test_a_crash_after_the_effect_is_in_doubt_and_is_reconciled_then_watched(sidecar, payments, funds):
    python(
        "import payments; die_at('gate.after_effect'); payments.pay('ops', '1', Decimal(2000))", exit=-signal.SIGKILL
    )
    wait_until(lambda: statuses() == ["in_doubt"])
    funds.cut(1500)
    assert [(result.verdict, result.status) for result in audit.sweep()] == [("ROLLBACK", "compensated")]
    assert (funds.paid(), funds.refunded(), funds.left()) == (["1"], ["1"], 1500)
    assert verified().gaps == []


def test_a_cancelled_call_is_in_doubt_once_it_has_started(ledger):
    async def main():
        started = asyncio.Event()

        @audit.gate(policy=allow, key="k", reconcile=lambda action: "found")
        async def send():
            started.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(send())
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and statuses() == ["in_doubt"]
        assert await send() == "found"

    asyncio.run(main())


def test_cancelling_at_any_moment_leaves_a_true_status_and_no_lease(ledger):
    sent = []

    async def policy(state, action):
        await asyncio.sleep(0)
        return True, ""

    @audit.source("inbox")
    async def inbox():
        await asyncio.sleep(0)
        return len(sent)

    @audit.gate(policy=policy, key="k/{n}", reads={"inbox": "inbox"}, writes=["inbox"], lease_timeout=0)
    async def send(n):
        sent.append(n)

    async def main():
        await send(-1)
        cancelled = 0
        for n in range(120):
            task = asyncio.create_task(send(n))
            await asyncio.sleep(n * n * 1e-6)
            while not task.done():
                task.cancel()
                await asyncio.sleep(0)
            cancelled += task.cancelled()
        return cancelled

    assert asyncio.run(main()) > 0
    assert set(statuses()) <= {"committed", "failed"}
    assert column("select json_extract(args, '$.n') from actions where status = 'committed' order by seq") == sent


def test_an_amount_in_a_key_is_the_same_key_however_it_prints(ledger):
    sent = []
    send = audit.gate(policy=allow, key="send/{amount}")(lambda amount: sent.append(amount))
    for amount in "2080.00", "2080", "2.08E+3", "208", "20.80":
        send(Decimal(amount))
    for amount in 2080, 2080.0, 20.8:
        pytest.raises(audit.KeyConflict, send, amount)
    assert (
        column("select key from actions order by seq") == ["send/2080.00", "send/208", "send/20.80"] and len(sent) == 3
    )


def test_a_denied_call_repeated_six_times_never_runs_and_each_try_is_on_record(payments, funds):
    for _ in range(6):
        pytest.raises(audit.ActionBlocked, payments.pay, "ops", "1", Decimal(9000))
    assert funds.paid() == [] and statuses() == ["blocked"] * 6 and open_reviews() == []


def test_the_same_call_under_two_keys_is_two_effects(payments, funds):
    for invoice in "1212":
        payments.pay("ops", invoice, Decimal(10))
    assert funds.paid() == ["1", "2"] and funds.left() == 2980


def test_a_call_killed_after_its_effect_stays_in_doubt_until_a_person_resolves_it(sidecar, tmp_path):
    code = """
    @audit.gate(policy=lambda state, action: (True, ""), key="once", settle=0)
    def append():
        with open("effects", "a") as file:
            file.write("x")
        os.kill(os.getpid(), signal.SIGKILL)

    try:
        print(append())
    except audit.ActionInDoubt as doubt:
        print(doubt.action_id)
    """
    python(code, exit=-signal.SIGKILL)
    (action_id,) = {python(code).strip() for _ in range(2)}
    assert statuses() == ["in_doubt"] and len(open_reviews()) == 1
    audit.resolve(action_id, happened=True, result="appended", by="finance")
    assert python(code) == "appended\n" and (tmp_path / "effects").read_text() == "x"


def test_clean_errors_do_not_cover_a_refusal_that_left_an_inner_gate_in_doubt(ledger):
    notify = audit.gate(policy=lambda state, action: (False, "no"), name="notify")(lambda: None)
    pay = audit.gate(policy=allow, name="pay_then_notify")(lambda: notify())
    settle = audit.gate(policy=allow, name="settle", key="settle", clean_errors=audit.ActionRefused)(lambda: pay())
    with pytest.raises(audit.ActionBlocked) as refusal:
        settle()
    assert isinstance(refusal.value.doubt, audit.ActionInDoubt)
    assert statuses() == ["in_doubt", "in_doubt", "blocked"]


def test_a_shadow_repeat_keeps_the_key_when_the_first_call_then_fails(ledger):
    paid = []

    def pay(id):
        paid.append(id)
        if len(paid) == 1:
            shadowed(id)
            raise PermissionError

    shadowed = audit.gate(policy=allow, key="{id}", mode="shadow", clean_errors=PermissionError, name="s")(pay)
    pytest.raises(PermissionError, shadowed, 1)
    pytest.raises(audit.KeyConflict, audit.gate(policy=allow, key="{id}", name="e")(lambda id: paid.append(id)), 1)
    assert statuses() == ["failed", "committed"] and paid == [1, 1]
