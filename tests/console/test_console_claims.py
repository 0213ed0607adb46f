"""The console, the report and the commands say the same of one ledger, and only what is so."""

import re
import shlex
import shutil
from decimal import Decimal

import pytest

import auditable_sdk as audit
import support
from auditable_ledger.directory import Directory
from auditable_sdk import evidence
from auditable_sdk._gate import definition
from auditable_sdk.console import sql
from auditable_sdk.report.audit import build
from auditable_sdk.testing import throwaway_ledger
from support.books import Books
from support.commands import run, run_json
from support.console_scene import Page, busy_day, console, decide, form_of, visitor


def text(client, address):
    return Page(client.get(address)).text


def buttons(client, address):
    return [found["value"] for tag, found in Page(client.get(address)).tags if found.get("name") == "answer"]


def listed(client, show):
    return re.findall(r'href="run\?id=([\w-]+)"', client.get(f"runs?show={show}").text)


def rules(run_id):
    return [found.rule for found in build(run_id).findings]


def only_action():
    (action,) = support.column("select action_id from actions")
    return action


@pytest.mark.parametrize("imported", [True, False])
def test_a_gate_that_cannot_reverse_says_so_and_takes_a_reversal_by_hand(ledger, client, imported):
    with audit.run("r"):
        books = Books(compensate=None).then(2000, cut=1500)
    audit.sweep()
    if not imported:
        del definition.registry["pay"]
    assert "This gate cannot reverse it" in text(client, "reviews")
    assert buttons(client, "reviews") == ["approve", "reversed"]
    assert "cannot reverse it" in decide(client, form_of(client), "reject", 400).text
    assert "its gate cannot" in run("review", "list") and "review reject" not in run("review", "list")
    run("review", "reject", only_action(), exit=2)
    assert "--reversed" in build("r").todo[0].command

    form = form_of(client)
    books.left["ops"] += 2000
    decide(client, form, "reversed", note="Refunded at the bank.")
    assert support.statuses() == ["compensated"] and "Nothing waits" in text(client, "reviews")
    assert "pay reversed finance Refunded at the bank." in text(client, "decided")
    report = build("r")
    assert (report.verdict, [(r.by, r.status) for r in report.recoveries]) == (
        "RECOVERED",
        [("finance", "compensated")],
    )


def test_a_reversal_by_hand_needs_no_review_and_no_sweep_repeats_it(desk, client):
    for invoice in "12":
        desk.handle(invoice, "1000")
    first, second = support.column("select action_id from actions order by seq")
    assert buttons(client, f"action?id={first}") == ["reversed"]
    decide(client, form_of(client, f"action?id={first}"), "reversed")
    assert "say one of" in run("review", "resolve", second, "--reversed", "--happened", exit=2)
    run("review", "resolve", second, "--reversed", "--by", "erin", "--note", "Sent back.")
    desk.budgets["ops"]["remaining"] = Decimal(-5000)
    audit.sweep()
    assert support.statuses() == ["compensated"] * 2 and desk.refunded == []
    assert "pay/2 reversed erin Sent back." in text(client, "decided") and buttons(client, f"action?id={first}") == []


