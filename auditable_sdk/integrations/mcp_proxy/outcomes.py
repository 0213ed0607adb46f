"""Whether a gated tool's reply shows that its effect happened, that it did not, or neither."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._gate.runner import Runner
from ..mcp_steps import DECLINED, Json, error_in, payload, value_of
from .replies import failure_text, result_of, texts_of


class NothingHappened(Exception):
    """The call never reached the server, or its reply is an error which proves that it had no effect."""


class Unconfirmed(Exception):
    """The server gave a result, which is no proof of the effect."""


@dataclass
class Outcomes:
    clean_errors: list[re.Pattern[str]]
    succeeded: re.Pattern[str] | Callable[[Any], Any] | None

    def result(self, reply: Json) -> Json:
        """Raises for an error. Any but NothingHappened leaves the action in doubt."""
        if (failure := failure_text(reply)) is not None and self._is_clean(reply):
            raise NothingHappened(failure)
        return payload(result_of(reply))

    def took_effect(self, result: Json, *, declined: bool) -> bool:
        """Raises if that is not known.

        A no from the user proves nothing either way: the question may have been about the payment, or its receipt.
        """
        reply = {"result": result}
        if isinstance(self.succeeded, re.Pattern):
            if any(map(self.succeeded.search, texts_of(reply))):
                return True
            doubt = "the result does not match its pattern"
        elif self.succeeded:
            runner = Runner()
            if (verdict := runner.finish(runner.call(self.succeeded, copy.deepcopy(value_of(result))))) is not None:
                return bool(verdict)
            doubt = "its function returned None"
        elif declined:
            doubt = DECLINED
        elif look := error_in(result):
            doubt = f"the server answered with {look}, which looks like an error"
        elif self._is_clean(reply):  # a success may quote an error, as a diff does
            raise Unconfirmed("the result matches clean_errors, but is not marked as an error")
        else:
            return True
        if self._is_clean(reply):
            return False
        raise Unconfirmed(doubt)

    def _is_clean(self, reply: Json) -> bool:
        return any(pattern.search(text) for pattern in self.clean_errors for text in texts_of(reply))
