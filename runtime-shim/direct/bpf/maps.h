// What the programs share with the loader. ../src/layout.rs has the other side of each structure.
#pragma once

#include <stdbool.h>

#include <linux/bpf.h>
#include <linux/in.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// How many names one UDP socket can talk to at once. Each has a gateway port of its own.
#define SLOTS 8
#define SECOND 1000000000ull

// An IPv4 address is always in its mapped form, so that both spellings meet the same rules.
struct endpoint {
    __be32 address[4];
    __be16 port;
    __u16 protocol;
};

enum event { ALLOWED = 1, DENIED, DENIED_INBOUND, ALLOWED_INBOUND, DENIED_SOCKET, DENIED_ROUTE, CROWDED };

// An event, or with no kind the key of a flow.
struct contact {
    struct endpoint peer;
    __be16 own_port;
    __u16 kind;
};

enum mark { ALLOW = 1, DENY = 2, GATEWAY = 4 };

struct block {
    __be32 class;
    __u16 length;
    // Some shorter block holds this one.
    __u16 nested;
};

struct block_key {
    __u32 length;
    __u32 bank;
    __be32 address[4];
};

struct port_key {
    __u32 length;
    __be32 class;
    __be16 protocol;
    __be16 port;
};

// Where a socket was going, for each gateway port that it was sent to instead. TCP uses the first.
struct detours {
    struct endpoint target[SLOTS];
    __u64 used[SLOTS];
};

enum counter { LOST, CLOSED, COUNTERS };

// Set by the loader. Ports are in network order and by family, IPv4 first; 0 where there is none.
const volatile __be16 dns_gateway;
const volatile __be16 tcp_gateway[2];
const volatile __be16 udp_gateway[2][SLOTS];
const volatile __be32 resolver;
const volatile __be32 names4;
const volatile __be32 names6[2];
// The most blocks that hold one address.
const volatile __u32 depth;
const volatile __u32 log_allowed;

// The class of the `listen` ports. Classes have their bank in the top bit.
#define LISTENING 0x7fffffff

#define TRIE(name, key_bytes, value_type)        \
    struct {                                     \
        __uint(type, BPF_MAP_TYPE_LPM_TRIE);     \
        __uint(map_flags, BPF_F_NO_PREALLOC);    \
        __uint(max_entries, 1 << 28);            \
        __uint(key_size, key_bytes);             \
        __uint(value_size, sizeof(value_type));  \
    } name SEC(".maps")

#define TABLE(name, kind, entries, key_type, value_type) \
    struct {                                             \
        __uint(type, kind);                              \
        __uint(max_entries, entries);                    \
        __type(key, key_type);                           \
        __type(value, value_type);                       \
    } name SEC(".maps")

#define PER_SOCKET(name, value_type)           \
    struct {                                   \
        __uint(type, BPF_MAP_TYPE_SK_STORAGE); \
        __uint(map_flags, BPF_F_NO_PREALLOC);  \
        __type(key, int);                      \
        __type(value, value_type);             \
    } name SEC(".maps")

// The compiled rules.
TRIE(blocks4, 12, struct block);
TRIE(blocks6, 24, struct block);
TRIE(ports, sizeof(struct port_key), __u8);
// How often the rules were replaced. The tries have two banks of entries, and this counter's last bit picks one,
// so one store changes every rule.
TABLE(reloads, BPF_MAP_TYPE_ARRAY, 1, __u32, __u32);

// Where what arrives at the gateway was going. Room for twice what its listeners can queue.
TABLE(flows, BPF_MAP_TYPE_LRU_HASH, 16384, struct contact, struct endpoint);
// When an event was last reported.
TABLE(reported, BPF_MAP_TYPE_LRU_HASH, 1024, struct contact, __u64);
TABLE(counters, BPF_MAP_TYPE_ARRAY, COUNTERS, __u32, __u64);
// Present on the sandbox's servers. Putting it on every socket would slow each connection by 2%.
PER_SOCKET(ours, __u8);
// Present on a UDP socket that has sent to loopback with no rule.
PER_SOCKET(homebound, __u8);
// Present on a socket that a rule let out to the host's loopback, which tells it from one that was accepted.
PER_SOCKET(outbound, __u8);
PER_SOCKET(detours, struct detours);

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 20);
} events SEC(".maps");
