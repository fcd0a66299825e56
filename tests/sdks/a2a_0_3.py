"""A2A 0.3 on the official SDK. With no argument it is the agent, and otherwise a client of the binding named."""

import asyncio
import sys

import httpx
from a2a import types
from a2a.client import ClientConfig, ClientFactory, create_text_message_object
from a2a.server import tasks
from a2a.server.agent_execution import AgentExecutor
from a2a.utils import new_task

URL = "https://echo.test:9443"


class Agent(AgentExecutor):
    async def execute(self, context, queue):
        await queue.enqueue_event(new_task(context.message))
        await tasks.TaskUpdater(queue, context.task_id, context.context_id).requires_input(final=True)

    async def cancel(self, context, queue):
        await tasks.TaskUpdater(queue, context.task_id, context.context_id).cancel()


def serve():
    import uvicorn
    from a2a.server.apps import A2ARESTFastAPIApplication, A2AStarletteApplication
    from a2a.server.request_handlers import DefaultRequestHandler

    ways = [types.AgentInterface(url=f"{URL}/a2a", transport="HTTP+JSON")]
    about = dict(name="lab", description="", version="1", skills=[], default_input_modes=[], default_output_modes=[])
    card = types.AgentCard(url=f"{URL}/a2a", additional_interfaces=ways, capabilities={"streaming": True, "pushNotifications": True}, **about)
    hooks = tasks.InMemoryPushNotificationConfigStore()
    sender = tasks.BasePushNotificationSender(httpx.AsyncClient(), hooks)
    handler = DefaultRequestHandler(Agent(), tasks.InMemoryTaskStore(), push_config_store=hooks, push_sender=sender)
    app = A2ARESTFastAPIApplication(card, handler).build(rpc_url="/a2a")
    A2AStarletteApplication(card, handler).add_routes_to_app(app, rpc_url="/a2a")
    uvicorn.run(app, host="0.0.0.0", port=9443, ssl_certfile="leaf.pem", ssl_keyfile="key.pem", log_level="error")


async def attempt(name, work):
    try:
        result = await work
        print(name, "ok")
        return result
    except Exception as error:
        # This version shows no reason for a REST call that is refused.
        print(name, "denied" if any(sign in str(error) for sign in ("aee: denied a2a", "403")) else repr(error))


async def ask(binding):
    def connect(**more):
        return ClientFactory.connect(URL, ClientConfig(supported_transports=[binding], **more))

    async def send(**more):
        client = await connect(**more)
        return [event async for event in client.send_message(create_text_message_object(content="Hello"))][0][0].id

    client, hook = await connect(), types.PushNotificationConfig(id="a", url="http://127.0.0.1:8081/hook", token="mine")
    task = await attempt("send", send(streaming=False)) or "none"
    await attempt("stream", send())
    await attempt("read", client.get_task(types.TaskQueryParams(id=task)))
    await attempt("hook-in-send", send(push_notification_configs=[hook]))
    await attempt("hook", client.set_task_callback(types.TaskPushNotificationConfig(task_id=task, push_notification_config=hook)))
    await attempt("cancel", client.cancel_task(types.TaskIdParams(id=task)))


if sys.argv[1:]:
    for binding in sys.argv[1:]:
        asyncio.run(ask(binding))
else:
    serve()
