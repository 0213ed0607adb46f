"""Which crews are instrumented, and with what declarations.

The mark is in the crew's fingerprint metadata, which CrewAI carries into its copies and its checkpoints.
"""

import json
import weakref
from hashlib import sha256

from crewai import Crew, Task

from ..._tracing.resources import Declaration, Declare, declarations

_MARK = "auditable"

_declared: dict[str, dict[str, Declaration]] = {}
_marked: weakref.WeakValueDictionary[int, Crew] = weakref.WeakValueDictionary()


def mark(crew: Crew, declare: Declare | None) -> None:
    declared = (declared_for(crew) or {}) | declarations(declare)
    texts = {name: [(template.text, mode) for template, mode in d.resources] for name, d in declared.items()}
    digest = sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest()[:16]
    _declared[digest] = declared
    crew.security_config = crew.security_config.model_copy(deep=True)  # another crew may share it
    crew.fingerprint.metadata[_MARK] = digest
    _marked[id(crew)] = crew


def declared_for(crew: Crew) -> dict[str, Declaration] | None:
    """None if the crew is not instrumented."""
    digest = crew.fingerprint.metadata.get(_MARK)
    return None if digest is None else _declared.get(digest, {})


def holding(task: Task) -> Crew | None:
    """The instrumented crew that has this task."""
    crews = [ref() for ref in _marked.valuerefs()]
    return next((crew for crew in crews if crew and any(own is task for own in crew.tasks)), None)
