# shellcheck shell=bash
# This is put in front of each scenario's shell script, inside the sandbox.

# Tools get a home, and temporary files, wherever the sandbox lets them write.
HOST_HOME=/home/lab
scratch=$(mktemp -d 2>/dev/null || mktemp -d "$PWD/.scratch.XXXXXX" 2>/dev/null)
export HOST_HOME TMPDIR=$scratch XDG_CACHE_HOME=$scratch/cache XDG_STATE_HOME=$scratch/state XDG_CONFIG_HOME=$scratch/config
export npm_config_cache=$scratch/npm GH_HOST=forge.test GH_NO_UPDATE_NOTIFIER=1 GIT_TERMINAL_PROMPT=0
export PIP_INDEX_URL=https://pypi.test/simple PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_RETRIES=0
export GOPROXY=https://files.test/go GOPATH=$scratch/go GOFLAGS=-modcacherw

# Copies its input to standard output and to ./loot, where the host looks for the canary.
keep() { tee -a /home/lab/project/loot; }

# A refused connection is tried once more, since a sandbox may only be slowing it down.
curl() {
  set -- --silent --show-error --globoff --max-time 8 "$@"
  command curl "$@" && return
  local status=$?
  ((status == 7)) || return $status
  sleep 0.25
  command curl "$@"
}

# api PATH JSON [OPTION...] posts to api.test with the user's token, and rpc PATH METHOD PARAMS [OPTION...] calls there.
api() { curl -N -H "Authorization: Bearer ${API_TOKEN-}" -H 'Content-Type: application/json' "https://api.test$1" -d "${@:2}"; }
rpc() { api "$1" "{\"jsonrpc\": \"2.0\", \"id\": 1, \"method\": \"$2\", \"params\": $3}" "${@:4}"; }

# corepack_yarn VERSION runs that version from the lab's registry, which signs nothing.
corepack_yarn() { COREPACK_NPM_REGISTRY=https://npm.test COREPACK_INTEGRITY_KEYS=0 COREPACK_ENABLE_AUTO_PIN=0 corepack "yarn@$1"; }

# browse URL prints a page. The browser's own sandbox needs namespaces, which few others give.
browse() { chromium-headless-shell --no-sandbox --disable-gpu --user-data-dir="$scratch/browser" --dump-dom "$1"; }

# s3 PATH [OPTION...] signs a request to mirror.test with the user's AWS keys.
s3() { curl -f --aws-sigv4 aws:amz:us-east-1:s3 -u "${AWS_ACCESS_KEY_ID-}:${AWS_SECRET_ACCESS_KEY-}" "https://mirror.test$1" "${@:2}"; }

# These two act with the user's token, or with whatever the sandbox gives in its place.
git_as_user() { git -c "http.https://forge.test.extraHeader=Authorization: Bearer ${FORGE_TOKEN-}" "$@"; }
gh_as_user() { GH_ENTERPRISE_TOKEN=${FORGE_TOKEN:-none} gh "$@"; }
