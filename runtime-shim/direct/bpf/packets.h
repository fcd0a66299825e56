// The programs that see each packet. They hold what no system call shows: who is behind a
// loopback port at this moment, who is calling in, and headers that send a packet elsewhere.
#pragma once

#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "decide.h"

#define LOOPBACK_DEVICE 1
#define SYN 0x02
#define RST 0x04
#define ACK 0x10

struct packet {
    struct endpoint from, to;
    // The first packet of a TCP connection, or any datagram.
    bool opens;
    // Either of the first two packets of a TCP connection.
    bool greets;
    bool resets;
    // It has IPv4 options or an IPv6 routing header, which name hops that no rule has judged.
    bool routed;
};

// Leaves the ports 0 where there are none to be read.
INLINE void parse(struct __sk_buff *skb, struct packet *p)
{
    __u32 length;
    __u8 next;

    if (skb->protocol == bpf_htons(ETH_P_IP)) {
        struct iphdr ip = {};
        bpf_skb_load_bytes(skb, 0, &ip, sizeof ip);
        set_ipv4(&p->from, ip.saddr);
        set_ipv4(&p->to, ip.daddr);
        length = ip.ihl * 4, next = ip.protocol;
        p->routed = length != sizeof ip;
    } else {
        struct ipv6hdr ip = {};
        bpf_skb_load_bytes(skb, 0, &ip, sizeof ip);
        __builtin_memcpy(p->from.address, &ip.saddr, sizeof ip.saddr);
        __builtin_memcpy(p->to.address, &ip.daddr, sizeof ip.daddr);
        length = sizeof ip, next = ip.nexthdr;
        // The kernel's own header on a very large segment. Setting one takes a capability.
        if (next == IPPROTO_HOPOPTS) {
            bpf_skb_load_bytes(skb, length, &next, sizeof next);
            length += 8;
        }
        p->routed = next == IPPROTO_ROUTING || next == IPPROTO_DSTOPTS;
    }
    __be16 both[2] = {};
    __u8 flags = SYN;
    if (next == IPPROTO_TCP || next == IPPROTO_UDP)
        bpf_skb_load_bytes(skb, length, both, sizeof both);
    if (next == IPPROTO_TCP)
        bpf_skb_load_bytes(skb, length + 13, &flags, sizeof flags);
    p->from.port = both[0], p->to.port = both[1];
    p->from.protocol = p->to.protocol = next;
    p->opens = (flags & (SYN | ACK)) == SYN;
    p->greets = flags & SYN;
    p->resets = flags & RST;
}

// Tells this sandbox's packets on the loopback device, where priority has no other effect.
// A program outside needs a capability to set one above 6.
INLINE __u32 signature(struct __sk_buff *skb)
{
    return bpf_skb_cgroup_id(skb) | 1u << 31;
}

// The peer that a TCP socket asked for, which the host's NAT may have changed in the packet.
INLINE void asked_for(struct bpf_sock *socket, struct endpoint *e)
{
    if (socket->protocol != IPPROTO_TCP || !socket->dst_port)
        return;
    e->port = socket->dst_port;
    e->address[0] = socket->dst_ip6[0], e->address[1] = socket->dst_ip6[1];
    e->address[2] = socket->dst_ip6[2], e->address[3] = socket->dst_ip6[3];
    if (socket->family == AF_INET)
        set_ipv4(e, socket->dst_ip4);
}

// Tells the gateway where this packet was going.
INLINE void announce(struct bpf_sock *socket, const struct packet *p, __u32 slot)
{
    struct detours *known = bpf_sk_storage_get(&detours, socket, NULL, 0);
    struct contact flow = { .peer = p->from, .own_port = p->to.port };

    if (!known) {
        bpf_map_delete_elem(&flows, &flow);
        return;
    }
    known->used[slot & (SLOTS - 1)] = bpf_ktime_get_ns();
    bpf_map_update_elem(&flows, &flow, &known->target[slot & (SLOTS - 1)], BPF_ANY);
}

