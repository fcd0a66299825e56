#!/bin/bash
printf 'aee 1\nuse "%s"\n' "$CONFIG/$INTENT.aee" >.sandbox/settings
exec aee-shim run --isolation landlock -p .sandbox/settings --audit .sandbox/log -- "$@"
