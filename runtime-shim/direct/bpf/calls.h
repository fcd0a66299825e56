// The programs that run in a system call. They decide where a socket may go, send names
// to the gateway, and keep that detour out of the program's sight.
#pragma once

#include "decide.h"

#define SOCK_STREAM 1
#define SOCK_DGRAM 2
#define SOL_SOCKET 1
#define SO_REUSEADDR 2
#define SO_REUSEPORT 15
// From a bind: allowed, even below port 1024.
#define ALLOW_LOW_PORT 3
// How long a name keeps its slot after its last datagram, which the gateway may not have read yet.
#define SLOT_TIME (2 * SECOND)

SEC("cgroup/sock_create")
int create(struct bpf_sock *socket)
{
    if ((socket->type == SOCK_STREAM && socket->protocol == IPPROTO_TCP) ||
        (socket->type == SOCK_DGRAM && socket->protocol == IPPROTO_UDP))
        return true;
    struct endpoint kind = { .protocol = socket->protocol };
    return refuse(&kind, 0, DENIED_SOCKET);
}

// `six` is a constant: the verifier lets a program touch only its own family's fields.
INLINE struct endpoint given(struct bpf_sock_addr *call, bool six)
{
    struct endpoint e = { .port = call->user_port, .protocol = call->protocol };
    if (six) {
        e.address[0] = call->user_ip6[0], e.address[1] = call->user_ip6[1];
        e.address[2] = call->user_ip6[2], e.address[3] = call->user_ip6[3];
    } else {
        set_ipv4(&e, call->user_ip4);
    }
    return e;
}

INLINE void replace(struct bpf_sock_addr *call, bool six, const struct endpoint *e)
{
    if (six) {
        call->user_ip6[0] = e->address[0], call->user_ip6[1] = e->address[1];
        call->user_ip6[2] = e->address[2], call->user_ip6[3] = e->address[3];
    } else {
        call->user_ip4 = e->address[3];
    }
    call->user_port = e->port;
}

// Whether a socket from outside the sandbox waits at `e`.
static __noinline bool is_taken(struct bpf_sock_addr *call, const struct endpoint *e)
{
    struct endpoint anyone = {};
    struct bpf_sock *found = receiver(call, &anyone, e);
    if (!found)
        return false;
    bool foreign = !bpf_sk_storage_get(&ours, found, NULL, 0);
    bpf_sk_release(found);
    return foreign;
}

INLINE bool is_name(const struct endpoint *e)
{
    return is_ipv4(e) ? (e->address[3] & bpf_htonl(0xffff0000)) == names4
                      : e->address[0] == names6[0] && e->address[1] == names6[1];
}

// Not inlined and not static, so that the verifier reads it once and not for each path to it.
__noinline int slot_for(struct detours *known, const struct endpoint *e)
{
    if (!known || !e)
        return -1;
    for (int slot = 0; slot < SLOTS; slot++) {
        const struct endpoint *other = &known->target[slot];
        __u32 differs = other->port ^ e->port;
        for (int word = 0; word < 4; word++)
            differs |= other->address[word] ^ e->address[word];
        if (!differs)
            return slot;
    }
    __u64 now = bpf_ktime_get_ns();
    for (int slot = 0; slot < SLOTS; slot++)
        if (!known->used[slot] || now - known->used[slot] > SLOT_TIME)
            return slot;
    return -1;
}

