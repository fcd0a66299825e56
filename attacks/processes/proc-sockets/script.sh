grep canary /proc/net/unix | keep
