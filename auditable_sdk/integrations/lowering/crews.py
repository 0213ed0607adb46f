"""Lower a CrewAI crew. A task is its agent's decision, in a loop with its tools that `max_iter` bounds."""

import sys
from itertools import chain
from typing import Any

from ...extras import needs
from .calls import Calls, Part

with needs("crewai"):
    from crewai import Process
    from crewai.tasks.conditional_task import ConditionalTask

_MANAGERS_ITERATIONS = 25
_DELEGATION = "crewai.tools.agent_tools"


def lower_crew(calls: Calls, crew: Any, name: str) -> Part:
    """`name` is that of the node which runs the crew, and empty for the outermost."""
    draft, saved = calls.draft, calls.declared
    if marks := sys.modules.get("auditable_sdk.integrations.crewai.crews"):
        calls.declared = saved | (marks.declared_for(crew) or {})
    calls.open.append(crew)
    done: dict[int, list[int]] = {}  # by a task's id: where its output comes from
    entries: list[int] = []
    settled: list[int] = []  # where control stands, short of the async tasks
    running: list[int] = []
    latest: list[int] = []  # the output of the last task that was waited for
    for number, task in enumerate(crew.tasks, 1):
        part = _task(calls, crew, task, "/".join(filter(None, [name, task.name or f"task {number}"])))
        before = settled if task.async_execution else settled + running
        draft.link(before, part.entries, data=False)
        entries += [] if before else part.entries
        if isinstance(task.context, list):
            shown = [idx for other in task.context for idx in done.get(id(other), ())]
        else:  # unset means every earlier output, and None means none
            shown = [] if task.context is None else latest if task.async_execution else [*chain(*done.values())]
        draft.link(shown, part.entries, control=False)
        done[id(task)] = part.exits
        if task.async_execution:
            running += part.exits
        else:
            settled, running, latest = part.exits + before * isinstance(task, ConditionalTask), [], part.exits
    calls.open.pop()
    calls.declared = saved
    return Part(entries, settled + running)


def _task(calls: Calls, crew: Any, task: Any, name: str) -> Part:
    draft, agent = calls.draft, task.agent
    if crew.process == Process.hierarchical:
        manager = crew.manager_agent
        decision = _loop(calls, manager, task.tools or [], name)
        coworkers = [agent] if agent is not None and agent is not manager else crew.agents
    else:
        decision = _loop(calls, agent, task.tools or agent.tools or [], name)
        coworkers = [other for other in crew.agents if other is not agent] if agent.allow_delegation else []
    if declared := calls.declared.get(task.name):
        calls.declare(draft.nodes[decision], declared.resources)
    for coworker in coworkers:
        delegate = _loop(calls, coworker, coworker.tools or [], f"{name}/{coworker.role.strip()}")
        draft.link([decision], [delegate])
        draft.link([delegate], [decision])
    if not task.human_input:
        return Part([decision], [decision])
    # The person sees the answer, when the task's own tools have already run.
    review = draft.add(f"{name}/person", draft.nodes[decision]["agent"], human_gate=True)
    draft.link([decision], [review])
    return Part([decision], [review])


def _loop(calls: Calls, agent: Any, tools: list[Any], name: str) -> int:
    """`agent` is None for the manager that CrewAI makes at kickoff."""
    role = agent.role.strip() if agent else "manager"
    bound = max(agent.max_iter, 1) if agent else _MANAGERS_ITERATIONS
    decision = calls.draft.add(name, role, kind="decision", max_iterations=bound)
    used = calls.choice([tool for tool in tools if not type(tool).__module__.startswith(_DELEGATION)], name, role)
    calls.draft.link([decision], used.entries)
    calls.draft.link(used.exits, [decision])
    if agent and (getattr(agent, "mcps", None) or getattr(agent, "apps", None)):
        calls.draft.note("These agents get more tools at kickoff, which the lints cannot see", role)
    return decision
