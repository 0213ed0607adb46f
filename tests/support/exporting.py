"""What the export tests share."""

import os
from decimal import Decimal

from click.testing import CliRunner

import auditable_sdk as audit
from auditable_ledger import clock
from auditable_ledger.tlog.record import Body, Entry, Step
from auditable_sdk._tracing.span import observe
from auditable_sdk._values.encode import capture
from auditable_sdk.cli import main


def export(*args, exit=0, **env):
    env = dict.fromkeys(name for name in os.environ if name.startswith("OTEL_")) | env
    result = CliRunner().invoke(main, ["export", *map(str, args)], env=env, catch_exceptions=False)
    assert result.exit_code == exit, result.output
    return result.stderr if exit else result.stdout


def pay_an_invoice(payments, invoice="4471", amount="2000"):
    with audit.run(f"invoice-{invoice}", agent="payables"):
        payments.get_budget("ops")
        with audit.step("decide", kind="decision", model="claude-x", basis="it is due"):
            pass
        with audit.step("settle", kind="node"):
            payments.pay("ops", invoice, Decimal(amount))


def record_step(run, kind, name, args, result, **fields):
    """A step as a framework integration records it."""
    step = Step(clock.new_id(), "ok", name, clock.now(), kind=kind, **fields)
    observe(
        Entry(Body("step", step.id, clock.now(), run, step=step), None, *(capture(v, []).json for v in (args, result)))
    )
