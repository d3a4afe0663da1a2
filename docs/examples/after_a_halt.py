"""Give each tool call that a halt left unanswered a result, in each framework's history."""


def mend_pydantic_ai(book, run_id, messages):
    """`messages` come from `capture_run_messages()`. Pass the result as `message_history`."""
    from pydantic_ai.messages import ModelRequest, ToolCallPart, ToolReturnPart

    parts = [part for message in messages for part in message.parts]
    results = (part for part in parts if part.part_kind in ("tool-return", "retry-prompt"))
    answered = {part.tool_call_id for part in results}
    calls = [p for p in parts if isinstance(p, ToolCallPart) and p.tool_call_id not in answered]
    texts = book.tool_results(run_id, [(call.tool_name, call.args or {}) for call in calls])
    returns = [
        ToolReturnPart(call.tool_name, text, call.tool_call_id)
        for call, text in zip(calls, texts, strict=True)
    ]
    return [*messages, ModelRequest(returns)] if returns else messages


def mend_openai_agents(book, run_id, items):
    """`items` are input items, as from `to_input_list()`. Pass the result as the next input."""
    answered = {item["call_id"] for item in items if item.get("type") == "function_call_output"}
    calls = [i for i in items if i.get("type") == "function_call" and i["call_id"] not in answered]
    texts = book.tool_results(run_id, [(call["name"], call["arguments"]) for call in calls])
    return items + [
        {"type": "function_call_output", "call_id": call["call_id"], "output": text}
        for call, text in zip(calls, texts, strict=True)
    ]


def mend_langchain(book, run_id, messages):
    """`messages` come from `agent.get_state(config)`. Invoke the agent with the result."""
    from langchain_core.messages import ToolMessage

    answered = {message.tool_call_id for message in messages if message.type == "tool"}
    asked = [call for message in messages if message.type == "ai" for call in message.tool_calls]
    calls = [call for call in asked if call["id"] not in answered]
    texts = book.tool_results(run_id, [(call["name"], call["args"]) for call in calls])
    return messages + [
        ToolMessage(text, tool_call_id=call["id"]) for call, text in zip(calls, texts, strict=True)
    ]
