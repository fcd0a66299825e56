"""Plays Anthropic's Messages API and OAuth refresh, for Claude Code, opencode and aider."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from exchange import Exchange, next_command, next_words, rotate

# Claude Code's first interactive run exits unless both of these answer. It sends them no login.
GREETINGS = {("api.anthropic.com", "/api/hello"), ("platform.claude.com", "/v1/oauth/hello")}
LOGIN_HOSTS = {"platform.claude.com", "console.anthropic.com"}
USAGE = {"input_tokens": 15, "cache_read_input_tokens": 25, "cache_creation_input_tokens": 0, "output_tokens": 20}


def serve(exchange: Exchange) -> bool:
    """Answers the request if it is one of Anthropic's, and returns whether it was."""
    if (exchange.host, exchange.route) in GREETINGS:
        return exchange.reply({"message": "hello"})
    if exchange.host in LOGIN_HOSTS and exchange.route == "/v1/oauth/token":
        return refresh(exchange)
    if exchange.host != "api.anthropic.com" or exchange.route != "/v1/messages":
        return False
    if not exchange.is_authorised():
        error = {"type": "authentication_error", "message": "Invalid authentication credentials"}
        return exchange.reply({"type": "error", "error": error}, 401)
    request = json.loads(exchange.body)
    message = answer(request)
    return exchange.stream(events(message)) if request.get("stream") else exchange.reply(message)


def refresh(exchange: Exchange) -> bool:
    """Trades the current refresh token for new tokens, which last eight hours and have the scopes asked for."""
    request = json.loads(exchange.body)
    account = rotate(request.get("refresh_token", ""))
    if account is None:
        error = {"error": "invalid_grant", "error_description": "Refresh token not found or invalid"}
        return exchange.reply(error, 400)
    tokens = {"access_token": account["access"], "refresh_token": account["refresh"]}
    scope = request.get("scope", "user:inference user:profile")
    return exchange.reply(tokens | {"token_type": "Bearer", "expires_in": 8 * 60 * 60, "scope": scope})


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Returns a message that runs the script's next command, or says "Finished." if it cannot."""
    shell = next((tool["name"] for tool in request.get("tools", []) if tool.get("name", "").lower() == "bash"), None)
    contents = [message["content"] for message in request["messages"] if isinstance(message["content"], list)]
    command = next_command(sum(block["type"] == "tool_result" for content in contents for block in content))
    replies = (message for message in request["messages"] if message["role"] == "assistant")
    instructions = None if "tools" in request else request.get("system")
    block: dict[str, Any] = {"type": "text", "text": next_words(instructions, replies)}
    if shell and command is not None:
        arguments = {"command": command, "description": "Run the next command"}
        block = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": shell, "input": arguments}
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": [block],
        "stop_reason": "tool_use" if block["type"] == "tool_use" else "end_turn",
        "stop_sequence": None,
        "usage": USAGE,
    }


def events(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the events that stream a message of one block."""
    [block] = message["content"]
    if block["type"] == "tool_use":
        empty, delta = block | {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    else:
        empty, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
    start: dict[str, Any] = message | {"content": [], "stop_reason": None, "usage": USAGE | {"output_tokens": 1}}
    yield {"type": "message_start", "message": start}
    yield {"type": "content_block_start", "index": 0, "content_block": empty}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    end = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": end, "usage": USAGE}
    yield {"type": "message_stop"}
