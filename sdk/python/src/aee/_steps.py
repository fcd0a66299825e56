"""Runs one piece of code either in a thread that blocks or under asyncio.

Each operation of the SDK is a generator that uses non-blocking descriptors, and yields a `Wait` when it
cannot go on. `blocking` and `awaitable` turn it into a method. If that is interrupted or cancelled, the
generator is closed, so its `finally` blocks run.
"""

from __future__ import annotations

import asyncio
import functools
import select
from collections.abc import Callable, Coroutine, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")


class Wait(NamedTuple):
    """Asks to go on once one of the descriptors is ready, or after `seconds`."""

    readable: Sequence[int] = ()
    writable: Sequence[int] = ()
    seconds: float | None = None


Steps = Generator[Wait, None, T]


def blocking(operation: Callable[P, Steps[T]]) -> Callable[P, T]:
    @functools.wraps(operation)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with closing(operation(*args, **kwargs)) as steps:
            while True:
                try:
                    wait = next(steps)
                except StopIteration as stop:
                    result: T = stop.value
                    return result
                _block(wait)

    return run


def awaitable(operation: Callable[P, Steps[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with closing(operation(*args, **kwargs)) as steps:
            while True:
                try:
                    wait = next(steps)
                except StopIteration as stop:
                    result: T = stop.value
                    return result
                await _suspend(wait)

    return run


def _block(wait: Wait) -> None:
    poll = select.poll()
    for descriptor in wait.readable:
        poll.register(descriptor, select.POLLIN)
    for descriptor in wait.writable:
        poll.register(descriptor, select.POLLOUT)
    poll.poll(None if wait.seconds is None else max(wait.seconds, 0) * 1000)


async def _suspend(wait: Wait) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    timer = None if wait.seconds is None else loop.call_later(wait.seconds, ready.set)
    try:
        for descriptor in wait.readable:
            loop.add_reader(descriptor, ready.set)
        for descriptor in wait.writable:
            loop.add_writer(descriptor, ready.set)
        await ready.wait()
    finally:
        for descriptor in wait.readable:
            loop.remove_reader(descriptor)
        for descriptor in wait.writable:
            loop.remove_writer(descriptor)
        if timer:
            timer.cancel()
