#!/usr/bin/env bash
# Writes the completions, manual pages and documents, which are the same for every architecture.
set -euo pipefail
cd "$(dirname "$0")/.."
source packaging/common.sh

native=$(uname -m)
build_for "$native" --release
share=$staging/share
mkdir -p "$share"/{bash-completion/completions,fish/vendor_completions.d,zsh/site-functions,doc/aee}
for name in "${programs[@]}"; do
  program=target/$native-unknown-linux-gnu/release/$name
  "$program" completions bash >"$share/bash-completion/completions/$name"
  "$program" completions fish >"$share/fish/vendor_completions.d/$name.fish"
  "$program" completions zsh >"$share/zsh/site-functions/_$name"
  "$program" man -o "$share/man/man1"
done
git ls-files -z README.md CHANGELOG.md SECURITY.md LICENSE CONTRIBUTING.md docs examples lang/editor attacks/intents.toml |
  xargs -0 cp --parents -t "$share/doc/aee"