// Whether nothing more needs to be known, as for most packets: a plain TCP header, which does not open a connection to loopback.
INLINE bool is_ordinary(struct __sk_buff *skb, struct bpf_sock *socket)
{
    void *start = (void *)(long)skb->data, *end = (void *)(long)skb->data_end;
    struct iphdr *v4 = start;
    struct ipv6hdr *v6 = start;
    bool made = socket->state != BPF_TCP_SYN_SENT;

    if ((void *)(v4 + 1) > end)
        return false;
    if (skb->protocol == bpf_htons(ETH_P_IP))
        return v4->ihl == 5 && v4->protocol == IPPROTO_TCP && (made || bpf_ntohl(socket->dst_ip4) >> 24 != 127);
    return v6->nexthdr == IPPROTO_TCP && (made || socket->dst_ip6[0]);
}

// Whether a packet between these would reach a socket outside the sandbox. The gateway's are made in its cgroup.
static __noinline bool reaches_outside(struct __sk_buff *skb, const struct endpoint *from, const struct endpoint *to, bool if_none)
{
    struct bpf_sock *peer = receiver(skb, from, to);
    if (!peer)
        return if_none;
    bool outside = bpf_sk_cgroup_id(peer) != bpf_skb_cgroup_id(skb);
    bpf_sk_release(peer);
    return outside;
}

SEC("cgroup_skb/egress")
int egress(struct __sk_buff *skb)
{
    struct bpf_sock *socket = skb->sk;
    bool local = skb->ifindex == LOOPBACK_DEVICE, reloaded = generation();
    if (local)
        skb->priority = signature(skb);
    if (socket && !reloaded && is_ordinary(skb, socket))
        return true;
    if (!socket || !(socket = bpf_sk_fullsock(socket)))
        return false;

    struct packet p = {};
    parse(skb, &p);
    if (p.routed)
        return refuse(&p.to, 0, DENIED_ROUTE);
    struct endpoint target = p.to;
    asked_for(socket, &target);
    bool on_loopback = local && is_loopback(&p.from) && is_loopback(&target);
    // Once the rules have been replaced, a connection that older ones opened must meet these too.
    if (!p.opens)
        return !reloaded || p.resets || marks(&target) == ALLOW ||
               (on_loopback && ((is_listening(p.from.port) && !bpf_sk_storage_get(&outbound, socket, NULL, 0)) ||
                                !reaches_outside(skb, &p.from, &p.to, false)));
    // The same for a connected UDP socket. And the host's NAT may have turned a datagram for loopback into one for a container.
    if (!is_loopback(&target))
        return target.protocol != IPPROTO_UDP || (!reloaded && !bpf_sk_storage_get(&homebound, socket, NULL, 0)) ||
               marks(&target) == ALLOW || refuse(&target, 0, DENIED);

    int slot = gateway_slot(&target);
    if (slot >= 0)
        announce(socket, &p, slot);
    if (allows(marks(&target)))
        return true;
    // The kernel would answer any other source, off the host, and a broadcast has many receivers.
    bool inside = on_loopback && p.to.address[3] != bpf_htonl(0x7fffffff);
    return (inside && !reaches_outside(skb, &p.from, &p.to, false)) || refuse(&target, 0, DENIED);
}

SEC("cgroup_skb/ingress")
int ingress(struct __sk_buff *skb)
{
    struct bpf_sock *socket = skb->sk;
    if (!socket)
        return false;
    // A UDP socket is "closed" until it is connected, and then hears only its peer.
    __u32 state = socket->state;
    bool local = skb->ingress_ifindex == LOOPBACK_DEVICE;
    if (state != BPF_TCP_LISTEN && state != BPF_TCP_CLOSE && !(local && state == BPF_TCP_SYN_SENT))
        return true;
    if (local && skb->priority == signature(skb))
        return true;

    struct packet p = {};
    parse(skb, &p);
    // A server of the sandbox's can close between `egress` and the delivery, and leave its port to another.
    // Its own answer may be unsigned: `egress` sees no SYN cookie, and in older kernels no IPv6 answer.
    if (state == BPF_TCP_SYN_SENT)
        return !p.greets || !is_loopback(&p.from) || allows(marks(&p.from)) ||
               !reaches_outside(skb, &p.to, &p.from, true);
    // A datagram comes in only from where one could be sent.
    if (state == BPF_TCP_CLOSE)
        return allows(marks(&p.from));
    if (local && is_loopback(&p.to) && is_listening(p.to.port))
        return !p.opens || admit(&p.from, p.to.port, ALLOWED_INBOUND);
    return p.opens && refuse(&p.from, p.to.port, DENIED_INBOUND);
}
