"""A ledger of each released format must open whole, and verify, for ever. Never regenerate these fixtures.

Their keys were made for them and protect nothing.
"""

import shutil
from decimal import Decimal

import pytest

import auditable_sdk as audit
from support import ROOT, cli_json, statuses, verified

KEY = "auditable/bf30878f8f93c5f9+a206e69d+AaDf8jI/cou4NWUxkuCZtE9e/4uOtp0+jQDo25w13JtA"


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
