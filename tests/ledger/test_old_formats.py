"""A ledger of each released format must open whole, and verify, for ever. Never regenerate these fixtures.

Their keys were made for them and protect nothing.
"""

import runpy
import shutil
from decimal import Decimal

import pytest

import auditable_sdk as audit
import outside_verifier
from auditable_sdk.testing import throwaway_ledger
from commands_in_process import run_json
from postgres import execute
from support import EXAMPLES, ROOT, cli_json, statuses, verified

KEY = "auditable/bf30878f8f93c5f9+a206e69d+AaDf8jI/cou4NWUxkuCZtE9e/4uOtp0+jQDo25w13JtA"


@pytest.mark.sqlite_only
def test_format_1(ledger, payments, funds):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", ledger.dir)
    assert cli_json("verify", "--key", KEY)["records"] == 25
    assert statuses() == [
        "committed",
        "compensated",
        "blocked",
        "pending_review",
        "approved",
        "rejected",
        "in_doubt",
        "committed",
    ]
    assert cli_json("show", "pay/kept")["snapshot"] == {"budget": {"remaining": "5000.00"}}

    # Its keys and argument digests still mean the same.
    assert payments.pay("ops", "kept", Decimal("2083.20")) == {"transfer": 2}
    pytest.raises(audit.KeyConflict, payments.pay, "ops", "kept", Decimal(1))
    pytest.raises(audit.ActionBlocked, payments.pay, "ops", "reversed", Decimal(2000))
    payments.pay("ops", "held", Decimal(1))
    assert funds.paid() == ["held"] and verified().key == KEY


FIRST_OF_2 = "auditable/a8b626f95fcebdd6+448d8f4e+AZivz8D6dsEI6WprBXos6ckAQuTTj7E/8XDUAN/O3JJY"


@pytest.mark.sqlite_only
def test_format_2_with_a_rotation_and_erasures(ledger, payments, funds):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-2", ledger.dir)
    held = "--key", FIRST_OF_2, "--checkpoint", ledger.dir / "earlier.checkpoint"
    found = run_json("verify", *held)
    assert (found["records"], found["erased"], found["earlier_keys"]) == (19, 6, [FIRST_OF_2])
    assert outside_verifier.check_ledger(ledger.dir / "ledger.db", FIRST_OF_2) == 19
    found = run_json("verify", ledger.dir / "bundle.json", *held)
    assert (found["run"], found["records"], found["erased"]) == ("invoice-kept", 7, 1)

    assert payments.pay("ops", "kept", Decimal("2083.20")) == {"transfer": 2}
    assert payments.pay("ops", "erased", Decimal(100)) == "[erased]"
    payments.pay("ops", "new", Decimal(1))
    assert funds.paid() == ["new"] and verified().earlier_keys == [FIRST_OF_2]


FIRST_OF_3 = "auditable/c836a28230912f72+e0f378bd+Aenfcjg42WHjYahJYS6kyxY/JpQCrucpS57rwVs9Zf42"


@pytest.mark.sqlite_only
def test_format_3(ledger, payments, funds):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-3", ledger.dir)
    assert run_json("verify", "--key", FIRST_OF_3)["records"] == 12
    assert payments.pay("ops", "kept", Decimal("2083.20")) == {"transfer": 2}
    payments.pay("ops", "blocked", Decimal(1))
    assert funds.paid() == ["blocked"] and verified().key == FIRST_OF_3


def test_format_3_in_postgres_migrated_joined_rotated_erased_and_closed(postgres_server, tmp_path, funds):
    fixture, url = ROOT / "tests" / "fixtures" / "format-3-postgres", postgres_server.url
    execute(url, (fixture / "ledger.sql").read_text())
    shutil.copytree(fixture, tmp_path / "host")
    with throwaway_ledger(tmp_path / "host", store=f"{url}?options=-csearch_path%3Dreleased"):
        held = "--key", FIRST_OF_3, "--checkpoint", fixture / "earlier.checkpoint"
        found = run_json("verify", *held)
        assert (found["records"], found["erased"], found["fleet"]["is_open"]) == (25, 3, False)
        assert [host["revoked"] is not None for host in found["fleet"]["hosts"]] == [False, True, False]
        assert run_json("verify", fixture / "bundle.json", *held)["run"] == "invoice-joined"

        pay = runpy.run_path(str(EXAMPLES / "payments.py"))["pay"]
        assert pay("ops", "kept", Decimal("2083.20")) == {"transfer": 2}
        assert pay("ops", "erased", Decimal(100)) == "[erased]"
        pay("ops", "new", Decimal(1))
        assert funds.paid() == ["new"] and verified().gaps == []
