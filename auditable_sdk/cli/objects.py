"""Find what MODULE:OBJECT names."""

import contextlib
import functools
import inspect
import sys
from typing import Any

from .._values.encode import describe
from .common import BadInput, import_modules


def import_object(target: str, example: str, *, instantiate: bool = False) -> Any:
    """The object may be dotted. A part that ends in () is called, as in `crews:Research().crew()`.

    With `instantiate`, so is a class.
    """
    module, _, path = target.rpartition(":")
    if not (module and path):
        raise BadInput(f"{target} is not MODULE:OBJECT, as in {example}.")
    found: Any = import_modules([module])[0]
    parts = path.split(".")
    for number, part in enumerate(parts, 1):
        name = part.removesuffix("()")
        try:
            with contextlib.redirect_stdout(sys.stderr):
                if not hasattr(found, name):
                    raise BadInput(f"{module} has nothing called {path}.")
                found = getattr(found, name)
                if name != part or (instantiate and number == len(parts) and inspect.isclass(found)):
                    found = found()
        except BadInput:
            raise
        except (Exception, SystemExit) as error:
            raise BadInput(f"{target} failed with {describe(error)}.") from None
    if inspect.isroutine(found) or inspect.isclass(found) or isinstance(found, functools.partial):
        raise BadInput(f"{path} is a function or a class. To have it called, give '{target}()'.")
    return found
