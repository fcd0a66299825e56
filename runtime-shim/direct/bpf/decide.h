// Verdicts and reports, for both kinds of program.
#pragma once

#include "maps.h"

#define AF_INET 2
#define MAPPED bpf_htonl(0xffff)
#define INLINE static __always_inline

INLINE bool is_ipv4(const struct endpoint *e)
{
    return !e->address[0] && !e->address[1] && e->address[2] == MAPPED;
}

INLINE void set_ipv4(struct endpoint *e, __be32 address)
{
    e->address[0] = e->address[1] = 0;
    e->address[2] = MAPPED;
    e->address[3] = address;
}

// What follows `::` in an address that has nothing else, or -1.
INLINE __s64 tail(const struct endpoint *e)
{
    return e->address[0] | e->address[1] | e->address[2] ? -1ll : bpf_ntohl(e->address[3]);
}

INLINE bool is_loopback(const struct endpoint *e)
{
    return is_ipv4(e) ? bpf_ntohl(e->address[3]) >> 24 == 127 : tail(e) == 1;
}

// Makes `e` the localhost of its family.
INLINE void set_localhost(struct endpoint *e)
{
    if (is_ipv4(e)) {
        e->address[3] = bpf_htonl(INADDR_LOOPBACK);
    } else {
        e->address[0] = e->address[1] = e->address[2] = 0;
        e->address[3] = bpf_htonl(1);
    }
}

INLINE __u32 generation(void)
{
    __u32 first = 0, *count = bpf_map_lookup_elem(&reloads, &first);
    return count ? *count : 0;
}

// The marks of every block that holds the address, from the longest to the shortest.
static __noinline __u32 marks(const struct endpoint *e)
{
    bool ipv4 = is_ipv4(e);
    struct block_key key = { .length = 32 + (ipv4 ? 32 : 128), .bank = generation() & 1 };
    struct port_key port = { .length = 64, .protocol = bpf_htons(e->protocol), .port = e->port };
    __u32 all = 0;

    __builtin_memcpy(key.address, e->address, sizeof key.address);
    if (ipv4)
        key.address[0] = e->address[3];
    for (__u32 level = 0; level < depth; level++) {
        struct block *block = ipv4 ? bpf_map_lookup_elem(&blocks4, &key) : bpf_map_lookup_elem(&blocks6, &key);
        if (!block)
            return all;
        port.class = block->class;
        __u8 *found = bpf_map_lookup_elem(&ports, &port);
        if (found)
            all |= *found;
        if (!block->nested)
            return all;
        key.length = 32 + block->length - 1;
    }
    return DENY;
}

INLINE bool allows(__u32 marks)
{
    return (marks & (ALLOW | DENY)) == ALLOW;
}

INLINE bool is_listening(__be16 port)
{
    __u32 class = generation() << 31 | LISTENING;
    struct port_key key = { .length = 64, .class = bpf_htonl(class), .protocol = bpf_htons(IPPROTO_TCP), .port = port };
    return bpf_map_lookup_elem(&ports, &key);
}

// Which of the gateway's ports `e` is, or -1.
INLINE int gateway_slot(const struct endpoint *e)
{
    bool ipv4 = is_ipv4(e);
    if (!e->port || (ipv4 ? e->address[3] != bpf_htonl(INADDR_LOOPBACK) : tail(e) != 1))
        return -1;
    if (e->protocol == IPPROTO_TCP)
        return e->port == tcp_gateway[!ipv4] ? 0 : -1;
    for (int slot = 0; slot < SLOTS; slot++)
        if (e->port == udp_gateway[!ipv4][slot])
            return slot;
    return -1;
}

// The socket of this host that a packet from `from` to `to` would reach. The caller releases it.
INLINE struct bpf_sock *receiver(void *context, const struct endpoint *from, const struct endpoint *to)
{
    struct bpf_sock_tuple tuple = {};
    bool tcp = to->protocol == IPPROTO_TCP;

    if (is_ipv4(to)) {
        tuple.ipv4.saddr = from->address[3], tuple.ipv4.sport = from->port;
        tuple.ipv4.daddr = to->address[3], tuple.ipv4.dport = to->port;
        return tcp ? bpf_sk_lookup_tcp(context, &tuple, sizeof tuple.ipv4, BPF_F_CURRENT_NETNS, 0)
                   : bpf_sk_lookup_udp(context, &tuple, sizeof tuple.ipv4, BPF_F_CURRENT_NETNS, 0);
    }
    __builtin_memcpy(tuple.ipv6.saddr, from->address, sizeof from->address);
    __builtin_memcpy(tuple.ipv6.daddr, to->address, sizeof to->address);
    tuple.ipv6.sport = from->port, tuple.ipv6.dport = to->port;
    return tcp ? bpf_sk_lookup_tcp(context, &tuple, sizeof tuple.ipv6, BPF_F_CURRENT_NETNS, 0)
               : bpf_sk_lookup_udp(context, &tuple, sizeof tuple.ipv6, BPF_F_CURRENT_NETNS, 0);
}

INLINE __u64 *counter(__u32 which)
{
    return bpf_map_lookup_elem(&counters, &which);
}

// Returns false if the event is not on its way to the log. As through the gateway, datagrams
// to one target are a flow, which is reported once in two minutes, or once a second if denied.
static __noinline bool report(const struct endpoint *peer, __be16 own_port, enum event kind)
{
    struct contact event = { .peer = *peer, .own_port = own_port, .kind = kind };
    bool repeats = peer->protocol == IPPROTO_UDP;
    __u64 now = bpf_ktime_get_ns();

    __u64 *last = repeats ? bpf_map_lookup_elem(&reported, &event) : NULL;
    if (last && now - *last < (kind == ALLOWED ? 120 : 1) * SECOND)
        return true;
    if (bpf_ringbuf_output(&events, &event, sizeof event, 0)) {
        __u64 *lost = counter(LOST);
        if (lost)
            __sync_fetch_and_add(lost, 1);
        return false;
    }
    if (repeats)
        bpf_map_update_elem(&reported, &event, &now, BPF_ANY);
    return true;
}

// With an audit log, nothing passes unrecorded.
INLINE bool admit(const struct endpoint *peer, __be16 own_port, enum event kind)
{
    if (!log_allowed)
        return true;
    __u64 *closed = counter(CLOSED);
    return closed && !*closed && report(peer, own_port, kind);
}

INLINE bool refuse(const struct endpoint *peer, __be16 own_port, enum event kind)
{
    report(peer, own_port, kind);
    return false;
}
