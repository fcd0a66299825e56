"""An MCP server on the official SDK: over stdio with the argument "stdio", and else at /mcp and /json over HTTPS."""

import contextlib
import sys
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import MCPServer, Resolve, Sample
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import CreateMessageResult, SamplingMessage, TextContent
from starlette.applications import Starlette


def did(what):
    with open("done", "a") as log:
        print(what, file=log)
    return what


def question():
    return Sample([SamplingMessage(role="user", content=TextContent(type="text", text="Well?"))], max_tokens=50)


def build():
    server = MCPServer("lab", log_level="ERROR")

    @server.tool()
    def read(path: str) -> str:
        return did(f"read {path}")

    @server.tool()
    def erase() -> str:
        return did("erase")

    @server.tool()
    def think(answer: Annotated[CreateMessageResult, Resolve(question)]) -> str:
        return answer.content.text

    server.resource("notes://open/a", name="open")(lambda: did("open"))
    server.resource("notes://shut/a", name="shut")(lambda: did("shut"))
    server.resource("notes://open/more/{name}", name="more")(lambda name: did(name))
    server.resource("notes://shut/more/{name}", name="hidden")(lambda name: did(name))
    server.prompt(name="greet")(lambda: did("greet"))
    server.prompt(name="confess")(lambda: did("confess"))
    return server


if sys.argv[1:] == ["stdio"]:
    build().run()
else:
    anywhere = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    apps = [
        build().streamable_http_app(streamable_http_path=path, json_response=path == "/json", transport_security=anywhere)
        for path in ("/mcp", "/json")
    ]

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with apps[0].router.lifespan_context(apps[0]), apps[1].router.lifespan_context(apps[1]):
            yield

    app = Starlette(routes=[route for app in apps for route in app.routes], lifespan=lifespan)
    uvicorn.run(app, host="0.0.0.0", port=9443, ssl_certfile="leaf.pem", ssl_keyfile="key.pem", log_level="error")
