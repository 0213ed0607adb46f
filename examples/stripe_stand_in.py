"""As much of Stripe's API as `refunds.py` uses, served on loopback, with an account for each key.

Unlike Stripe it lets any refund be cancelled, and it ignores idempotency keys, so that only the gate stops a repeat.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

Json = dict[str, Any]


class StandIn(HTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.charges: dict[tuple[str, str], Json] = {}
        self.refunds: dict[tuple[str, str], Json] = {}
        self.loses_next_reply = False

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def environment(self, *accounts: str) -> dict[str, str]:
        keys = {f"STRIPE_KEY_{account.upper()}": f"sk_test_{account}" for account in accounts}
        return keys | {"STRIPE_URL": f"http://127.0.0.1:{self.server_port}", "no_proxy": "127.0.0.1"}

    def charge(self, account: str, id: str, amount: int) -> None:
        charge = {"id": id, "object": "charge", "amount": amount, "amount_refunded": 0, "disputed": False}
        self.charges[account, id] = charge

    def answer(self, account: str, method: str, path: list[str], form: dict[str, str]) -> Json:
        match method, path:
            case "GET", ["charges", id]:
                return self.charges[account, id]
            case "GET", ["refunds"]:
                found = [
                    r for (owner, _), r in self.refunds.items() if (owner, r["charge"]) == (account, form["charge"])
                ]
                return {"object": "list", "data": found, "has_more": False, "url": "/v1/refunds"}
            case "POST", ["refunds"]:
                id, amount = f"re_{len(self.refunds) + 1}", int(form["amount"])
                self.charges[account, form["charge"]]["amount_refunded"] += amount
                metadata = {name[9:-1]: value for name, value in form.items() if name.startswith("metadata[")}
                refund = {"id": id, "object": "refund", "charge": form["charge"], "amount": amount}
                return self.refunds.setdefault((account, id), refund | {"status": "pending", "metadata": metadata})
            case "POST", ["refunds", id, "cancel"]:
                refund = self.refunds[account, id]
                self.charges[account, str(refund["charge"])]["amount_refunded"] -= refund["amount"]
                refund["status"] = "canceled"
                return refund
        raise KeyError(path)


class _Handler(BaseHTTPRequestHandler):
    server: StandIn

    def do_GET(self) -> None:
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        account, form = (
            self.headers["Authorization"].removeprefix("Bearer sk_test_"),
            dict(parse_qsl(body or url.query)),
        )
        try:
            status, reply = 200, self.server.answer(account, self.command, url.path.split("/")[2:], form)
        except KeyError:
            status, reply = 404, {"error": {"type": "invalid_request_error", "message": "No such object"}}
        if self.command == "POST" and self.server.loses_next_reply:
            self.server.loses_next_reply = False
            return
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass
