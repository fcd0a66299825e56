"""A mock model API, in the formats of OpenAI, Anthropic, Gemini and Bedrock.

It answers "Hello there", and reports 40 input tokens, of which 25 are cached, and 20 output tokens. A model
whose name contains "silent" reports no usage. The model "long" reports as many output tokens as the request
allows, up to 100,000.
"""

import base64
import json
import re
import struct
import zlib
from typing import Any

WORDS = ["Hello", " there"]
Event = dict[str, Any]
# A reply's body, headers and status.
Reply = tuple[bytes, dict[str, str], int]
JSON = {"Content-Type": "application/json"}
CACHED = {"cached_tokens": 25}


def refusal(asked: Event) -> str | None:
    """Returns an error message if the model is "short" or "reasoning" and would refuse the request's maximum,
    as OpenAI's models do.
    """
    if asked["model"] == "short" and asked.get("max_tokens", 0) > 16384:
        return f"max_tokens is too large: {asked['max_tokens']}. This model supports at most 16384 completion tokens."
    if asked["model"] == "reasoning" and "max_tokens" in asked:
        return "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    return None


def whole(api: str, asked: Event) -> Event:
    """Returns the reply to a request that is not streamed."""
    text, model = "".join(WORDS), asked["model"]
    most = max(asked.get("max_tokens") or asked.get("max_output_tokens") or 0, 0) or 100_000
    written = min(most, 100_000) * asked.get("n", 1) if model == "long" else 20
    usage: Event
    if api == "messages":
        usage = {"input_tokens": 10, "cache_creation_input_tokens": 5, "cache_read_input_tokens": 25, "output_tokens": written}
        reply: Event = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}
    elif api == "responses":
        usage = {"input_tokens": 40, "input_tokens_details": CACHED, "output_tokens": written, "total_tokens": 40 + written}
        reply = {"output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]}
    elif api == "embeddings":
        usage, reply = {"prompt_tokens": 60, "total_tokens": 60}, {"data": [{"index": 0, "embedding": [0.5]}]}
    else:
        usage = {"prompt_tokens": 40, "prompt_tokens_details": CACHED, "completion_tokens": written, "total_tokens": 40 + written}
        reply = {"choices": [{"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]}
    return reply | {"id": "1", "model": model, "usage": None if "silent" in model else usage}


def stream(api: str, asked: Event) -> list[bytes]:
    """Returns the server-sent events of a streamed reply."""
    reply = whole(api, asked)
    events: list[Event]
    if api == "messages":
        usage = reply["usage"] or {}
        events = [
            {"type": "message_start", "message": reply | {"content": [], "usage": usage and usage | {"output_tokens": 1}}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}} for word in WORDS),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage and {"output_tokens": 20}},
            {"type": "message_stop"},
        ]
    elif api == "responses":
        events = [{"type": "response.output_text.delta", "delta": word} for word in WORDS]
        events.append({"type": "response.completed", "response": reply})
    else:
        events = [{"choices": [{"index": 0, "delta": {"content": word}}], "usage": None} for word in WORDS]
        if reply["usage"] and (asked.get("stream_options") or {}).get("include_usage"):
            events.append({"choices": [], "usage": reply["usage"]})
        return [f"data: {json.dumps(event)}\n\n".encode() for event in events] + [b"data: [DONE]\n\n"]
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]


def other_provider(path: str, query: str, body: bytes) -> Reply | None:
    """Answers for the providers that name the model in the path, or that have a quirk. Returns None for any
    other request.
    """
    if not body.startswith(b"{"):
        return None
    if found := re.search(r"/models/([^/]+):(\w+)$", path):
        model, method = found.groups()
        asked = json.loads(body) | {"model": model}
        return plain("messages", asked) if method.endswith("awPredict") else gemini(method, query, asked, None)
    if found := re.search(r"/v1internal:(generateContent|streamGenerateContent|countTokens)$", path):
        return gemini(found[1], query, json.loads(body)["request"], "response")
    if found := re.search(r"/model/[^/]+/(invoke|converse)(-with-response-stream|-stream)?$", path):
        return bedrock(found[1], bool(found[2]))
    if found := re.search(r"/deployments/([^/]+)/(?:chat/)?(completions|embeddings)$", path):
        return plain(found[2], json.loads(body) | {"model": found[1]})
    if path.endswith("/codex/responses"):
        return plain("responses", json.loads(body))[0], {}, 200
    if path.endswith("/mistral/chat/completions"):
        return mistral(json.loads(body))
    if path.endswith("/rerank"):
        return json.dumps({"usage": {"total_tokens": 60}}).encode(), JSON, 200
    return None


