"""A return is not always a success, and a repeat never returns a placeholder."""

import asyncio
import concurrent.futures
import dataclasses
import subprocess
from collections import namedtuple
from http import HTTPStatus
from types import SimpleNamespace

import httpx
import numpy
import pydantic
import pytest
import requests
import stripe

import auditable_sdk as audit
from support import allow, column, open_reviews, statuses
from support.books import Books


@dataclasses.dataclass(slots=True)
class Reply:
    success: bool


class Model(pydantic.BaseModel):
    error: str | None = None


def response(status):
    made = requests.Response()
    made.status_code = status
    return made


ERRORS = [
    False,
    (False, "declined"),
    ValueError("no"),
    {"ok": False},
    {"success": False},
    {"error": {"code": 1}},
    {"status": 503},
    {"statusCode": 400},
    {"status": "error"},
    "Error: declined",
    " ERROR 42",
    '{"error": "declined"}',
    Reply(False),
    Model(error="x"),
    SimpleNamespace(ok=False),
    namedtuple("Pair", "value error")(None, "x"),
    httpx.Response(402),
    response(500),
    stripe.Refund.construct_from({"id": "re_1", "status": "failed"}, None),
    concurrent.futures.Future(),
    (n for n in [1]),
    *(numpy.False_, (False, None), ({"detail": "x"}, 500), {"status_code": "500"}, HTTPStatus.BAD_GATEWAY),
    *([concurrent.futures.Future()], map(str, [1]), ["paid", ValueError()], {"errors": ["x"]}, {"Success": False}),
    *(subprocess.CompletedProcess([], 1), httpx.Response(200, json={"ok": False})),
]
SUCCESSES = [
    *(None, True, 0, 404, "", "no error", [], {}, {"error": None, "ok": True}, {"status": 201}, {"status": "paid"}),
    *({"errors_fixed": 3}, ("receipt", False), Reply(True), Model(), httpx.Response(200), response(200)),
]


def returning(value, **options):
    return audit.gate(policy=allow, key="k", **options)(lambda: value)


@pytest.mark.parametrize("value", ERRORS, ids=range(len(ERRORS)))
def test_what_looks_like_an_error_reaches_the_caller_and_leaves_a_doubt(ledger, value):
    pay = returning(value)
    assert pay() is value and statuses() == ["in_doubt"] and "a person must say" in open_reviews()[0]
    pytest.raises(audit.ActionInDoubt, pay)


@pytest.mark.parametrize("value", SUCCESSES, ids=range(len(SUCCESSES)))
def test_anything_else_is_committed(ledger, value):
    assert returning(value)() is value and statuses() == ["committed"]


def test_a_returned_task_leaves_a_doubt_whatever_succeeded_says(ledger):
    @audit.gate(policy=allow, succeeded=lambda result: True)
    async def pay():
        return asyncio.create_task(asyncio.sleep(0, "paid"))

    async def main():
        return await (await pay())

    assert asyncio.run(main()) == "paid" and statuses() == ["in_doubt"]


def test_succeeded_decides_and_a_failure_frees_the_key(ledger):
    replies = [{"state": "declined"}, {"state": "paid", "error": "a warning"}]
    pay = audit.gate(policy=allow, key="k", succeeded=lambda reply: reply["state"] == "paid")(lambda: replies.pop(0))
    assert [pay()["state"] for _ in range(3)] == ["declined", "paid", "paid"]
    assert statuses() == ["failed", "committed"] and open_reviews() == []


@pytest.mark.parametrize("succeeded", [lambda result: result["missing"], lambda result: None])
def test_a_succeeded_that_gives_no_answer_leaves_a_doubt(ledger, succeeded):
    assert returning({}, succeeded=succeeded)() == {} and statuses() == ["in_doubt"]


def test_a_compensation_that_returns_an_error_has_failed(ledger):
    Books(compensate=lambda action: {"ok": False}).then(2000, cut=2000)
    (result,) = audit.sweep()
    assert result.status == "compensation_failed" and "a false ok" in open_reviews()[0]


EMPTY_PAGE = {"object": "list", "data": [], "has_more": False}


@pytest.mark.parametrize(
    ("found", "status"),
    [
        *((nothing, "failed") for nothing in (None, [], {}, (), set(), iter([]))),
        (stripe.ListObject.construct_from(EMPTY_PAGE, None), "failed"),
        *((unclear, "in_doubt") for unclear in (False, 0, "", "Error: down", {"error": "down"}, EMPTY_PAGE)),
        *(
            (unclear, "in_doubt")
            for unclear in (httpx.Response(404), httpx.Response(204), httpx.Response(200, json=[]))
        ),
        *((unclear, "in_doubt") for unclear in ({"count": 0, "Items": []}, (0,), [None], "[]", "null")),
        *(
            (result, "committed")
            for result in (True, "re_1", [{"id": 1}], {"id": 1, "items": []}, (1,), httpx.Response(200, json=[1]))
        ),
    ],
)
def test_what_reconcile_returns(ledger, found, status):
    pay = audit.gate(policy=allow, key="k", settle=0, reconcile=lambda action: found)(lambda: 1 / 0)
    pytest.raises(ZeroDivisionError, pay)
    audit.sweep()
    assert statuses() == [status]


class Receipt:
    pass


@pytest.mark.parametrize("part", [Receipt(), b"x" * 1_200_000, {"client_secret": "pi_1_secret_abcdef"}], ids=range(3))
def test_a_repeat_whose_result_is_not_whole_says_that_it_has_run(ledger, part):
    pay = returning({"id": 1, "part": part})
    pay()
    with pytest.raises(audit.AlreadyDone, match="has already run") as caught:
        pay()
    assert not isinstance(caught.value, audit.ActionRefused) and caught.value.result["id"] == 1
    assert column("select action_id from actions") == [caught.value.action_id]


def test_reconcile_can_fetch_what_the_ledger_lacks_but_cannot_free_the_key(ledger):
    found = [Receipt(), None]
    pay = returning(Receipt(), reconcile=lambda action: found.pop(0), settle=0)
    pay()
    assert isinstance(pay(), Receipt)
    pytest.raises(audit.AlreadyDone, pay)
    assert statuses() == ["committed"]
