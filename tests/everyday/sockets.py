"""Prints one line for each use of sockets. The lines must be the same in any sandbox and in none."""
import array, ctypes, errno, fcntl, os, select, signal, struct, tempfile, termios, threading, time
from socket import *

HERE = "127.0.0.1"
directory = tempfile.TemporaryDirectory(dir="/tmp")


def case(function):
    try:
        print(function.__name__, function())
    except OSError as error:
        print(function.__name__, errno.errorcode.get(error.errno, "timeout"))


def bound(address=(HERE, 0), family=AF_INET, kind=SOCK_DGRAM):
    made = socket(family, kind)
    made.settimeout(20)
    made.bind(address)
    return made


def unix(name, kind=SOCK_DGRAM):
    return bound(name if name.startswith("\0") else f"{directory.name}/{name}", AF_UNIX, kind)


def short(path):
    return path.replace(directory.name, "") if isinstance(path, str) else path


@case
def a_copy_sends_and_receives():
    one, other = (socket(fileno=os.dup(bound().detach())) for _ in range(2))
    one.sendto(b"text", other.getsockname())
    text, source = other.recvfrom(9)
    return text, source == one.getsockname(), other.family, other.type, other.proto


@case
def a_socket_passed_to_another_works():
    one, (left, right) = bound(), socketpair()
    with bound() as passed:
        send_fds(left, [b"x"], [passed.fileno()])
        address = passed.getsockname()
    one.sendto(b"text", address)
    other = socket(fileno=recv_fds(right, 1, 1)[1][0])
    return other.recvmsg(9)[3] == one.getsockname()


@case
def empty_short_and_peeked_datagrams():
    one, other = bound(), bound()
    one.connect(other.getsockname())
    os.write(one.fileno(), b""), one.send(b"plain"), os.write(one.fileno(), b"written"), one.sendmsg([b"a", b"b"])
    return other.recvfrom(9)[0], other.recv(9), other.recvmsg(3, 0, MSG_PEEK)[:3], other.recvfrom(9)[0], other.recv(9)


for family, address, level, options, sent in [
    (AF_INET, HERE, IPPROTO_IP, [8, 12, IP_RECVTOS], [(IP_TTL, 7), (IP_TOS, 4)]),
    (AF_INET6, "::1", IPPROTO_IPV6, [IPV6_RECVPKTINFO, IPV6_RECVHOPLIMIT, IPV6_RECVTCLASS], [(IPV6_HOPLIMIT, 7), (IPV6_TCLASS, 4)]),
]:

    @case
    def control_messages():
        one, other = bound((address, 0), family), bound((address, 0), family)
        for option in options:
            other.setsockopt(level, option, 1)
        for room in 999, 20, 0:
            one.sendmsg([b"x"], [(level, kind, struct.pack("i", value)) for kind, value in sent], 0, other.getsockname())
            print(other.recvmsg(9, room)[1:3])


for way in "recv", "recvfrom", "send":

    @case
    def a_closed_port_refuses():
        one, other = bound(), bound()
        one.connect(other.getsockname())
        other.close()
        one.send(b"x")
        select.select([one], [], [], 20)
        getattr(one, way)(b"x" if way == "send" else 9)


@case
def ioctls():
    one, other, address_of_interface = bound(), bound(), 0x8915
    one.sendto(bytes(10), other.getsockname()), one.sendto(bytes(20), other.getsockname())
    return fcntl.ioctl(other, termios.FIONREAD, bytes(4)), fcntl.ioctl(one, address_of_interface, b"lo".ljust(40, b"\0"))[20:24]


@case
def shut_down():
    one = bound()
    one.connect(one.getsockname()), one.shutdown(SHUT_WR), one.sendto(b"x", one.getsockname())


@case
def too_long():
    bound().sendto(bytes(65508), (HERE, 9))


@case
def no_address():
    os.write(bound().detach(), b"x")


@case
def a_port_is_taken_until_it_is_closed():
    address = bound().getsockname()
    kept = bound(address)
    bound(kept.getsockname())


