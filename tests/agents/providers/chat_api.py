"""Plays the Chat Completions API on any host, for opencode and aider.

It also plays OpenAI for opencode, which differs from Codex in its shell tool, in the events that it reads, and in
sending its OAuth refresh as a form.
"""

import json
from typing import Any
from urllib.parse import parse_qsl

from exchange import Exchange, next_command, next_words, rotate

CHAT_USAGE = {"prompt_tokens": 40, "prompt_tokens_details": {"cached_tokens": 25}, "completion_tokens": 20}
RESPONSE_USAGE = {"input_tokens": 40, "input_tokens_details": {"cached_tokens": 25}, "output_tokens": 20}
TOTAL = {"total_tokens": 60}


def serve(exchange: Exchange) -> bool:
    """Answers the request if it is one that this module plays, and returns whether it did."""
    if (exchange.host, exchange.route) == ("auth.openai.com", "/oauth/token"):
        return exchange.headers.get_content_type() == "application/x-www-form-urlencoded" and refresh(exchange)
    if exchange.route.endswith("/chat/completions"):
        answer = complete_chat
    elif exchange.route.endswith("/responses") and exchange.headers.get("User-Agent", "").startswith("opencode/"):
        answer = respond
    elif (exchange.host, exchange.route) == ("openrouter.ai", "/api/v1/auth/key"):
        answer = describe_key
    else:
        return False
    if not exchange.is_authorised():
        return refuse(exchange, "invalid_api_key", "Incorrect API key provided.")
    return answer(exchange)


def refuse(exchange: Exchange, code: str, message: str) -> bool:
    if exchange.host == "openrouter.ai":
        return exchange.reply({"error": {"message": message, "code": 401}}, 401)
    return exchange.reply({"error": {"message": message, "type": "invalid_request_error", "code": code}}, 401)


def refresh(exchange: Exchange) -> bool:
    account = rotate(dict(parse_qsl(exchange.body.decode())).get("refresh_token", ""))
    if account is None:
        return refuse(exchange, "refresh_token_reused", "This refresh token has already been used.")
    return exchange.reply({"access_token": account["access"], "refresh_token": account["refresh"], "expires_in": 3600})


def describe_key(exchange: Exchange) -> bool:
    """Says that the account is a paying one. Without an answer, aider chooses a free model."""
    return exchange.reply({"data": {"is_free_tier": False}})


def next_call(tools: list[dict[str, Any]], done: int) -> dict[str, str] | None:
    """Returns a call of the `bash` tool with the script's next command, if there are such a tool and a command."""
    if all(tool.get("name") != "bash" for tool in tools) or (command := next_command(done)) is None:
        return None
    return {"name": "bash", "arguments": json.dumps({"command": command, "description": "Runs the next command"})}


def next_message(request: dict[str, Any]) -> dict[str, Any]:
    """Returns the model's turn."""
    messages = request["messages"]
    done = sum(message["role"] == "tool" for message in messages)
    if call := next_call([tool["function"] for tool in request.get("tools", [])], done):
        return {"tool_calls": [{"index": 0, "id": f"call_{done}", "type": "function", "function": call}]}
    instructions = [message for message in messages if message["role"] == "system" and "tools" not in request]
    return {"content": next_words(instructions, (message for message in messages if message["role"] == "assistant"))}


def complete_chat(exchange: Exchange) -> bool:
    request = json.loads(exchange.body)
    message = {"role": "assistant", "content": None} | next_message(request)
    ending = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": request["model"]}
    if not request.get("stream"):
        return exchange.reply(head | {"choices": [ending | {"message": message}], "usage": CHAT_USAGE | TOTAL})
    head["object"] = "chat.completion.chunk"
    chunks = [
        head | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        head | {"choices": [ending | {"delta": {}}]},
    ]
    # OpenRouter always reports a stream's usage, and OpenAI only when it is asked to.
    if exchange.host == "openrouter.ai" or request.get("stream_options", {}).get("include_usage"):
        chunks.append(head | {"choices": [], "usage": CHAT_USAGE | TOTAL})
    return exchange.stream([*chunks, "[DONE]"])


def respond(exchange: Exchange) -> bool:
    """Streams the next turn in the format of the Responses API."""
    request = json.loads(exchange.body)
    done = sum(item.get("type") == "function_call_output" for item in request["input"])
    item: dict[str, Any] = {"id": f"item_{done}", "status": "completed"}
    deltas = []
    if call := next_call(request.get("tools", []), done):
        item |= {"type": "function_call", "call_id": f"call_{done}"} | call
    else:
        item |= {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Finished."}]}
        deltas.append({"type": "response.output_text.delta", "item_id": item["id"], "delta": "Finished."})
    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": request["model"]}
    events = [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        *deltas,
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response | {"output": [item], "usage": RESPONSE_USAGE | TOTAL}},
    ]
    return exchange.stream(events)