def test_runs_are_shown_as_they_ended(sidecar):
    pay = audit.gate(name="pay", policy=support.allow)(lambda: None)
    refuse = audit.gate(name="refuse", policy=support.deny)(lambda: None)
    with pytest.raises(KeyError), audit.run("died"):
        pay()
        raise KeyError("amount")
    with pytest.raises(audit.ActionBlocked), audit.run("denied"):
        refuse()
    with audit.run("finished"):
        pay()
    support.python("with audit.run('killed'), audit.step('graph', kind='graph'): os.kill(os.getpid(), 9)", exit=-9)
    support.wait_until(lambda: support.column("select status from runs where run_id = 'killed'") == ["interrupted"])
    expected = {
        "going": ("running", "IN_PROGRESS"),
        "killed": ("interrupted", "FINDINGS"),
        "finished": ("ok", "CLEAN"),
        "denied": ("refused", "REFUSED"),
        "died": ("crashed", "FINDINGS"),
    }
    with console() as link, visitor(link) as client:
        with audit.run("going"):
            pay()
            for name, (word, verdict) in expected.items():
                assert f"{name} {word}" in text(client, "runs") and re.search(f"{name} .* {word}", run("runs"))
                assert re.search(f"{name} {word} .* {verdict} ", text(client, f"run?id={name}"))
                assert re.search(f"status +{word}", run("show", name))
            shown = [listed(client, show) for show in ("running", "crashed", "interrupted", "paused")]
            assert shown == [["going"], ["died"], ["killed"], []]
            before = client.get("pulse?of=run&id=going").json()
        assert client.get("pulse?of=run&id=going").json() != before and build("going").verdict == "CLEAN"
    assert "The run crashed: KeyError: 'amount'" in build("died").todo[0].text
    assert [step.status for step in build("killed").graph.steps] == ["interrupted"]
    assert {"run_id": "died", "status": "error"}.items() <= run_json("runs")[-1].items()


def test_a_lone_call_that_is_refused_has_not_crashed(ledger, client):
    pytest.raises(audit.ActionBlocked, audit.gate(name="refuse", policy=support.deny)(lambda: None))
    assert (build().ending, build().verdict, listed(client, "crashed")) == ("refused", "REFUSED", [])


def test_a_run_that_stopped_at_a_hold_is_not_clean(ledger):
    send = audit.gate(name="send", policy=support.needs_approval)(lambda: None)
    with pytest.raises(audit.ReviewRequired), audit.run("r"):
        send()
    assert (build("r").ending, build("r").verdict) == ("paused", "NEEDS_REVIEW")
    audit.approve(only_action(), by="finance")
    audit.sweep(run_approved=True)
    assert (support.statuses(), build("r").verdict) == (["committed"], "FINDINGS")
    assert "The run is paused" in build("r").headline


@pytest.mark.sqlite_only
def test_a_run_whose_end_was_never_recorded_is_not_clean(tmp_path):
    shutil.copytree(support.ROOT / "tests/fixtures/format-3", tmp_path / "old")
    with throwaway_ledger(tmp_path / "old"), console() as link, visitor(link) as client:
        names = [row["run_id"] for row in run_json("runs") if row["status"] is None]
        assert names and all("unknown_end" in rules(name) for name in names)
        assert "unknown" in text(client, "runs") and listed(client, "running") == []


def test_a_watch_that_no_sweep_judged_is_not_clean(desk, ledger):
    desk.handle("swept", "10")
    audit.sweep()
    desk.handle("missed", "10")
    assert [build(f"invoice-{name}").verdict for name in ("swept", "missed")] == ["CLEAN", "IN_PROGRESS"]
    ledger.clock.advance("8d")
    assert (build("invoice-swept").verdict, build("invoice-missed").verdict) == ("CLEAN", "FINDINGS")
    assert rules("invoice-missed") == ["unswept_watch"]


@pytest.mark.parametrize("finder", ["console", "verify", "report"])
def test_a_failed_check_is_warned_of_everywhere_until_one_passes(ledger, desk, client, finder):
    desk.handle("1", "10")
    form, warning = Page(client.get("integrity")).forms[0], "has not passed since: record"
    pages = "reviews", "decided", "runs", "run?id=invoice-1", f"action?id={only_action()}", "resources", "sql"
    commands = ["runs"], ["show", "pay/1"], ["sql", "select 1"], ["review", "list"], ["nine", "--run", "invoice-1"]

    def set_cost(cost):
        support.stop_ledger()
        with support.database(ledger) as db:
            db.execute(f"update actions set cost = {cost}")

    def check(exit):
        return client.post("verify", data=form) if finder == "console" else run(finder, exit=exit)

    set_cost(1)
    check(1)
    run("verify", "--chain")  # which does not look at the tables
    with console() as link, visitor(link) as restarted:
        assert all(warning in text(restarted, page) for page in pages)
    assert warning in client.get("pulse").json()["warning"] and all(warning in run(*words) for words in commands)
    assert {build("invoice-1", verify=scope).verdict for scope in ("run", "none")} == {"UNVERIFIED"}
    set_cost(10)
    assert warning in text(client, "runs")
    check(0)
    assert warning not in text(client, "run?id=invoice-1") + run("runs") and build("invoice-1").integrity.ok


def test_a_report_does_not_clear_a_failure_against_what_was_kept_elsewhere(desk):
    desk.handle("1", "10")
    with throwaway_ledger():
        support.echo(1)
        other = run("key").strip()
    run("verify", "--as-is", "--key", other, exit=1)
    assert build().integrity.ok
    run("verify", "--key", other, exit=1)
    assert build().verdict == "UNVERIFIED"
    run("verify")
    assert build().integrity.ok


def test_a_console_that_may_not_write_to_the_ledger_warns_all_the_same(ledger, desk, client, monkeypatch):
    def refuse(*args, **options):
        raise PermissionError

    desk.handle("1", "10")
    support.stop_ledger()
    with support.database(ledger) as db:
        db.execute("update actions set cost = 1")
    monkeypatch.setattr(Directory, "publish", refuse)
    client.post("verify", data=Page(client.get("integrity")).forms[0])
    assert "has not passed since" in text(client, "runs")


def held_transfer():
    """Its policy always asks, and it reads an account that it does not write."""
    account, sent = {"iban": "A"}, []
    audit.source("payee")(lambda: dict(account))

    def ask(state, action):
        raise audit.ReplayUndecidable("check the account")

    send = audit.gate(name="send", reads={"to": "payee"}, policy=ask, key="k")(lambda: sent.append(account["iban"]))
    pytest.raises(audit.ReviewRequired, send)
    account["iban"] = "B"
    return account, send, sent


@pytest.mark.parametrize(("at_the_retry", "expected"), [("B", ["B"]), ("A", []), ("C", [])])
@pytest.mark.parametrize("way", ["console", "command"])
def test_an_approval_is_for_the_state_that_was_shown(ledger, client, way, at_the_retry, expected):
    account, send, sent = held_transfer()
    if way == "console":
        decide(client, form_of(client), "approve")
    else:
        command = shlex.split(re.search("to approve +auditable (.*)", run("review", "list", "support"))[1])
        account["iban"] = "D"
        assert "has moved since it was listed" in run(*command, exit=2)
        account["iban"] = "B"
        run(*command)
    account["iban"] = at_the_retry
    if expected:
        send()
    else:
        pytest.raises(audit.ReviewRequired, send)
    assert sent == expected


def test_a_payment_approved_on_a_budget_that_was_cut_meanwhile_is_paid(desk, client):
    desk.handle("1", "2500")
    desk.budgets["ops"]["remaining"] = Decimal(9000)
    decide(client, form_of(client), "approve")
    assert desk.handle("1", "2500") is None and desk.paid == ["1"]


def test_a_page_that_could_not_show_the_live_state_claims_nothing_and_decides_nothing_once_it_can(desk, client):
    desk.handle("1", "2500")
    desk.on_read = lambda: 1 / 0
    form, listing = form_of(client), run("review", "list")
    assert "has not changed" not in text(client, "reviews")
    assert "none on record" in listing and "raised ZeroDivisionError" in listing and "name your gates" not in listing
    desk.on_read = lambda: None
    desk.budgets["ops"]["remaining"] = Decimal(3000)
    page = decide(client, form, "approve", 409, regardless="1")
    assert "True now remaining changed 12000.00 3000" in page.text and support.statuses() == ["pending_review"]
    decide(client, page.forms[0], "approve")
    assert support.statuses() == ["approved"]


