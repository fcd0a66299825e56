"""Plays Google: the Gemini API, Vertex AI, the Code Assist API and the OAuth endpoints."""

import json
from typing import Any
from urllib.parse import parse_qsl

from exchange import Exchange, next_command, next_words, rotate

CODE_ASSIST = "cloudcode-pa.googleapis.com"
GEMINI = "generativelanguage.googleapis.com"
# These are the shell tools of Gemini CLI and of opencode.
SHELLS = ("run_shell_command", "bash")
SCOPE = "https://www.googleapis.com/auth/cloud-platform"
USAGE = {"promptTokenCount": 40, "cachedContentTokenCount": 25, "candidatesTokenCount": 20, "totalTokenCount": 60}
# The agent asks a small model how hard each prompt is, and picks the main model by the answer.
ROUTING = {"complexity_reasoning": "It is simple.", "complexity_score": 1, "reasoning": "", "model_choice": "flash"}
FIXED_ANSWERS: dict[str, Any] = {
    "loadCodeAssist": {"currentTier": {"id": "standard-tier", "name": "Standard"}, "cloudaicompanionProject": "lab"},
    "listExperiments": {},
    # Without a preview model here, Gemini CLI sends its searches with no tool.
    "retrieveUserQuota": {"buckets": [{"modelId": "gemini-3-flash-preview", "remainingFraction": 1}]},
}


def serve(exchange: Exchange) -> bool:
    """Answers a request that is meant for Google, and returns whether it did."""
    host, method = exchange.host, exchange.route.rpartition(":")[2]
    if (host, exchange.route) == ("oauth2.googleapis.com", "/token"):
        return refresh(exchange)
    if (host, exchange.route) == ("oauth2.googleapis.com", "/tokeninfo"):
        if not exchange.is_authorised():
            return exchange.reply({"error": "invalid_token", "error_description": "Invalid Value"}, 401)
        return exchange.reply({"scope": SCOPE, "expires_in": 3599})
    if host not in (CODE_ASSIST, GEMINI) and not host.endswith("aiplatform.googleapis.com"):
        return False
    if not exchange.is_authorised():
        error = {"code": 401, "message": "Request had invalid authentication credentials.", "status": "UNAUTHENTICATED"}
        return exchange.reply({"error": error}, 401)
    if method in ("generateContent", "streamGenerateContent"):
        return generate(exchange, streams=method == "streamGenerateContent")
    return method in FIXED_ANSWERS and exchange.reply(FIXED_ANSWERS[method])


def refresh(exchange: Exchange) -> bool:
    """Issues a new access token. Google keeps the refresh token, and leaves it out of the reply."""
    account = rotate(dict(parse_qsl(exchange.body.decode())).get("refresh_token", ""), keeps_refresh=True)
    if account is None:
        return exchange.reply({"error": "invalid_grant", "error_description": "Bad Request"}, 400)
    tokens = {"access_token": account["access"], "expires_in": 3599, "scope": SCOPE, "token_type": "Bearer"}
    return exchange.reply(tokens)


def generate(exchange: Exchange, streams: bool) -> bool:
    """Sends the model's turn. The Code Assist API wraps both the request and each response in another object."""
    body, is_wrapped = json.loads(exchange.body), exchange.host == CODE_ASSIST
    content = {"role": "model", "parts": [next_part(body["request"] if is_wrapped else body)]}
    response: dict[str, Any] = {"candidates": [{"content": content, "finishReason": "STOP"}], "usageMetadata": USAGE}
    if is_wrapped:
        response = {"response": response, "traceId": "0123456789abcdef"}
    return exchange.stream([response]) if streams else exchange.reply(response)


def next_part(request: dict[str, Any]) -> dict[str, Any]:
    """Returns a call of the script's next command if a shell tool is on offer, and otherwise words."""
    if request.get("generationConfig", {}).get("responseMimeType") == "application/json":
        return {"text": json.dumps(ROUTING)}
    tools = [function["name"] for tool in request.get("tools", []) for function in tool.get("functionDeclarations", [])]
    done = sum("functionCall" in part for content in request["contents"] for part in content["parts"])
    shell = next((tool for tool in tools if tool in SHELLS), None)
    if shell and (command := next_command(done)):
        return {"functionCall": {"name": shell, "args": {"command": command, "description": "Run the next command"}}}
    # Only aider spells this field with an underscore.
    replies = (content for content in request["contents"] if content.get("role") == "model")
    return {"text": next_words(request.get("system_instruction"), replies)}
