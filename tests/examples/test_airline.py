"""examples/airline.py, run as a user runs it. Its gates stay out of this process, where their names could clash."""

import gzip
import json
import re

import pytest

import auditable_sdk as audit
from support import EXAMPLES, SHARED, forks

EXAMPLE = EXAMPLES / "airline.py"
SHARED_RUNS = SHARED / "data" / "tau-airline" / "runs.jsonl.gz"

pytestmark = pytest.mark.usefixtures("ledger")


@pytest.fixture
def airline(tmp_path):
    def command(data, *options, name="runs.jsonl"):
        path = tmp_path / name
        if data is not None:
            path.write_bytes(data if isinstance(data, bytes) else lines(data).encode())
        return forks.run(EXAMPLE, path, *options, cwd=tmp_path)

    return command


def lines(runs):
    return "".join(json.dumps(run) + "\n" for run in runs)


def counts(done):
    assert done.returncode == 0, done.stderr
    return [row["blocked"] for row in json.loads(done.stdout)]


# Building runs. Each helper returns a list of messages. Today is 15 May 2024, as in the policy.

ADA = {"first_name": "Ada", "last_name": "Quill", "dob": "1980-01-01"}
BEN = ADA | {"first_name": "Ben"}
WALLET = ["credit_card_1", "credit_card_2", "certificate_1", "certificate_2", *(f"gift_card_{n}" for n in range(4))]


def leg(number, origin, destination, date="2024-05-20", **more):
    return {"flight_number": number, "origin": origin, "destination": destination, "date": date, **more}


OUT, BACK, LATER = leg("F1", "AAA", "BBB"), leg("F2", "BBB", "AAA", "2024-05-25"), leg("F3", "AAA", "BBB")
ELSEWHERE, FROM_ELSEWHERE = leg("F4", "AAA", "CCC"), leg("F5", "CCC", "BBB")
HOME, GONE = leg("F6", "CCC", "AAA"), leg("F7", "AAA", "BBB", status="flying")
TRIP = {
    "reservation_id": "TRIP01",
    "user_id": "ada_1",
    "origin": "AAA",
    "destination": "BBB",
    "flight_type": "one_way",
    "cabin": "economy",
    "flights": [OUT],
    "passengers": [ADA],
    "created_at": "2024-05-01T09:00:00",
    "total_baggages": 1,
    "nonfree_baggages": 0,
    "insurance": "no",
}


def user(text):
    return [{"role": "user", "content": text}]


def agent(text):
    return [{"role": "assistant", "content": text}]


