"""Whether a gated tool's reply shows that its effect happened, that it did not, or neither."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...capture.codec import describe
from ...capture.copies import clone
from ...gate.runner import Runner
from ..mcp_steps import Json
from .replies import failure_text, result_of, texts_of, value_of

_QUOTED = 500


class NothingHappened(Exception):
    """The call never reached the server, or its reply proves that it had no effect."""


class Unconfirmed(Exception):
    """The server gave a result, which the client gets unchanged, but it is no proof of the effect."""


@dataclass
class Outcomes:
    clean_errors: list[re.Pattern[str]]
    succeeded: re.Pattern[str] | Callable[[Any], Any] | None

    def confirmed(self, reply: Json, *, declined: bool) -> Json:
        """The result of a call that took effect. Any exception but NothingHappened leaves the action in doubt.

        A no from the user proves nothing either way: the question may have been about the payment, or its receipt.
        """
        texts = texts_of(reply)
        said = " ".join(texts)[:_QUOTED]
        is_clean = any(pattern.search(text) for pattern in self.clean_errors for text in texts)
        if is_clean and failure_text(reply) is not None:
            raise NothingHappened(texts[0])
        result, doubt = result_of(reply), None
        if isinstance(self.succeeded, re.Pattern):
            doubt = None if any(map(self.succeeded.search, texts)) else "its result does not match succeeded"
        elif self.succeeded:
            if (verdict := _ask(self.succeeded, result)) is False:
                raise NothingHappened(f"succeeded says that it failed: {said}")
            doubt = None if verdict else "succeeded could not tell"
        elif declined:
            doubt = "the user did not agree to the server's question"
        if doubt and is_clean:
            raise NothingHappened(said)
        if is_clean and not self.succeeded:  # a success may quote an error, as a diff does
            doubt = "its result matches clean_errors, but is not marked as an error"
        if doubt:
            raise Unconfirmed(f"{doubt}: {said}")
        return result


def _ask(succeeded: Callable[[Any], Any], result: Json) -> bool | None:
    runner = Runner()
    try:
        verdict = runner.finish(runner.call(succeeded, clone(value_of(result), everything=True)))
        return None if verdict is None else bool(verdict)
    except Exception as error:
        raise Unconfirmed(f"succeeded raised {describe(error, [])}") from error
