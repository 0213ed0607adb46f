"""What API clients return: Stripe's objects, and the responses of httpx and requests."""

import contextlib
import sys
from typing import Any

from ..unavailable import Guarded, Unavailable
from .base import Copier, Kind, extends

_NOT_READ = Unavailable("not read")


class Attributes(Guarded):
    """A Stripe object in a process that has not imported its class."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Stripe(Kind):
    """Only the API's fields, so never the key. Older versions hold them as a dict does, and newer ones in `_data`."""

    tag = "stripe"

    def matches(self, cls: type) -> bool:
        return "stripe" in sys.modules and any(
            base.__name__ == "StripeObject" and base.__module__.startswith("stripe.") for base in cls.__mro__
        )

    def dump(self, value: Any) -> Any:
        return dict(dict.items(value if isinstance(value, dict) else value._data))

    def compared(self, value: Any, contents: bool) -> tuple[str, Any]:
        return "{", self.dump(value)

    def copy(self, value: Any, copier: Copier) -> Any:
        cls: Any = type(value)
        twin = copier.note(value, cls.__new__(cls))
        vars(twin).update({name: item.copy() if type(item) is set else item for name, item in vars(value).items()})
        return _holding(twin, {name: copier(item) for name, item in self.dump(value).items()})

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        if not issubclass(cls, dict) and "stripe._api_requestor" not in sys.modules:  # `cls()` would import it
            return Attributes(data)
        return _holding(cls(), dict(data))

    def load_without_class(self, data: Any) -> Any:
        return Attributes(data)


def _holding(value: Any, data: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        dict.update(value, data)
    else:
        vars(value)["_data"] = data
    return value


class Response(Kind):
    """The body is recorded only if it has been read. Of the request there is only the method and the URL."""

    tag = "response"

    def matches(self, cls: type) -> bool:
        return _library(cls) is not None

    def dump(self, value: Any) -> Any:
        held = vars(value)
        body, request = held.get("_content", False), held.get("_request", held.get("request"))
        url = held.get("url") or getattr(request, "url", None)
        if isinstance(body, bytes):
            with contextlib.suppress(UnicodeDecodeError):
                body = body.decode()
        return {
            "status_code": value.status_code,
            "method": getattr(request, "method", None),
            "url": url and str(url),
            "headers": dict(value.headers),
            "body": _NOT_READ if body is False else body,
        }

    def required(self, value: Any) -> Any:
        return [item for item in self.dump(value).values() if item is not _NOT_READ]

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        library = _library(cls)
        method, url, body = (dict.__getitem__(data, name) for name in ("method", "url", "body"))
        headers = {name: item for name, item in dict.items(data["headers"]) if type(item) is not Unavailable}
        if library.__name__ == "requests":
            value = library.Response()
            value.status_code, value.url, value._content_consumed = data["status_code"], url, True
            value.headers.update(headers)
            value.encoding = library.utils.get_encoding_from_headers(value.headers)
            value.request = library.PreparedRequest()
            value.request.method, value.request.url = method, url
        else:
            value = library.Response(data["status_code"])
            value.headers = library.Headers(headers)  # afterwards, since the body is no longer compressed
            if url is not None:
                value.request = library.Request(method, url if type(url) is str else "")
                value.request.url = value.request.url if type(url) is str else url
        value._content = body.encode() if type(body) is str else body
        return value


def _library(cls: type) -> Any:
    return next((sys.modules[name] for name in ("httpx", "httpx2", "requests") if extends(cls, name, "Response")), None)