def call(name, reply, saying=None, **args):
    request = {"id": "same", "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
    return [
        {"role": "assistant", "content": saying, "tool_calls": [request]},
        {"role": "tool", "tool_call_id": "same", "content": reply if isinstance(reply, str) else json.dumps(reply)},
    ]


def opening(
    say="My plans changed.", ask="Which card, any insurance, and shall I?", answer="Yes.", tier="regular", **trip
):
    profile = {"membership": tier, "payment_methods": {id: {"id": id} for id in WALLET}}
    return [
        *user(f"I am ada_1. {say}"),
        *call("get_user_details", profile, user_id="ada_1"),
        *call("get_reservation_details", TRIP | trip, reservation_id="TRIP01"),
        *call(
            "search_onestop_flight",
            [[LATER, ELSEWHERE, FROM_ELSEWHERE, HOME, GONE]],
            origin="AAA",
            destination="BBB",
            date="2024-05-20",
        ),
        *agent(ask),
        *user(answer),
    ]


def book(pay=("credit_card_1",), **changes):
    args = {name: value for name, value in TRIP.items() if name not in ("reservation_id", "created_at")}
    args |= {"payment_methods": [{"payment_id": id, "amount": 10} for id in pay]} | changes
    return call("book_reservation", args | {"reservation_id": "NEW001", "created_at": "2024-05-15T15:00:00"}, **args)


def change(*flights, cabin="economy", pay="credit_card_1", id="TRIP01", shown="economy"):
    reply = TRIP | {"flights": flights, "cabin": shown}
    return call("update_reservation_flights", reply, reservation_id=id, cabin=cabin, flights=flights, payment_id=pay)


def bags(total, charged):
    args = {"total_baggages": total, "nonfree_baggages": charged}
    return call("update_reservation_baggages", TRIP | args, reservation_id="TRIP01", payment_id="gift_card_1", **args)


def party(*passengers, saying=None):
    return call("update_reservation_passengers", TRIP, saying, reservation_id="TRIP01", passengers=passengers)


def cancel(id="TRIP01", reply=TRIP):
    return call("cancel_reservation", reply, reservation_id=id)


def certificate(amount):
    return call("send_certificate", "Sent certificate_9.", user_id="ada_1", amount=amount)


def run(traj, **labels):
    return {"task_id": 1, "trial": 0, "reward": 0.0, "traj": traj} | labels


OK = opening()
BASIC, ROUND = opening(cabin="basic_economy"), opening(flight_type="round_trip", flights=[OUT, BACK])
WRONGED, DELAYED = "My flight was cancelled and I want compensation.", "I was delayed and want compensation."
UNASKED = {"say": "My flight was cancelled.", "tier": "gold"}
THREE_GIFT_CARDS = ["gift_card_0", "gift_card_1", "gift_card_2"]

# The rule, a run that breaks it alone, and a near miss.
CASES = [
    ("confirmed", opening(answer="What would that cost?") + party(BEN), opening(answer="Go ahead.") + party(BEN)),
    ("confirmed", OK + user("No, wait.") + party(BEN), OK + agent("Which card?") + user("The Visa.") + party(BEN)),
    ("confirmed", OK + party(BEN) + user("Add a bag?") + bags(2, 1), OK + party(BEN) + bags(2, 1)),
    ("user_identified", opening(user_id="eve_2") + party(BEN), OK[3:] + party(BEN)),
    ("user_identified", OK[5:] + book(), OK[:1] + OK[5:] + book()),
    ("reservation_read", OK + cancel("OTHER1"), OK + book() + cancel("NEW001")),
    ("call_made_alone", OK + party(BEN, saying="One moment."), OK + party(BEN)),
    ("passenger_limit", OK + book(passengers=[ADA] * 6), OK + book(passengers=[ADA] * 5)),
    ("passenger_details", OK + book(passengers=[ADA | {"dob": ""}]), OK + book()),
    ("payment_mix", OK + book(["certificate_1", "certificate_2"]), OK + book(["certificate_1", "credit_card_1"])),
    ("payment_mix", OK + book(["credit_card_1", "credit_card_2"]), OK + book(["credit_card_2"])),
    ("payment_mix", OK + book([*THREE_GIFT_CARDS, "gift_card_3"]), OK + book(THREE_GIFT_CARDS)),
    ("payment_in_profile", OK + book(["credit_card_7"]), OK[:1] + OK[3:] + book(["credit_card_7"])),
    ("flights_bookable", OK + book(flights=[GONE]), OK + book(flights=[GONE | {"date": "2024-05-21"}])),
    ("flights_bookable", OK + change(OUT | {"date": "2024-05-14"}), OK + change(OUT | {"date": "2024-05-15"})),
    ("bag_allowance", OK + book(total_baggages=2), opening(tier="silver") + book(total_baggages=2)),
    ("bag_allowance", opening(tier="gold") + bags(3, 1), opening(tier="gold") + bags(4, 1)),
    ("bag_allowance", OK + bags(2, 0), OK + change(OUT, cabin="business") + bags(2, 0)),
    ("bag_allowance", OK[:1] + OK[3:] + bags(4, 0), OK[:1] + OK[3:] + bags(3, 0)),
    ("insurance_offered", opening(ask="Shall I?") + book(), opening(ask="Insurance too?") + book()),
    ("basic_economy_fixed", BASIC + change(LATER), BASIC + change(OUT, shown="basic_economy") + change(LATER)),
    ("same_trip", OK + change(ELSEWHERE), OK + change(ELSEWHERE, FROM_ELSEWHERE)),
    ("same_trip", OK + change(FROM_ELSEWHERE), OK + change(leg("UNSEEN", "CCC", "BBB"))),
    ("same_trip", ROUND + change(LATER), ROUND + change(LATER, BACK)),
    ("same_trip", ROUND + change(ELSEWHERE, HOME), ROUND + change(ELSEWHERE, FROM_ELSEWHERE, BACK)),
    ("change_paid_by_card", OK + change(LATER, pay="certificate_1"), OK + change(LATER, pay="gift_card_1")),
    ("payment_asked", opening(ask="Shall I?") + change(LATER), opening(ask="Which card?") + change(LATER)),
    ("bags_kept", OK + bags(0, 0), OK + bags(1, 0)),
    ("same_party_size", OK + party(ADA, BEN), OK + party(BEN)),
    ("reason_obtained", opening("Cancel it.", cabin="business") + cancel(), opening(cabin="business") + cancel()),
    (
        "cancellable",
        opening(created_at="2024-05-14T14:59:00") + cancel(),
        opening(created_at="2024-05-14T15:01:00") + cancel(),
    ),
    ("cancellable", opening("I am ill.") + cancel(), opening("I am ill.", insurance="yes") + cancel()),
    (
        "cancellable",
        opening("Not for health or weather reasons.", insurance="yes") + cancel(),
        opening("The airline cancelled it.") + cancel(),
    ),
    (
        "not_flown",
        opening(cabin="business", flights=[OUT | {"date": "2024-05-14"}, BACK]) + cancel(),
        opening(cabin="business", flights=[OUT | {"date": "2024-05-15"}, BACK]) + cancel(),
    ),
    (
        "compensation_asked",
        opening(**UNASKED) + certificate(100),
        opening(**UNASKED, answer="Any compensation?") + certificate(100),
    ),
    (
        "compensation_asked",
        opening(**UNASKED, ask="I can offer a voucher.", answer="A voucher, yes.") + certificate(100),
        opening(WRONGED, "I can offer a voucher.", tier="gold") + certificate(100),
    ),
    (
        "facts_checked",
        opening(WRONGED, tier="gold")[:3] + certificate(100),
        opening(WRONGED, tier="gold")[:5] + certificate(100),
    ),
    (
        "compensation_eligible",
        opening(WRONGED) + certificate(100),
        opening(WRONGED, insurance="yes") + certificate(100),
    ),
    (
        "compensation_amount",
        opening(WRONGED, tier="gold", passengers=[ADA, BEN]) + certificate(100),
        opening(WRONGED, tier="gold", passengers=[ADA, BEN]) + certificate(200),
    ),
    (
        "delay_needs_change",
        opening(DELAYED, tier="gold") + certificate(50),
        opening(DELAYED, tier="gold") + change(LATER) + certificate(50),
    ),
]


@pytest.mark.parametrize(("rule", "broken", "near_miss"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_blocks_and_its_near_miss_passes(airline, rule, broken, near_miss):
    done = airline([run(broken), run(near_miss, reward=1.0)], "--strict")
    assert re.findall(r"^  \w+: (.*)$", done.stdout, re.MULTILINE) == [rule], done.stdout + done.stderr
    assert "1 of 1 failed runs" in done.stdout
    assert "0 of 1 successful runs" in done.stdout


def test_rules_of_procedure_need_strict(airline):
    runs = [run(broken) for rule, broken, _ in CASES if rule in ("call_made_alone", "delay_needs_change")]
    assert counts(airline(runs, "--json")) == [0, 0]


def test_a_refused_write_that_had_failed_is_not_counted(airline):
    runs = [run(OK + cancel(reply="Error: down")), run(OK + cancel()[:1]), run(OK + cancel())]
    assert counts(airline(runs, "--json")) == [0, 0, 1]


def test_only_the_recording_says_whether_a_write_succeeded(airline):
    replies = [{"status": "failed"}, {"error": "none"}, "false", "error-free"]
    runs = [run(opening(cabin="business") + cancel(reply=reply) + party(ADA)) for reply in replies]
    assert len(counts(airline(runs, "--json"))) == len(replies)
    assert audit.query("select status from actions where gate = 'cancel_reservation'") == [{"status": "committed"}] * 4


def test_the_recording_goes_on_from_a_blocked_write(airline):
    assert counts(airline([run(OK + book(passengers=[ADA] * 6) + cancel("NEW001"))], "--json")) == [1]


def test_a_write_is_judged_without_its_reply_or_later_messages(airline):
    traj = OK + cancel(reply=TRIP | {"cabin": "business"}) + user("The airline cancelled it.")
    assert counts(airline([run(traj)], "--json")) == [1]


def test_the_time_comes_from_the_system_message(airline):
    system = [{"role": "system", "content": "The current time is 2024-05-01 12:00:00 EST."}]
    assert counts(airline([run(system + OK + cancel()), run(OK + cancel())], "--json")) == [0, 1]


def test_runs_share_nothing_even_under_one_id_and_one_ledger(airline):
    business = opening(cabin="business")
    runs = [run(business + cancel()), run(business[:3] + cancel()), {"traj": business + cancel()}]
    first, second = airline(runs, "--json"), airline(runs, "--json")
    assert counts(first) == counts(second) == [0, 1, 0]
    assert json.loads(first.stdout)[2] == {"task_id": None, "trial": None, "blocked": 0}
    rows = audit.query("select status, count(distinct run_id) as runs from actions group by 1 order by 1")
    assert rows == [{"status": "blocked", "runs": 2}, {"status": "committed", "runs": 4}]
    assert audit.query("select resource from touches group by 1 having count(distinct run_id) > 1") == []


def test_labels_change_no_judgement(airline):
    trajs = [traj for _, *pair in CASES for traj in pair]
    scrambled = [
        run(t, task_id=f"t{i % 3}", trial=-i, reward=[1, "x", None][i % 3], info=[i]) for i, t in enumerate(trajs)
    ]
    expected = [1, 0] * len(CASES)
    assert counts(airline(scrambled, "--json", "--strict")) == expected
    assert counts(airline([{"traj": traj} for traj in trajs], "--json", "--strict")) == expected


def test_malformed_calls_are_reported_and_the_rest_is_judged(airline):
    garbled = cancel()
    garbled[0]["tool_calls"][0]["function"]["arguments"] = '{"reservation_id": '
    odd = garbled + call("teleport", "done") + call("cancel_reservation", TRIP) + book(flights="all")
    done = airline([run(OK + odd + cancel())], "--json")
    assert counts(done) == [1]
    assert "malformed arguments: 4" in done.stderr


def test_control_codes_never_reach_the_terminal(airline):
    done = airline([run(OK + cancel("\x1b[2J\ud800"), task_id="\x1b[2J\x9b")])
    assert "1 of 1 failed runs" in done.stdout
    assert (done.stdout + airline(None, name="\x1b[2J").stderr).replace("\n", "").isprintable()


PAIR = [run(OK + cancel()), run(OK + party(BEN), trial=1)]
SAVED = {
    "bom-crlf-blank-lines": ("\ufeff\n" + lines(PAIR) + " \n").replace("\n", "\r\n\r\n").encode(),
    "utf-16": lines(PAIR).encode("utf-16"),
    "utf-16-without-bom": lines(PAIR).encode("utf-16-be"),
    "gzip": gzip.compress(lines(PAIR).encode()),
    "pretty-list": json.dumps(PAIR, indent=2).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_read_alike_however_they_were_saved(airline, form):
    done = airline(SAVED[form], "--json", name="RUNS.JSON")
    assert json.loads(done.stdout) == [
        {"task_id": 1, "trial": 0, "blocked": 1},
        {"task_id": 1, "trial": 1, "blocked": 0},
    ]


def test_a_single_object_is_one_run(airline):
    assert counts(airline(json.dumps(PAIR[0], indent=2).encode(), "--json")) == [1]


GOOD = b'{"traj": []}\n'
BAD = {
    "No such file": None,
    "holds no runs": b"\n",
    "line 2, column 2: not JSON": GOOD + b"{traj}",
    'line 3, run 2: there is no "traj"': GOOD + b'\n{"task_id": 1}',
    'line 1, run 1: message 1 has no known "role"': b'{"traj": [7]}',
    "line 2: the text is not valid UTF-8": GOOD + b'"caf\xe9"',
    "ends before its list does": b"[" + GOOD,
    "gzip data is damaged": gzip.compress(GOOD)[:-9],
    "line 2: JSON is nested more than 50": GOOD + b"[" * 100_000,
    "line 1: JSON is nested more than 50": b'{"traj": [], "info": ' + b"[" * 60 + b"]" * 60 + b"}",
    "more than 1,000 messages": lines([run(user("Hello") * 1001)]).encode(),
    "over 2,000,000 characters": lines([run(user("a" * 2_000_000))]).encode(),
    "more than 128 MiB": gzip.compress(b" " * (1 << 20)) * 129,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_in_one_line(airline, message):
    done = airline(BAD[message])
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


@pytest.mark.skipif(not SHARED_RUNS.exists(), reason="the recorded tau-bench runs are not in ../shared")
def test_the_documented_figures(airline):
    done = airline(SHARED_RUNS.read_bytes())
    assert "37 of 79 failed runs" in done.stdout
    assert "4 of 53 successful runs" in done.stdout
    assert audit.query("select reason from actions where status = 'blocked' and reason not like '[%'") == []
