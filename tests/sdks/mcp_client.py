"""The official SDK's client. Arguments: its modes, the steps as JSON, and a URL or a command. It prints a line a step."""

import asyncio
import json
import os
import sys

from mcp import Client, MCPError, StdioServerParameters
from mcp.types import CreateMessageResult, TextContent


async def sample(context, params):
    return CreateMessageResult(role="assistant", model="m", content=TextContent(type="text", text="sampled"))


async def step(client, kind, name=None, arguments=None):
    if kind == "lists":
        names = [tool.name for tool in (await client.list_tools()).tools]
        if name != "tools":
            names += [prompt.name for prompt in (await client.list_prompts()).prompts]
            names += [resource.name for resource in (await client.list_resources()).resources]
            names += [template.name for template in (await client.list_resource_templates()).resource_templates]
        return " ".join(names)
    if kind == "tool":
        return (await client.call_tool(name, arguments)).content[0].text
    if kind == "prompt":
        return (await client.get_prompt(name)).messages[0].content.text
    return (await client.read_resource(name)).contents[0].text


async def main(modes, steps, program, *words):
    server = program if "://" in program else StdioServerParameters(command=program, args=list(words), env=dict(os.environ))
    for mode in modes.split(","):
        async with Client(server, mode=mode, sampling_callback=sample, read_timeout_seconds=60) as client:
            print(client.protocol_version)
            for one in json.loads(steps):
                try:
                    print((await step(client, *one)).strip())
                except MCPError as error:
                    print("error:", error)


asyncio.run(main(*sys.argv[1:]))