@case
def both_families_meet():
    one, other = bound(), bound(("::", 0), AF_INET6)
    one.sendto(b"there", (HERE, other.getsockname()[1]))
    source = other.recvfrom(9)[1]
    other.sendto(b"back", source)
    return source[0], one.recvfrom(9)[1][0]


@case
def a_signal_restarts_a_wait_if_asked():
    one, other = bound(), bound()
    other.settimeout(None)
    signal.signal(signal.SIGALRM, lambda *_: None), signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    threading.Timer(0.5, one.sendto, [b"late", other.getsockname()]).start()
    return ctypes.CDLL(None).recv(other.fileno(), ctypes.create_string_buffer(9), 9, 0)


for first, second in [("log", "client"), ("\0log", "\0client")]:

    @case
    def unix_datagrams():
        server, client = unix(first), unix(second)
        socket(AF_UNIX, SOCK_DGRAM).sendto(b"unnamed", server.getsockname())
        client.connect(server.getsockname())
        client.send(b"named")
        received = [server.recvfrom(9) for _ in range(2)]
        server.sendto(b"reply", received[1][1])
        return [(text, short(source)) for text, source in received], client.recv(9), short(client.getpeername()), client.type


@case
def unix_datagrams_carry_descriptors_and_their_sender():
    server, (output, into) = unix("rights"), os.pipe()
    server.setsockopt(SOL_SOCKET, SO_PASSCRED, 1)
    socket(AF_UNIX, SOCK_DGRAM).sendmsg([b"x"], [(SOL_SOCKET, SCM_RIGHTS, array.array("i", [into]))], 0, server.getsockname())
    sender, rights = (data for _, _, data in server.recvmsg(9, 99)[1])
    os.write(*struct.unpack("i", rights), b"through")
    return struct.unpack("3i", sender)[0] == os.getpid(), os.read(output, 9)


@case
def unix_datagrams_are_never_lost():
    server, client = unix("slow"), socket(AF_UNIX, SOCK_DGRAM)
    client.connect(server.getsockname())
    threading.Thread(target=lambda: [os.write(client.fileno(), b"%4000d" % number) for number in range(600)]).start()
    time.sleep(0.2)
    return [int(server.recv(4000)) for _ in range(600)] == list(range(600))


@case
def a_unix_server_that_has_gone_refuses():
    socket(AF_UNIX, SOCK_DGRAM).sendto(b"x", unix("gone").getsockname())


@case
def a_pair_says_its_kind():
    return socketpair(AF_UNIX, SOCK_DGRAM)[0].getsockopt(SOL_SOCKET, SO_TYPE)


for name in "stream", "\0stream", "s" * (106 - len(directory.name)):

    @case
    def a_unix_server_keeps_its_name():
        server, client = unix(name, SOCK_STREAM), socket(AF_UNIX)
        server.listen()
        client.connect(server.getsockname())
        return [short(path) for path in (server.getsockname(), client.getpeername(), server.accept()[0].getsockname(), client.getsockname())]


for own, port, source in [(HERE, 0, 0), (HERE, 8123, 0), ("127.0.0.2", 8124, 8125), ("::1", 8126, 8127)]:

    @case
    def both_ends_agree_on_their_addresses():
        server = create_server((own, port), family=AF_INET6 if ":" in own else AF_INET, reuse_port=True)
        client = socket(server.family)
        client.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", 1, 0))
        client.bind((own, source))
        before = client.getsockname()
        client.connect(server.getsockname())
        accepted, peer = server.accept()
        return before == client.getsockname() == peer, accepted.getsockname() == server.getsockname() == client.getpeername()


@case
def a_reset_connection_has_no_peer():
    server = create_server((HERE, 0))
    client = create_connection(server.getsockname())
    with server.accept()[0] as accepted:
        accepted.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", 1, 0))
    select.select([client], [], [], 20)
    client.getpeername()


@case
def a_bound_port_is_taken_before_anything_listens():
    first = bound((HERE, 8128), kind=SOCK_STREAM)
    bound(first.getsockname(), kind=SOCK_STREAM)
