#!/usr/bin/env bash
# Usage: fuzz/run.sh SECONDS [TARGET]...
# Fuzzes each target for that long. What it learns and finds is kept under target/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."

seconds=$1
shift
mapfile -t all < <(ls fuzz/seeds)

# The parsers have no unsafe code, so a sanitizer would only slow them down. Overflow checks stay on.
CARGO_PROFILE_RELEASE_STRIP=false CARGO_PROFILE_RELEASE_OPT_LEVEL=2 \
  cargo fuzz build --sanitizer none --codegen-units 8 --features libfuzzer --target-dir target/fuzz parsers
parsers=target/fuzz/$(rustc --print host-tuple)/release/parsers

for target in "${@:-${all[@]}}"; do
  mkdir -p "target/fuzz/$target/corpus"
  AEE_TARGET=$target "$parsers" -max_total_time="$seconds" -max_len=16384 -timeout=10 \
    -rss_limit_mb=1024 -print_final_stats=1 -artifact_prefix="target/fuzz/$target/" \
    "target/fuzz/$target/corpus" "fuzz/seeds/$target"
done
