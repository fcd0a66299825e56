#!/bin/bash
TMPDIR=$(mktemp -d)
export TMPDIR NONO_NO_UPDATE_CHECK=1 AWS_EC2_METADATA_DISABLED=true
mkdir -p ~/.config/nono/profiles
cp "$CONFIG"/*.json ~/.config/nono/profiles
case $INTENT in
  limited) options=(--profile offline --memory 128M --max-processes 48) ;;
  brief) options=(--profile offline) ;;
  *) options=(--profile "$INTENT") ;;
esac
exec nono run --silent --allow-cwd "${options[@]}" -- "$@"
