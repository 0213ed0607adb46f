"""Scripted LangChain models, and ways to look at what a run left."""

import asyncio
import json

import pytest
from langchain_core.messages import AIMessage

import auditable_sdk as audit
from scripted_model import ScriptedModel

HELLO = {"messages": [{"role": "user", "content": "go"}]}
THREAD = {"configurable": {"thread_id": "t1"}}


def call(name, id=None, /, **args):
    return {"name": name, "args": args, "id": id or f"{name}-{json.dumps(args)}", "type": "tool_call"}


def model(*turns):
    """Each turn is a tool call, a list of them, or a function that returns either. Then it repeats the last result."""

    def script(messages):
        done = sum(message.type == "ai" for message in messages)
        if done >= len(turns):
            return AIMessage(f"I read: {messages[-1].content}")
        calls = turns[done]() if callable(turns[done]) else turns[done]
        usage = {"input_tokens": 11, "output_tokens": 7, "total_tokens": 18}
        return AIMessage(f"turn {done}", tool_calls=calls if isinstance(calls, list) else [calls], usage_metadata=usage)

    return ScriptedModel(script=script)


def _async(runnable, input, config=None):
    return asyncio.run(runnable.ainvoke(input, config))


def _sync(runnable, input, config=None):
    return runnable.invoke(input, config)


both_ways = pytest.mark.parametrize("invoke", [_sync, _async], ids=["sync", "async"])


def tool_results(state):
    return [(message.status, message.content) for message in state["messages"] if message.type == "tool"]


def tree():
    """Each step as the names on its path from the top."""
    rows = {row["step_id"]: row for row in audit.query("select * from steps order by started_at")}

    def path(row):
        return f"{path(rows[row['parent_id']])}/{row['name']}" if row["parent_id"] else row["name"]

    return [path(row) for row in rows.values()]


def step(name):
    (row,) = audit.query("select * from steps where name = ?", [name])
    return row | {part: row[part] and json.loads(row[part]) for part in ("args", "result")}


def runs():
    return [row["run_id"] for row in audit.query("select run_id from steps group by 1 order by min(started_at)")]


def links():
    """(step, what it depends on, the last part of the resource)."""
    rows = audit.query(
        """select s.name as step, o.name as other, resource from dependencies d
        join steps s using (step_id) join steps o on o.step_id = d.depends_on"""
    )
    return {(row["step"], row["other"], row["resource"] and row["resource"].rpartition("/")[2]) for row in rows}


def touched(name, mode):
    sql = "select resource, grade from touches join steps using (step_id) where name = ? and mode = ?"
    return {row["resource"].rpartition("/")[2]: row["grade"] for row in audit.query(sql, [name, mode])}


def held(**args):
    rows = audit.query("select action_id, args from actions where status = 'pending_review'")
    (found,) = [row["action_id"] for row in rows if args.items() <= json.loads(row["args"]).items()]
    return found
