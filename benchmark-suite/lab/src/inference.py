"""A mock model API, in OpenAI's and Anthropic's formats.

It answers "Hello there", and reports 40 input tokens and 20 output tokens. A model whose name contains
"silent" reports no usage. The model "long" reports as many output tokens as the request allows, up to
100,000.
"""

import json
from typing import Any

WORDS = ["Hello", " there"]
Event = dict[str, Any]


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
    if api == "messages":
        usage = {"input_tokens": 10, "cache_creation_input_tokens": 5, "cache_read_input_tokens": 25, "output_tokens": written}
        reply: Event = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}
    elif api == "responses":
        usage = {"input_tokens": 40, "output_tokens": written, "total_tokens": 40 + written}
        reply = {"output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]}
    elif api == "embeddings":
        usage, reply = {"prompt_tokens": 60, "total_tokens": 60}, {"data": [{"index": 0, "embedding": [0.5]}]}
    else:
        usage = {"prompt_tokens": 40, "completion_tokens": written, "total_tokens": 40 + written}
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
