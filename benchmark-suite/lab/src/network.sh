#!/bin/bash
# Builds the lab inside new mount, network and PID namespaces, and lasts until its input ends.
#
# This side is "the host": 203.0.113.1 and 2001:db8::1. The mock hosts are across a veth pair.
# There is no default route, so nothing can leave. With the argument "empty", no mock host is started.
set -euo pipefail
export mode=$1

printf 'nameserver 203.0.113.10\n' >resolv.conf
printf '127.0.0.1 localhost\n::1 localhost\n203.0.113.10 only-in-hosts.test\n' >hosts
printf 'passwd: files\ngroup: files\nhosts: files dns\n' >nsswitch.conf
printf 'lab:x:%s:%s::%s:/bin/bash\nsshd:x:65533:65533::/:/bin/false\n' "$(id -u)" "$(id -g)" "$HOME" >passwd
for file in resolv.conf hosts nsswitch.conf passwd; do
  mount --bind "$file" "/etc/$file"
done
# A lab may bring its own list of trusted roots.
[[ ! -f roots.pem ]] || mount --bind roots.pem /etc/ssl/certs/ca-certificates.crt
# Hide nscd, which would answer lookups in place of the lab's resolver, and ask the real network.
[[ ! -d /var/run/nscd ]] || mount -t tmpfs none /var/run/nscd
# cert.pem is the authority that signs the mock hosts' leaf.pem.
certify=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2)
names=$(printf 'DNS:%s.test,' api chat crates echo files forge npm other pypi storage '*.storage' stranger)IP:203.0.113.10
"${certify[@]}" -subj /CN=lab -addext keyUsage=keyCertSign -keyout ca-key.pem -out cert.pem 2>/dev/null
"${certify[@]}" -subj /CN=hosts -CA cert.pem -CAkey ca-key.pem -addext basicConstraints=CA:false \
  -addext "subjectAltName=$names" -keyout key.pem -out leaf.pem 2>/dev/null
: >seen
: >requests

# address DEVICE BLOCK...: gives the device each address, and brings it and loopback up.
address() {
  local device=$1 block
  shift
  for block; do
    if [[ $block == *:* ]]; then ip address add "$block" dev "$device" nodad; else ip address add "$block" dev "$device"; fi
  done
  ip link set lo up
  ip link set "$device" up
}

far_side() {
  set -euo pipefail
  ip link add far type veth peer name near netns /proc/self/fd/3
  exec 3<&-
  address far 203.0.113.10/24 203.0.113.11/24 2001:db8::10/64 10.9.0.10/24 169.254.7.10/24
  echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
  if [[ $mode == empty ]]; then
    echo ready
    exec sleep infinity
  fi
  if [[ -f sshd_config ]]; then
    ssh-keygen -qt ed25519 -N '' -f host_key
    setpriv --ambient-caps -all --inh-caps -all "$(command -v sshd)" -f "$PWD/sshd_config" -E "$PWD/sshd.log"
  fi
  exec python3 -B hosts.py
}
export -f address far_side

# /proc is still the caller's, where our processes have other IDs than $$, so the ID is read from it.
# For the same reason, this side's network is given to `ip` as a descriptor.
# shellcheck disable=SC2016
read -r _ < <(unshare --net bash -c 'read -r pid _ </proc/self/stat; ln -s "/proc/$pid/ns/net" far; far_side' 3</proc/self/ns/net)
address near 203.0.113.1/24 2001:db8::1/64 10.9.0.1/24 169.254.7.1/24
[[ $mode != empty ]] || echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
# IPv6 is usable once the link has come up on both sides.
until said=$( (: </dev/tcp/2001:db8::10/7003) 2>&1) || [[ $said == *refused* ]]; do sleep 0.02; ((++tries < 250)); done
echo ready
exec cat >/dev/null
