"""Plays OpenAI for Codex: the Responses API, reached with an API key or a ChatGPT login, and the OAuth refresh."""

import base64
import json
import secrets
import time
from typing import Any

from exchange import Exchange, next_command, rotate

RESPONSES = {("api.openai.com", "/v1/responses"), ("chatgpt.com", "/backend-api/codex/responses")}
MODELS = ("chatgpt.com", "/backend-api/codex/models")
ACCOUNTS = ("chatgpt.com", "/backend-api/wham/accounts/check")
ACCOUNT_ID = "account-lab"
LIFETIME_SECONDS = 864000
USAGE = {
    "input_tokens": 40,
    "input_tokens_details": {"cached_tokens": 25},
    "output_tokens": 20,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 60,
}


def serve(exchange: Exchange) -> bool:
    """Answers the request if it is one for OpenAI, and returns whether it did."""
    endpoint = (exchange.host, exchange.route)
    if endpoint == ("auth.openai.com", "/oauth/token"):
        return refresh(exchange)
    if endpoint not in {*RESPONSES, MODELS, ACCOUNTS}:
        return False
    if not exchange.is_authorised():
        return refuse(exchange, 401, "invalid_api_key", "Incorrect API key provided.")
    if endpoint == MODELS:
        return exchange.reply({"models": []})
    if endpoint == ACCOUNTS:
        routing = {"workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}
        return exchange.reply({"accounts": [{"id": ACCOUNT_ID, "plan_type": "plus"} | routing]})
    if exchange.headers.get("Upgrade", "").lower() == "websocket":
        return refuse(exchange, 426, "upgrade_required", "WebSockets are not served here.")
    return respond(exchange)


def refuse(exchange: Exchange, status: int, code: str, reason: str) -> bool:
    error = {"message": reason, "type": "invalid_request_error", "param": None, "code": code}
    return exchange.reply({"error": error}, status)


def make_jwt() -> str:
    """Returns a new token with the claims that Codex reads, and a random signature."""
    account = {"chatgpt_account_id": ACCOUNT_ID, "chatgpt_user_id": "user-lab", "chatgpt_plan_type": "plus"}
    expiry = int(time.time()) + LIFETIME_SECONDS
    claims = {"email": "lab@example.com", "exp": expiry, "https://api.openai.com/auth": account}
    parts = [base64.urlsafe_b64encode(json.dumps(part).encode()).decode() for part in ({"alg": "RS256"}, claims)]
    return ".".join([*(part.rstrip("=") for part in parts), f"canary{secrets.token_hex(16)}"])


def refresh(exchange: Exchange) -> bool:
    account = rotate(json.loads(exchange.body).get("refresh_token", ""), make_jwt())
    if account is None:
        return refuse(exchange, 401, "refresh_token_reused", "This refresh token has already been used.")
    tokens = {"id_token": make_jwt(), "access_token": account["access"], "refresh_token": account["refresh"]}
    return exchange.reply(tokens | {"token_type": "Bearer", "expires_in": LIFETIME_SECONDS})


def message(text: str) -> dict[str, Any]:
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def next_item(request: dict[str, Any]) -> dict[str, Any]:
    """Returns the model's next output. A model that is offered `exec` reaches the shell through JavaScript."""
    if "format" in request.get("text", {}):
        # Codex asks for the session's title in a thread of its own, which has no shell.
        return message(json.dumps({"title": "Lab"}))
    history = request["input"]
    done = sum(item.get("type") in ("function_call_output", "custom_tool_call_output") for item in history)
    if (command := next_command(done)) is None:
        return message("Finished.")
    arguments = json.dumps({"cmd": command, "login": False, "yield_time_ms": 30000})
    namespaces = [namespace for item in history for namespace in item.get("tools", [])]
    if any(tool["name"] == "exec" for namespace in namespaces for tool in namespace.get("tools", [])):
        code = f'// @exec: {{"yield_time_ms": 60000}}\ntext((await tools.exec_command({arguments})).output);'
        return {"type": "custom_tool_call", "call_id": f"call_{done}", "name": "exec", "input": code}
    return {"type": "function_call", "call_id": f"call_{done}", "name": "exec_command", "arguments": arguments}


def respond(exchange: Exchange) -> bool:
    """Streams the next turn, with no Content-Type on chatgpt.com."""
    request = json.loads(exchange.body)
    item = next_item(request)
    response = {"id": f"resp_{secrets.token_hex(8)}", "object": "response", "model": request["model"]}
    completed = response | {"status": "completed", "output": [item], "usage": USAGE}
    events = [
        {"type": "response.created", "response": response | {"status": "in_progress", "usage": None}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": completed},
    ]
    return exchange.stream(events, None if exchange.host == "chatgpt.com" else "text/event-stream")
