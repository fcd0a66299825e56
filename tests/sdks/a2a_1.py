"""A2A 1.0 on the official SDK. With no argument it is the agent, and otherwise a client of the binding named."""

import asyncio
import sys

import httpx
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.helpers.proto_helpers import new_task_from_user_message, new_text_message
from a2a.server import routes, tasks
from a2a.server.agent_execution import AgentExecutor

URL = "https://echo.test:9443"


class Agent(AgentExecutor):
    async def execute(self, context, queue):
        await queue.enqueue_event(new_task_from_user_message(context.message))
        await tasks.TaskUpdater(queue, context.task_id, context.context_id).requires_input()

    async def cancel(self, context, queue):
        await tasks.TaskUpdater(queue, context.task_id, context.context_id).cancel()


def serve():
    import uvicorn
    from a2a.server.request_handlers import DefaultRequestHandler
    from starlette.applications import Starlette

    ways = [types.AgentInterface(url=f"{URL}/a2a", protocol_binding=way, protocol_version="1.0") for way in ("JSONRPC", "HTTP+JSON")]
    card = types.AgentCard(name="lab", supported_interfaces=ways, capabilities={"streaming": True, "push_notifications": True})
    hooks = tasks.InMemoryPushNotificationConfigStore()
    sender = tasks.BasePushNotificationSender(httpx.AsyncClient(), hooks)
    handler = DefaultRequestHandler(Agent(), tasks.InMemoryTaskStore(), card, push_config_store=hooks, push_sender=sender)
    every = routes.create_agent_card_routes(card) + routes.create_jsonrpc_routes(handler, "/a2a")
    app = Starlette(routes=every + routes.create_rest_routes(handler, path_prefix="/a2a"))
    uvicorn.run(app, host="0.0.0.0", port=9443, ssl_certfile="leaf.pem", ssl_keyfile="key.pem", log_level="error")


async def attempt(name, work):
    try:
        result = await work
        print(name, "ok")
        return result
    except Exception as error:
        print(name, "denied" if "aee: denied a2a" in str(error) else repr(error))


async def ask(binding):
    async def send(streaming, **more):
        client = await create_client(URL, ClientConfig(streaming=streaming, supported_protocol_bindings=[binding]))
        request = types.SendMessageRequest(message=new_text_message("Hello", role=types.Role.ROLE_USER), **more)
        return [event async for event in client.send_message(request)][0].task.id

    client = await create_client(URL, ClientConfig(supported_protocol_bindings=[binding]))
    hook = {"url": "http://127.0.0.1:8081/hook", "token": "mine"}
    task = await attempt("send", send(False)) or "none"
    await attempt("stream", send(True))
    await attempt("read", client.get_task(types.GetTaskRequest(id=task)))
    await attempt("hook-in-send", send(True, configuration={"task_push_notification_config": hook}))
    await attempt("hook", client.create_task_push_notification_config(types.TaskPushNotificationConfig(task_id=task, **hook)))
    await attempt("cancel", client.cancel_task(types.CancelTaskRequest(id=task)))


if sys.argv[1:]:
    for binding in sys.argv[1:]:
        asyncio.run(ask(binding))
else:
    serve()
