#!/bin/bash
printf 'aee 1\nuse "%s"\n' "$CONFIG/$INTENT.aee" >.sandbox/settings
exec aee-shim run -p .sandbox/settings --audit .sandbox/log -- "$@"
