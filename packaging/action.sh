#!/usr/bin/env bash
# Makes the contents of a repository that is both the GitHub Action and the pre-commit hooks, for the given architectures.
#
# The programs are in it, so a commit's ID pins them, and a job builds and downloads nothing else.
set -euo pipefail
cd "$(dirname "$0")/.."
source packaging/common.sh

tree=$staging/action
install -D -m 644 packaging/action/action.yml "$tree/action.yml"
install packaging/action/aeepc "$tree"
sed '/^#/d; s/language: system/language: script/' .pre-commit-hooks.yaml >"$tree/.pre-commit-hooks.yaml"
for arch; do
  install -D -t "$tree/Linux-$arch" "$staging/$arch"/bin/{aeepc,aee-shim}
  cp "$staging/$arch"/share/doc/aee/{LICENSE,THIRD-PARTY-LICENSES} "$tree"
done
pack "$tree" "aee-ci-$version"
