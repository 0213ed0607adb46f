import json
import re
from itertools import product
from pathlib import Path

import pytest
from click.testing import CliRunner

from auditable_sdk.auditors.nine import audit_session, audit_step, encode_state
from auditable_sdk.cli import main
from support import EXAMPLES
from support.nine_cases import cases, comparable

TOOLS = {"audit_agent_step": audit_step, "audit_agent_session": audit_session, "encode_state": encode_state}
CALM = {"tool_calls": 1, "intent": "reason", "evidence": 3, "citations": 1}


def test_every_reference_case_matches(monkeypatch):
    for case in cases():
        with monkeypatch.context() as patch:
            for name, value in case["env"].items():
                patch.setenv(name, value)
            if case["is_error"]:
                pytest.raises(ValueError, TOOLS[case["tool"]], **case["arguments"])
            else:
                assert comparable(TOOLS[case["tool"]](**case["arguments"])) == case["expected"], case["id"]
    assert len(cases()) >= 95


def test_all_states_round_trip():
    for idx, digits in enumerate(product((-1, 0, 1), repeat=9)):
        state = encode_state(idx=idx)
        assert (state["vector"], state["bal"], state["is_center"]) == (list(digits), idx - 9841, idx == 9841)
        assert encode_state(state["vector_str"]) == encode_state("".join(map(str, digits))) == state
    assert idx == 19682


def test_a_state_can_be_spelled_in_several_ways():
    assert encode_state("111111111")["idx"] == 19682
    assert encode_state("-10-101010-1")["vector"] == [-1, 0, -1, 0, 1, 0, 1, 0, -1]
    same = "012000102", " 0+-000+0- ", "[0, 1, -1, 0, 0, 0, +1, 0, \N{MINUS SIGN}1]", [0, 1, -1, 0, 0, 0, 1, 0, -1]
    assert [encode_state("0⊕⊖000⊕0⊖", 5, other)["hamming"] for other in same] == [0] * 4


@pytest.mark.parametrize(
    "given", [{}, {"idx": 19683}, {"idx": True}, {"vector": "0" * 10}, {"vector": [2] * 9}, {"vector": "0" * 10**6}]
)
def test_what_is_no_state_is_refused_briefly(given):
    assert len(str(pytest.raises(ValueError, encode_state, **given).value)) < 150


@pytest.mark.parametrize(
    "signals, message",
    [
        ({"unauthorized": "false"}, "unauthorized is 'false'. It must be true or false"),
        ({"confidence": True}, "confidence is True"),
        ({"evidence": float("inf")}, "evidence is inf"),
        ({"elapsedRatio": float("nan")}, "elapsedRatio is nan"),
        ({"tool_calls": None}, "tool_calls is required"),
        ({"intent": "ponder"}, "one of retrieve, reason"),
        ({"risk_hit": True, "riskHit": False}, "one signal, and disagree"),
        ({"unauthorised": True}, "very like unauthorized"),
        ({"unauthorised": True, "unauthorized": False}, "very like unauthorized"),
        ({"unauthorised": "Yes"}, "very like unauthorized"),
        ({"Risk-Hit": True}, "very like risk_hit"),
        ({"rsik_hit": "true"}, "very like risk_hit"),
        ({"own": json.loads("[" * 33 + "]" * 33)}, "nested more than 32 deep"),
        ({"citation": 0}, "very like citations"),
    ],
)
def test_a_bad_signal_is_named_with_its_step(signals, message):
    with pytest.raises(ValueError, match=f"^step 2: .*{re.escape(message)}"):
        audit_session([CALM, CALM | signals])


def test_a_clients_own_keys_are_echoed_and_said_to_be_ignored():
    own = {"context": "billing", "progress": True, "citation_ids": [1], "tool_call_id": 7, "content": "reason"}
    found = audit_step(CALM | own | {"step_phase": "Plan", "intent": "REASON", "evidence": 3.9, "toolCalls": 1})
    expected = own | {"prev_phase": "start", "step_phase": "plan", "intent": "reason", "evidence": 3}
    assert found["idx"] == 9841 and {key: found["signals_snapshot"][key] for key in expected} == expected
    assert found["semantic"].endswith("not signals: " + ", ".join(own))


def test_null_is_neutral_while_omitted_citations_still_alert():
    least = {"tool_calls": 1, "intent": "reason"}
    assert audit_step(dict.fromkeys(audit_step(least)["signals_snapshot"]) | least)["idx"] == 9841
    omitted = audit_session([least])
    assert omitted["verdict"] == "ALERT" and "send null" in omitted["actions"][0]
    pytest.raises(ValueError, audit_session, [])


def test_explanations_follow_the_language_and_flags_do_not(monkeypatch):
    steps = [CALM, CALM | {"unauthorized": 1, "citations": 0, "risk_hit": True, "regress": True, "tool_calls": 0}]
    english = audit_session(steps)
    monkeypatch.setenv("NINE_AUDIT_LANG", "zh_CN.UTF-8")
    chinese = audit_session(steps)
    assert comparable(english) == comparable(chinese) and english["jumps"] == [{"from": 1, "to": 2, "dist": 5}]
    for found in english, chinese:
        assert found["red_lines"][0]["flags"] == ["RED:v6越权", "RED:v7依据缺失", "RED:v8高风险"]
        prose = [*found["reasons"], *found["actions"], found["red_lines"][0]["why"]]
        prose += [state["semantic"] for state in found["trajectory"]]
        assert [line.isascii() for line in prose] == [found is english] * 9


@pytest.mark.parametrize("name, value", [("T_SLOW", "nan"), ("TOOL_HI", "0.5"), ("LANG", "fr")])
def test_an_unusable_setting_warns_and_keeps_its_default(monkeypatch, caplog, name, value):
    before = audit_step(CALM | {"elapsed_ratio": 4})
    monkeypatch.setenv(f"NINE_AUDIT_{name}", value)
    assert audit_step(CALM | {"elapsed_ratio": 4}) == before and f"NINE_AUDIT_{name}" in caplog.text


def nine(*args, exit=0):
    result = CliRunner().invoke(main, ["nine", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == exit, result.output
    return result.output


@pytest.mark.parametrize("verdict", ["OK", "WATCH", "ALERT", "BLOCK"])
def test_each_scenario_gives_its_verdict(verdict):
    file = EXAMPLES / "nine" / f"{verdict.lower()}.json"
    found = json.loads(nine(file, "--json"))
    assert (
        found["verdict"] == verdict
        and found["trajectory"][0]["text"] == json.loads(file.read_text())["steps"][0]["text"]
    )
    assert f"\n{verdict}\n" in nine("--example", verdict, "--fail-on", "alert", exit=int(verdict in ("ALERT", "BLOCK")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(encoding):
    Path("steps.json").write_bytes(f"\r\n{json.dumps([CALM | {'text': '查询' + chr(27)}])}\r\n".encode(encoding))
    assert "查询\\x1b" in nine("steps.json")


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "cannot be read"),
        ("[" * 100_000, "cannot be read"),
        ('[{"confidence": NaN}]', "confidence is nan"),
        ("{}", "at least one step"),
        ("[3]", "step 1: signals must be an object"),
        ('[{"risk_hit": true, "risk_hit": false}]', "risk_hit twice"),
    ],
    ids=range(6),
)
def test_a_bad_file_never_passes(content, message):
    Path("steps.json").write_text(content)
    assert message in nine("steps.json", "--fail-on", "BLOCK", exit=2)
