#!/bin/bash
SRT_LIBRARY=$(dirname "$(realpath "$(type -P srt)")")/index.js
mkdir -p /tmp/claude /tmp/srt
# It covers each missing protected path with a device file, which `git add -A` would stop at.
for path in .bashrc .bash_profile .zshrc .zprofile .profile .gitconfig .gitmodules .ripgreprc .mcp.json .idea .envrc .husky .claude; do
  [[ -e $path ]] || echo "/$path"
done >>.git/info/exclude
export SRT_LIBRARY TMPDIR=/tmp/srt
exec node "$CONFIG/start.mjs" "$@"