def test_an_action_whose_process_was_killed_waits_like_any_review_and_is_listed_once_decided(sidecar):
    code = """
        with audit.run("r"):
            audit.gate(name="wire", policy=lambda *_: (True, ""))(lambda: os.kill(os.getpid(), 9))()
    """
    support.python(code, exit=-9)
    support.wait_until(lambda: support.statuses() == ["in_doubt"])
    assert support.open_reviews() == []
    assert [(r["action_id"], r["answers"]) for r in run_json("review", "list")] == [(only_action(), ["resolve"])]
    with console() as link, visitor(link) as client:
        shown = text(client, "reviews")
        assert "nobody knows whether it happened" in shown and "Nothing waits" not in shown
        assert client.get("pulse").json()["waiting"] == 1 and listed(client, "review") == ["r"]
        assert "is in the ledger" in decide(client, form_of(client), "did_not_happen", note="Not at the bank.").text
        assert "wire did_not_happen finance Not at the bank." in text(client, "decided")
        assert client.get("pulse").json()["waiting"] == 0


def test_a_days_cost_says_how_many_were_erased(desk):
    for invoice, amount in ("1", "177"), ("2", "100"), ("3", "97"):
        desk.handle(invoice, amount, payee="Kept" if invoice == "1" else "Private Person")
    evidence.erase(text="Private Person", by="privacy", force=True)
    (day,) = audit.query(sql.QUESTIONS["What did each day cost?"])
    assert (day["actions"], day["known_cost"], day["unknown_costs"]) == (3, 177, 2)


def everywhere(client, action):
    """Each place that gives the status of `pay/1`."""
    pages = f"action?id={action}", "decided", "runs", "run?id=invoice-1", "rested?name=budget/ops"
    found = [text(client, page) for page in (*pages, "resource?name=budget/ops", f"reviews?done={action}")]
    return [*found, run("show", "pay/1"), run("show", "invoice-1"), run("report", "invoice-1")]


def test_an_approval_that_has_expired_is_shown_so(ledger, desk, client):
    action = desk.handle("1", "2500")
    assert "is in the ledger" not in text(client, f"reviews?done={action}")
    audit.approve(action, by="finance")
    assert not any("expired" in shown for shown in everywhere(client, action))
    before = client.get("pulse").json()
    ledger.clock.advance("2d")
    assert all("expired" in shown for shown in everywhere(client, action)) and client.get("pulse").json() != before
    assert build().verdict == "FINDINGS" and "--run-approved" not in run("report")
    desk.handle("1", "2500")
    assert "is in the ledger" not in text(client, f"reviews?done={action}")


def test_a_rejected_commit_is_shown_as_pending_until_it_is_reversed(desk, client):
    desk.handle("1", "1000")
    desk.budgets["ops"]["remaining"] = Decimal(-500)
    audit.sweep(max_compensations=0)
    assert "not reversed until the next sweep" in run("review", "reject", action := only_action())
    assert all("reversal pending" in shown.lower() for shown in everywhere(client, action))
    audit.sweep()
    assert not any("reversal pending" in shown.lower() for shown in everywhere(client, action))


def test_advice_fits_what_happened(desk):
    busy_day(desk)
    for name in "invoice-4469", "invoice-4470", "invoice-4472":
        shown = run("report", name, "--json") + run("nine", "--run", name)
        assert not re.search("Hold the output|Stop the agent|beyond its authority|high-risk rule", shown)
    assert "red_line" not in rules("invoice-4469") and "ALERT" not in run("report", "invoice-4469")
    assert "a gate or a person refused its call" in run("nine", "--run", "invoice-4470")
    for name in "invoice-4469", "invoice-4470":
        evidence.erase(run=name, by="privacy", force=True)
        shown = run("report", name, "--json")
        assert "the reason was erased" in shown and "no reason was recorded" not in shown


def test_the_review_list_does_not_invent_what_the_agent_saw(ledger):
    account, _, _ = held_transfer()
    (review,) = run_json("review", "list")
    assert (review["snapshot"], review["unread"], review["difference"]) == ({}, ["payee"], "payee: iban was A, is B")
    account["iban"] = "A"
    shown = run("review", "list")
    assert re.search("the agent never read +payee", shown) and not re.search("agent saw|difference", shown)
