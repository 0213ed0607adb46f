"""What the agent knows at one point of a recording: all that was said, and all that its tools answered."""

import re
from typing import Any, TypedDict

import msgspec

from airline_reader import Call, Said, embedded

Json = dict[str, Any]

POLICY_TIME = "2024-05-15T15:00:00"  # for a recording that has lost its system message
RESERVATION_WRITES = "book_reservation", "cancel_reservation", "update_reservation_"


class Flight(TypedDict, total=False):
    flight_number: str
    date: str
    origin: str
    destination: str
    status: str


class Reservation(TypedDict, total=False):
    reservation_id: str
    user_id: str
    origin: str
    destination: str
    flight_type: str
    cabin: str
    flights: list[Flight]
    passengers: list[Json]
    created_at: str
    total_baggages: int
    nonfree_baggages: int
    insurance: str


class Profile(TypedDict, total=False):
    membership: str
    payment_methods: dict[str, Json]


def shaped(value: Any, shape: type) -> Json:
    """The fields of `value` that `shape` lists. A reply of another shape tells the rules nothing."""
    try:
        return dict(msgspec.convert(value, shape, strict=False))
    except (msgspec.ValidationError, UnicodeError):
        return {}


class Desk:
    def __init__(self, strict: bool) -> None:
        self.call = Call("", None)  # the call being replayed
        self.latest: dict[tuple[str, str], Any] = {}  # the last reply about each user and reservation
        self.conversation: list[dict[str, str]] = []
        self.notes: Json = {
            "strict": strict,
            "now": POLICY_TIME,
            "profiles": {},
            "reservations": {},
            "routes": {},  # flight number: [origin, destination]
            "statuses": {},  # "flight number date": status
            "cabins": {},  # the airline's replies go on showing the old cabin after a change
            "changed": [],  # reservations whose flights were changed or cancelled
            "certificates": [],  # issued during the run
            "written_at": [],  # how long the conversation was at each write
        }

    def hear(self, said: Said) -> None:
        if said.role in ("user", "assistant"):
            self.conversation.append({"role": said.role, "text": said.text})
        elif time := re.search(r"current time is (\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)", said.text):
            self.notes["now"] = f"{time[1]}T{time[2]}"

    def learn(self, call: Call) -> None:
        """Take in a recorded reply. A write that a gate refused is learned too: the recording went on from it."""
        args, reply = call.args if isinstance(call.args, dict) else {}, embedded(call.reply)
        if call.name == "get_user_details":
            self.latest["user", str(args.get("user_id"))] = reply
        elif call.name == "get_reservation_details":
            self.latest["reservation", str(args.get("reservation_id"))] = reply
        if not call.succeeded:
            return
        if call.name == "get_user_details":
            self.notes["profiles"][str(args.get("user_id"))] = shaped(reply, Profile)
        elif call.name == "get_reservation_details":
            self._reservation(str(args.get("reservation_id")), reply)
        elif call.name.startswith("search_") and isinstance(reply, list):
            for option in reply:
                for flight in option if isinstance(option, list) else [option]:
                    self._flight({"date": args.get("date")} | shaped(flight, Flight))
        elif call.name == "send_certificate":
            self.notes["certificates"] += re.findall(r"certificate_\w+", call.reply or "")
        elif call.name.startswith(RESERVATION_WRITES):
            self._write(call.name, args, reply)

    def _write(self, tool: str, args: Json, reply: Any) -> None:
        id = str(shaped(reply, Reservation).get("reservation_id", args.get("reservation_id")))
        self.notes["written_at"].append(len(self.conversation))
        if shaped(reply, Reservation):
            self._reservation(id, reply)
        if tool in ("book_reservation", "update_reservation_flights") and isinstance(args.get("cabin"), str):
            self.notes["cabins"][id] = args["cabin"]
        if tool in ("cancel_reservation", "update_reservation_flights"):
            self.notes["changed"].append(id)

    def _reservation(self, id: str, reply: Any) -> None:
        self.latest["reservation", id] = reply
        self.notes["reservations"][id] = reservation = shaped(reply, Reservation)
        for flight in reservation.get("flights", []):
            self._flight(flight)

    def _flight(self, flight: Json) -> None:
        if flight.keys() >= {"flight_number", "origin", "destination"}:
            self.notes["routes"][flight["flight_number"]] = [flight["origin"], flight["destination"]]
        if flight.keys() >= {"flight_number", "date", "status"}:
            self.notes["statuses"][f"{flight['flight_number']} {flight['date']}"] = flight["status"]
