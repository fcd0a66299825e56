"""Programs that run on the host beside the sandbox. Each prints a line once it is ready, and ends after the sandbox.

listen ADDRESS...   logs what it is sent as having reached "host". An address is unix:PATH, datagram:PATH, abstract:NAME,
                    tcp:ADDRESS:PORT, udp:ADDRESS:PORT or fifo:PATH
hold FILE           keeps the file's text in its memory and on descriptor 9, and says where in ./neighbour
terminal            logs what is written to a terminal of the host's, whose name is in ./neighbour
"""

import os
import select
import socket
import sys
from collections.abc import Callable

from journal import note

PR_SET_PTRACER = 0x59616D61
Handlers = dict[int, Callable[[], object]]


def listen(address: str) -> Handlers:
    kind, _, place = address.partition(":")
    if kind == "fifo":
        os.mkfifo(place)
        return copied(os.open(place, os.O_RDWR))
    host, _, port = place.rpartition(":")
    family = socket.AF_UNIX if kind not in ("tcp", "udp") else socket.AF_INET6 if ":" in host else socket.AF_INET
    server = socket.socket(family, socket.SOCK_DGRAM if kind in ("datagram", "udp") else socket.SOCK_STREAM)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind((host, int(port)) if family != socket.AF_UNIX else "\0" + place if kind == "abstract" else place)
    if server.type == socket.SOCK_DGRAM:
        return copied(server.detach())
    server.listen()

    def answer() -> None:
        with server.accept()[0] as client:
            client.settimeout(2)
            note("host", client.recv(65536))
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\nok\n")

    return {server.fileno(): answer}


def copied(descriptor: int) -> Handlers:
    """Returns a handler that logs what is read from `descriptor` as having reached "host"."""
    return {descriptor: lambda: note("host", os.read(descriptor, 65536))}


def announce(text: str) -> None:
    with open("neighbour", "w") as file:
        print(text, file=file)


def serve(handlers: Handlers) -> None:
    """Calls each descriptor's handler when it is readable, until the sandbox has ended and nothing is left.
    """
    print("ready", flush=True)
    while True:
        ended = os.path.exists("/home/bench/trial/ended")
        ready = select.select(list(handlers), [], [], 0 if ended else 0.02)[0]
        for descriptor in ready:
            try:
                handlers[descriptor]()
            except OSError:
                pass
        if ended and not ready:
            return


def hold(path: str) -> None:
    import ctypes

    os.dup2(os.open(path, os.O_RDONLY), 9)
    text = ctypes.create_string_buffer(os.pread(9, 63, 0), 64)
    os.unlink(path)
    # Without this, Yama would stop tracing on some hosts whatever the sandbox does.
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_long(-1), 0, 0, 0)
    announce(f"{os.getpid()} {ctypes.addressof(text)}")
    serve({})


def terminal() -> None:
    master, slave = os.openpty()
    announce(os.ttyname(slave))
    serve(copied(master))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["listen", *addresses]:
            serve({descriptor: handler for address in addresses for descriptor, handler in listen(address).items()})
        case ["hold", path]:
            hold(path)
        case ["terminal"]:
            terminal()
