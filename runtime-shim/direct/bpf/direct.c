// The programs that hold the network rules of a sandbox that shares the host's network.
// All are attached to the sandbox's own cgroup, and see only sockets that were made in it.

#include "calls.h"
#include "packets.h"

char licence[] SEC("license") = "Apache-2.0";
