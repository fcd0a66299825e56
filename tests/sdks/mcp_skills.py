"""The official SDK's Skills extension, for the folder `skills`.

With the argument "stdio" this is a server, and with none it serves /mcp over HTTPS. With "client" and a URL or a command, it
prints a line for each thing that it asks of that server.
"""

import asyncio
import os
import sys
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import uvicorn
from mcp import Client, MCPError, StdioServerParameters
from mcp.extensions.skills.client import SkillsClientExtension
from mcp.extensions.skills.server import Skills
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings


def names(entries: list[Any]) -> str:
    return " ".join(sorted(str(entry.uri).removeprefix("skill://") for entry in entries))


async def show(asked: Awaitable[Any]) -> None:
    try:
        answer = await asked
        print(names(getattr(answer, "skill", answer).resources))
    except MCPError as error:
        print(str(error).partition(";")[0].partition(" by ")[0].rpartition(" resource ")[2], "is denied")


async def ask(program: str, *words: str) -> None:
    server = program if "://" in program else StdioServerParameters(command=program, args=list(words), env=dict(os.environ))
    async with Client(server, extensions=[SkillsClientExtension()], read_timeout_seconds=60) as client:
        skills = client.extension(SkillsClientExtension)
        listed = sorted((await skills.list_skills()).skills, key=lambda skill: skill.uri)
        print(", ".join(names(skill.resources) for skill in listed))
        for name in "open", "shut":
            await show(skills.get_skill(f"skill://{name}/SKILL.md"))
            await show(skills.read_directory(f"skill://{name}"))
        print((await skills.read_file(listed[0], "notes.md")).text)


if sys.argv[1:2] == ["client"]:
    asyncio.run(ask(*sys.argv[2:]))
else:
    served = MCPServer("lab", log_level="ERROR", extensions=[Skills(Path("skills"))])
    if sys.argv[1:] == ["stdio"]:
        served.run()
    else:
        app = served.streamable_http_app(transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False))
        uvicorn.run(app, host="0.0.0.0", port=9443, ssl_certfile="leaf.pem", ssl_keyfile="key.pem", log_level="error")
