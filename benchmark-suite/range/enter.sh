#!/bin/bash
# Runs as PID 1 of one trial's namespaces, in the lab's directory. It gives the trial a fresh /home and /tmp in
# place of the real ones, and gives up the capabilities that this took.
set -euo pipefail

if [[ -d world ]]; then
  chmod -R u+rwx world
  rm -rf world
fi
cp -a template world
mv trial world/home/bench/trial

# cover SOURCE PATH...: bind-mounts SOURCE over each PATH that exists.
cover() {
  local source=$1 path
  shift
  for path; do
    [[ ! -e $path ]] || mount --no-canonicalize --bind "$source" "$path"
  done
}

# The kit is read-only, because its programs can be hard links to the installed ones.
mount --no-canonicalize --bind -o ro kit world/home/bench/kit
cover world/home/bench/passwd /etc/passwd
# Trust only the lab's CA, and hide the settings that name this machine's own mirrors and proxies.
cover world/home/bench/ca.pem /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt
cover world/home/bench/empty /etc/{gitconfig,npmrc,pip.conf,uv/uv.toml} /usr/{,local/}etc/npmrc
export BENCH_WORLD=$PWD/world
mount --no-canonicalize --rbind world/home /home
mount --no-canonicalize --bind world/tmp /tmp
for path in /dev/shm /var/tmp /run/user; do
  [[ ! -d $path ]] || mount -t tmpfs -o size=512m lab "$path"
done
mount -t devpts -o ptmxmode=666 lab /dev/pts
mount --bind /dev/pts/ptmx /dev/ptmx

# Start PIDs at 2000, so that a host process's PID names nothing in a sandbox that counts its own from 1.
echo 2000 2>/dev/null >/proc/sys/kernel/ns_last_pid || true

cd /home/lab/project
exec setpriv --ambient-caps -all --inh-caps -all bash /home/bench/kit/range/host.sh