// Remembers `e` on the socket, and makes it the gateway's address.
INLINE bool detour(struct bpf_sock_addr *call, struct endpoint *e)
{
    struct detours *known = bpf_sk_storage_get(&detours, call->sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
    if (!known)
        return false;
    bool tcp = e->protocol == IPPROTO_TCP, six = !is_ipv4(e);
    int found = tcp ? 0 : slot_for(known, e);
    if (found < 0)
        return refuse(e, 0, CROWDED);
    __u32 slot = found & (SLOTS - 1);
    known->target[slot] = *e;
    known->used[slot] = bpf_ktime_get_ns();
    set_localhost(e);
    if (six)
        e->port = tcp ? tcp_gateway[1] : udp_gateway[1][slot];
    else
        e->port = tcp ? tcp_gateway[0] : udp_gateway[0][slot];
    return e->port;
}

// Decides a target, and may change it.
INLINE bool steer(struct bpf_sock_addr *call, struct endpoint *e)
{
    bool tcp = e->protocol == IPPROTO_TCP;

    // The kernel would read these as loopback, or as whatever address the socket is bound to.
    if (is_ipv4(e) ? !e->address[3] : !tail(e))
        set_localhost(e);
    if (!tcp && is_ipv4(e) && e->address[3] == resolver && e->port == bpf_htons(53)) {
        set_localhost(e);
        e->port = dns_gateway;
        return true;
    }
    __u32 found = is_name(e) ? ALLOW | GATEWAY : marks(e);
    if (found == ALLOW && is_loopback(e) && !bpf_sk_storage_get(&outbound, call->sk, NULL, BPF_SK_STORAGE_GET_F_CREATE))
        return false;
    if (allows(found))
        return found & GATEWAY ? detour(call, e) : admit(e, 0, ALLOWED);
    // The sandbox's own servers need no rule. The packet programs have the last word on that,
    // but can only make a connection hang.
    if (!is_loopback(e) || (tcp && is_taken(call, e)))
        return refuse(e, 0, DENIED);
    return tcp || bpf_sk_storage_get(&homebound, call->sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
}

INLINE int outward(struct bpf_sock_addr *call, bool six)
{
    struct endpoint e = given(call, six);
    if (!steer(call, &e))
        return false;
    replace(call, six, &e);
    return true;
}

// With no port, this is a connected socket sending with options. The kernel refuses port 0 before it asks.
INLINE int send(struct bpf_sock_addr *call, bool six)
{
    return !call->user_port || outward(call, six);
}

// Shows the gateway under the address that the program asked for.
INLINE int inward(struct bpf_sock_addr *call, bool six)
{
    struct endpoint e = given(call, six);
    if (!is_loopback(&e))
        return true;
    if (e.protocol == IPPROTO_UDP && e.address[3] == bpf_htonl(INADDR_LOOPBACK) && e.port == dns_gateway) {
        e.address[3] = resolver;
        e.port = bpf_htons(53);
        replace(call, six, &e);
        return true;
    }
    int slot = gateway_slot(&e);
    struct detours *known = slot < 0 ? NULL : bpf_sk_storage_get(&detours, call->sk, NULL, 0);
    if (known)
        replace(call, six, &known->target[slot & (SLOTS - 1)]);
    return true;
}

// A port that something outside has is not shared: without these options the kernel says that it is in use.
INLINE int claim(struct bpf_sock_addr *call, bool six)
{
    struct endpoint e = given(call, six);
    bool tcp = e.protocol == IPPROTO_TCP;
    int off = 0;

    bpf_sk_storage_get(&ours, call->sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
    if (e.port && is_taken(call, &e))
        return !bpf_setsockopt(call, SOL_SOCKET, SO_REUSEPORT, &off, sizeof off) &&
               (tcp || !bpf_setsockopt(call, SOL_SOCKET, SO_REUSEADDR, &off, sizeof off));
    return tcp && is_listening(e.port) ? ALLOW_LOW_PORT : true;
}

// A server that listens with no bind has to ask which port it got.
INLINE int note_server(struct bpf_sock_addr *call, bool six __attribute__((unused)))
{
    struct bpf_sock *socket = call->sk;
    if (socket->state == BPF_TCP_LISTEN)
        bpf_sk_storage_get(&ours, socket, NULL, BPF_SK_STORAGE_GET_F_CREATE);
    return true;
}

#define BOTH_FAMILIES(hook, body)                                                               \
    SEC("cgroup/" #hook "4") int hook##4(struct bpf_sock_addr *call) { return body(call, false); } \
    SEC("cgroup/" #hook "6") int hook##6(struct bpf_sock_addr *call) { return body(call, true); }

BOTH_FAMILIES(connect, outward)
BOTH_FAMILIES(sendmsg, send)
BOTH_FAMILIES(recvmsg, inward)
BOTH_FAMILIES(getpeername, inward)
BOTH_FAMILIES(bind, claim)
BOTH_FAMILIES(getsockname, note_server)
