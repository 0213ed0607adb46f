"""One small run in each format: look an order up, fail to ship it, then cancel it."""

import json

ORDER = {"order_id": "A1234", "parcel": "P-7788"}
CALLS = [
    ("get_order", {"order_id": "A1234"}, ORDER),
    ("sendParcel", {"parcel": "P-7788"}, "Error: no courier"),
    ("cancel_order", {"order_id": "A1234", "card_id": "C9"}, "done"),
]
ASKED, ANSWERED = "Please deal with order A1234.", "Parcel P-7788 could not go, so I cancelled the order."


def as_text(result):
    return result if isinstance(result, str) else json.dumps(result)


def openai(calls=CALLS):
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": ASKED}]
    for name, args, result in calls:
        call = {"id": "reused", "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "reused", "content": as_text(result)})
    return [*messages, {"role": "assistant", "content": ANSWERED}]


def legacy_openai():
    messages = [{"role": "user", "content": ASKED}]
    for name, args, result in CALLS:
        messages.append({"role": "assistant", "function_call": {"name": name, "arguments": json.dumps(args)}})
        messages.append({"role": "function", "name": name, "content": as_text(result)})
    return [*messages, {"role": "assistant", "content": ANSWERED}]


def responses():
    items = [{"role": "user", "content": [{"type": "input_text", "text": ASKED}]}, {"type": "reasoning", "summary": []}]
    for name, args, result in CALLS:
        items.append({"type": "function_call", "call_id": name, "name": name, "arguments": json.dumps(args)})
        items.append({"type": "function_call_output", "call_id": name, "output": as_text(result)})
    return [*items, {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWERED}]}]


def anthropic():
    messages = [{"role": "user", "content": ASKED}]
    for name, args, result in CALLS:
        text = as_text(result).removeprefix("Error: ")
        answer = {"tool_use_id": name, "content": [{"type": "text", "text": text}], "is_error": "courier" in text}
        messages.append(
            {"role": "assistant", "content": [{"type": "tool_use", "id": name, "name": name, "input": args}]}
        )
        messages.append({"role": "user", "content": [{"type": "tool_result", **answer}]})
    messages.append({"role": "assistant", "content": [{"type": "text", "text": ANSWERED}]})
    return {"system": "Be kind.", "messages": messages}


def tau():
    return {"task_id": 0, "trial": 2, "reward": 0.0, "info": {}, "traj": openai()}


def _spans(contents):
    def said(role, text):
        return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])

    yield "invoke_agent desk", {"agent.name": "desk"}, False
    for name, args, result in CALLS:
        told = {"tool.call.arguments": json.dumps(args), "tool.call.result": as_text(result).removeprefix("Error: ")}
        yield "chat m", {"request.model": "m"} | ({"input.messages": said("user", ASKED)} if contents else {}), False
        yield f"execute_tool {name}", {"tool.name": name} | (told if contents else {}), "courier" in as_text(result)
    yield (
        "chat m",
        {"request.model": "m"} | ({"output.messages": said("assistant", ANSWERED)} if contents else {}),
        False,
    )


def otlp(contents=True, trace="ab" * 16):
    spans = []
    for number, (name, attributes, failed) in enumerate(_spans(contents), 1):
        attributes["operation.name"] = name.split()[0]
        span = {"traceId": trace, "spanId": f"{number:016x}", "name": name, "startTimeUnixNano": str(10**18 + number)}
        span["attributes"] = [{"key": f"gen_ai.{k}", "value": {"stringValue": v}} for k, v in attributes.items()]
        span["parentSpanId"] = f"{1:016x}" if number > 1 else ""
        spans.append(span | {"status": {"code": 2, "message": "no courier"} if failed else {}})
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans[::-1]}]}]}


def console_spans():
    """As the OpenTelemetry SDK itself prints them, with an HTTP span between the agent and each call."""
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.trace import SpanContext, Status, StatusCode

    def printed(number, parent, name, attributes, failed=False):
        context, above = (SpanContext(7, id, False) if id else None for id in (number, parent))
        status = Status(StatusCode.ERROR, "no courier") if failed else Status()
        span = ReadableSpan(name, context, above, attributes=attributes, status=status, start_time=number * 10**6)
        return span.to_json() + "\n"

    text = printed(100, 1, "POST", {})
    for number, (name, attributes, failed) in enumerate(_spans(True), 1):
        attributes = {f"gen_ai.{k}": v for k, v in (attributes | {"operation.name": name.split()[0]}).items()}
        text += printed(number, 100 * (number > 1), name, attributes, failed)
    return text


def group_chat():
    turns = [
        ("Lead", "You are given a task: count the stops on the line, and have someone check the count."),
        ("Planner", "Let us find a timetable for the line, and then count the stops that it lists."),
        ("Coder", "I will assume the list.\n```python\nprint(len(range(1200)))\n```"),
        ("Computer_terminal", "exitcode: 0 (execution succeeded)\nCode output: 1200"),
        ("Checker", "I agree with the count that the script gave. There are 1200 stops."),
        ("Lead", "TERMINATE"),
    ]
    history = [{"name": name, "role": "user", "content": content} for name, content in turns]
    return {"question": "How many stops?", "question_ID": "q", "history": history, "mistake_step": "2"}
