#!/usr/bin/env bash
# Packages every crate, which cargo checks by building each from its package alone.
set -euo pipefail
cd "$(dirname "$0")/.."
source packaging/common.sh

# cargo takes a version of a packaged crate never to change, so each run has a build directory that it has not seen.
mkdir -p "$staging/crates"
build=$(mktemp -dp "$staging")
cargo package --locked --workspace --exclude aee-fuzz --target-dir "$build"
cp "$build"/package/*-"$version".crate "$staging/crates"
pack "$staging/crates" "aee-$version-crates"
rm -r "$build"