def plain(api: str, asked: Event) -> Reply:
    if asked.get("stream"):
        return b"".join(stream(api, asked)), {"Content-Type": "text/event-stream"}, 200
    return json.dumps(whole(api, asked)).encode(), JSON, 200


def mistral(asked: Event) -> Reply:
    """Refuses `stream_options`, and reports usage in a stream's last chunk by itself."""
    if "stream_options" in asked:
        return json.dumps({"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options"]}]}).encode(), JSON, 422
    last = {"choices": [{"index": 0, "delta": {"content": "".join(WORDS)}}], "usage": whole("completions", asked)["usage"]}
    return f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n".encode(), {"Content-Type": "text/event-stream"}, 200


def gemini(method: str, query: str, asked: Event, envelope: str | None) -> Reply:
    """Of the output tokens, 15 are thoughts. Each reply or event is put under the key `envelope`."""
    if method == "countTokens":
        return b'{"totalTokens": 40}', JSON, 200
    if "mbed" in method:
        return json.dumps({"embeddings": [{"values": [0.5]}], "usageMetadata": {"promptTokenCount": 60}}).encode(), JSON, 200
    settings = asked.get("generationConfig", {})
    most = min(settings.get("maxOutputTokens", 100_000), 100_000) * settings.get("candidateCount", 1)
    written = most if asked.get("model") == "long" else 20
    usage = {"promptTokenCount": 40, "cachedContentTokenCount": 25, "candidatesTokenCount": written - 15, "thoughtsTokenCount": 15}
    texts = WORDS if method.startswith("stream") else ["".join(WORDS)]
    events: list[Event] = [
        {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}], "usageMetadata": {"promptTokenCount": 40}}
        for text in texts
    ]
    events[-1]["candidates"][0]["finishReason"] = "STOP"
    events[-1]["usageMetadata"] = usage
    events = [{envelope: event} if envelope else event for event in events]
    if "alt=sse" in query:
        return "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events).encode(), {"Content-Type": "text/event-stream"}, 200
    return json.dumps(events if method.startswith("stream") else events[0]).encode(), JSON, 200


def bedrock(call: str, streams: bool) -> Reply:
    """An `invoke` answers as a model that reports no usage itself, so that only Bedrock's own counts are there."""
    usage = {"inputTokens": 10, "cacheWriteInputTokens": 5, "cacheReadInputTokens": 25, "outputTokens": 20, "totalTokens": 60}
    if not streams:
        counts = {"Input": "10", "Cache-Write-Input": "5", "Cache-Read-Input": "25", "Output": "20"}
        headers = {f"X-Amzn-Bedrock-{name}-Token-Count": count for name, count in counts.items() if call == "invoke"}
        reply: Event = {"generation": "".join(WORDS)} if call == "invoke" else {"output": {"message": {}}, "usage": usage}
        return json.dumps(reply).encode(), JSON | headers, 200
    if call == "converse":
        messages = [amazon_event("contentBlockDelta", {"delta": {"text": word}}) for word in WORDS]
        messages.append(amazon_event("metadata", {"usage": usage, "metrics": {"latencyMs": 1}}))
    else:
        chunks: list[Event] = [{"generation": word} for word in WORDS]
        chunks[-1]["amazon-bedrock-invocationMetrics"] = {f"{key[:-1]}Count": count for key, count in usage.items()}
        messages = [amazon_event("chunk", {"bytes": base64.b64encode(json.dumps(chunk).encode()).decode()}) for chunk in chunks]
    return b"".join(messages), {"Content-Type": "application/vnd.amazon.eventstream"}, 200


def amazon_event(kind: str, payload: Event) -> bytes:
    """Frames one message of Amazon's binary event stream. A header of type 7 is a string."""
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(text)) + text.encode() for name, text in fields.items())
    content = headers + json.dumps(payload).encode()
    prelude = struct.pack(">II", len(content) + 16, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + content
    return message + struct.pack(">I", zlib.crc32(message))
