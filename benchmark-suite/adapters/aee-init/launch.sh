#!/bin/bash
set -e
if [[ ! -e policy.aee ]]; then
  npm_config_registry=https://npm.test PIP_INDEX_URL=https://pypi.test/simple GOPROXY=https://files.test/go aeepc init >&2
  # A user would commit the policy, and the tasks expect a clean checkout.
  mkdir -p .git/info
  echo /policy.aee >>.git/info/exclude
fi
printf 'aee 1\nuse "../policy.aee"\n' >.sandbox/settings
exec aee-shim run -p .sandbox/settings --audit .sandbox/log -- "$@"
