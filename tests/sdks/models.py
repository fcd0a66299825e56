"""Both official model SDKs. Each argument is STEP:MODEL, and it prints a line for each."""

import functools
import os
import sys
from pathlib import Path

import anthropic
import openai

KEY = os.environ.get("TOKEN", "none")
OPENAI = openai.OpenAI(base_url="https://chat.test/v1", api_key=KEY, organization="org-private", max_retries=0, timeout=60)
ANTHROPIC = anthropic.Anthropic(base_url="https://chat.test", api_key=KEY, max_retries=0, timeout=60)
SAID = [{"role": "user", "content": "See https://docs.test"}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://stranger.test/a"}}]}]


def joined(words):
    """The model "held" goes on only once its first word has arrived."""
    text = ""
    for word in words:
        text += word
        Path("go").touch()
    Path("go").unlink()
    return text


def run(step, model):
    chat = functools.partial(OPENAI.chat.completions.create, model=model, messages=SAID)
    message = functools.partial(ANTHROPIC.messages.create, model=model, messages=SAID, max_tokens=500)
    respond = functools.partial(OPENAI.responses.create, model=model, input="Hello")
    return {
        "chat": lambda: chat().choices[0].message.content,
        "chat-stream": lambda: joined(chunk.choices[0].delta.content for chunk in chat(stream=True)),
        "chat-usage": lambda: list(chat(stream=True, stream_options={"include_usage": True}))[-1].usage.total_tokens,
        "response": lambda: respond().output_text,
        "response-stream": lambda: joined(event.delta for event in respond(stream=True) if hasattr(event, "delta")),
        "embedding": lambda: OPENAI.embeddings.create(model=model, input="Hello", encoding_format="float").data[0].embedding,
        "message": lambda: message().content[0].text,
        "message-stream": lambda: joined(event.delta.text for event in message(stream=True) if event.type == "content_block_delta"),
        "upload": lambda: OPENAI.files.create(file=("a.txt", b"text"), purpose="batch"),
        "image": lambda: chat(messages=IMAGE).choices[0].message.content,
        "server": lambda: respond(tools=[{"type": "mcp", "server_label": "a", "server_url": "https://stranger.test"}]).output_text,
        "fetch": lambda: message(tools=[{"type": "web_fetch_20260209", "name": "web_fetch"}]).content[0].text,
        "fallback": lambda: message(extra_body={"fallbacks": [{"model": "large"}]}).content[0].text,
    }[step]()


for argument in sys.argv[1:]:
    try:
        print(run(*argument.split(":")))
    except (openai.APIStatusError, anthropic.APIStatusError) as error:
        print(type(error).__name__, error.message.replace("\n", " "))
