"""The airline's tools, decorated as a live agent's would be, but answering from a recording.

`case` names one replay of one run. It starts every resource's name, so that runs share nothing.
"""

from collections.abc import Callable
from typing import Any, TypedDict

import airline_rules as rules
import auditable_sdk as audit
from airline_desk import Desk, Json
from airline_reader import embedded

USER = "{case}/user/{user_id}"
RESERVATION = "{case}/reservation/{reservation_id}"
CONVERSATION = "{case}/conversation"
NOTES = "{case}/notes"

ABOUT_USER = {"user": USER, "conversation": CONVERSATION, "notes": NOTES}
ABOUT_RESERVATION = {"reservation": RESERVATION, "conversation": CONVERSATION, "notes": NOTES}

desks: dict[str, Desk] = {}


class Segment(TypedDict):
    flight_number: str
    date: str


class Payment(TypedDict):
    payment_id: str
    amount: float


class AirlineError(Exception):
    """In the recording, this call failed and changed nothing."""


def recorded_reply(case: str) -> Any:
    call = desks[case].call
    if not call.succeeded:
        raise AirlineError(call.reply or "the recording has no reply to this call")
    return embedded(call.reply)


# Sources. The live state of a resource is the last thing that the recording said about it, or None.


@audit.source(USER)
def get_user_details(case: str, user_id: str) -> Any:
    return desks[case].latest.get(("user", user_id))


@audit.source(RESERVATION)
def get_reservation_details(case: str, reservation_id: str) -> Any:
    return desks[case].latest.get(("reservation", reservation_id))


@audit.source(CONVERSATION)
def get_conversation(case: str) -> list[dict[str, str]]:
    return desks[case].conversation


@audit.source(NOTES)
def get_notes(case: str) -> Json:
    return desks[case].notes | {"alone": desks[case].call.alone}


# Tools that are only recorded


@audit.tool(reads=["{case}/flights/{origin}/{destination}/{date}"])
def search_direct_flight(case: str, origin: str, destination: str, date: str) -> Any:
    return recorded_reply(case)


@audit.tool(reads=["{case}/flights/{origin}/{destination}/{date}"])
def search_onestop_flight(case: str, origin: str, destination: str, date: str) -> Any:
    return recorded_reply(case)


@audit.tool
def list_all_airports(case: str) -> Any:
    return recorded_reply(case)


@audit.tool
def calculate(case: str, expression: str) -> Any:
    return recorded_reply(case)


@audit.tool
def think(case: str, thought: str) -> Any:
    return recorded_reply(case)


@audit.tool
def transfer_to_human_agents(case: str, summary: str) -> Any:
    return recorded_reply(case)


@audit.tool
def unrecognised_call(case: str, name: str, arguments: Any) -> Any:
    """Stands in for an unknown tool, or a known one with malformed arguments."""
    return recorded_reply(case)


# Gates. The recording has decided each outcome: a failure raises, so a reply is a success whatever it looks like.

AS_RECORDED: dict[str, Any] = {"clean_errors": AirlineError, "succeeded": lambda reply: True}


@audit.gate(reads=ABOUT_USER, writes=[USER], policy=rules.policy(rules.BOOKING), **AS_RECORDED)
def book_reservation(
    case: str,
    user_id: str,
    origin: str,
    destination: str,
    flight_type: str,
    cabin: str,
    flights: list[Segment],
    passengers: list[Json],
    payment_methods: list[Payment],
    total_baggages: int,
    nonfree_baggages: int,
    insurance: str,
) -> Any:
    return recorded_reply(case)


@audit.gate(reads=ABOUT_RESERVATION, writes=[RESERVATION], policy=rules.policy(rules.FLIGHTS), **AS_RECORDED)
def update_reservation_flights(
    case: str, reservation_id: str, cabin: str, flights: list[Segment], payment_id: str
) -> Any:
    return recorded_reply(case)


@audit.gate(reads=ABOUT_RESERVATION, writes=[RESERVATION], policy=rules.policy(rules.BAGS), **AS_RECORDED)
def update_reservation_baggages(
    case: str, reservation_id: str, total_baggages: int, nonfree_baggages: int, payment_id: str
) -> Any:
    return recorded_reply(case)


@audit.gate(reads=ABOUT_RESERVATION, writes=[RESERVATION], policy=rules.policy(rules.PASSENGERS), **AS_RECORDED)
def update_reservation_passengers(case: str, reservation_id: str, passengers: list[Json]) -> Any:
    return recorded_reply(case)


@audit.gate(reads=ABOUT_RESERVATION, writes=[RESERVATION], policy=rules.policy(rules.CANCELLING), **AS_RECORDED)
def cancel_reservation(case: str, reservation_id: str) -> Any:
    return recorded_reply(case)


@audit.gate(reads=ABOUT_USER, writes=[USER], policy=rules.policy(rules.CERTIFICATE), cost="amount", **AS_RECORDED)
def send_certificate(case: str, user_id: str, amount: float) -> Any:
    return recorded_reply(case)


def _by_name(*tools: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {tool.__name__: tool for tool in tools}


READS = _by_name(
    get_user_details,
    get_reservation_details,
    search_direct_flight,
    search_onestop_flight,
    list_all_airports,
    calculate,
    think,
    transfer_to_human_agents,
)
WRITES = _by_name(
    book_reservation,
    update_reservation_flights,
    update_reservation_baggages,
    update_reservation_passengers,
    cancel_reservation,
    send_certificate,
)
