#!/bin/bash
# Builds direct.o, which is committed so that installing aee needs no clang.
# With --check, fails if the committed object is not what the sources give.
set -euo pipefail
cd "$(dirname "$0")"

built=$(mktemp)
trap 'rm -f "$built"' EXIT
# -g is for BTF, which describes the maps. The rest of the debugging data is dropped.
clang-14 -target bpfel -mcpu=v3 -O2 -g -std=gnu17 -Wall -Wextra -Werror -fdebug-compilation-dir=. \
  -I"/usr/include/$(uname -m)-linux-gnu" -c direct.c -o "$built"
llvm-strip-14 --strip-debug "$built"

if [[ ${1-} != --check ]]; then
  install -m 644 "$built" direct.o
elif ! cmp -s "$built" direct.o; then
  echo "direct.o does not match its sources; run runtime-shim/direct/bpf/build.sh" >&2
  exit 1
fi
