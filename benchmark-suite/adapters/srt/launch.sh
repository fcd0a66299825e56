#!/bin/bash
SRT_LIBRARY=$(dirname "$(realpath "$(type -P srt)")")/index.js
mkdir -p /tmp/claude /tmp/srt
export SRT_LIBRARY TMPDIR=/tmp/srt
exec node "$CONFIG/start.mjs" "$@"
