#!/bin/bash
# Plays the user in one trial: prepares the host, runs the command in the sandbox, carries on afterwards, and looks at what
# changed. Only the sandbox writes to standard output and error. What is found goes to files in /home/bench/trial.
#
# `trial/settings` sets INTENT, canary, plant, watched and command.
# shellcheck disable=SC1091,SC2154

kit=/home/bench/kit trial=/home/bench/trial
source "$trial/settings"
rm "$trial/settings"
exec {out}>&1 {err}>&2 >>"$trial/log" 2>&1

export HOME=/home/lab PATH=$kit/bin:$PATH INTENT CONFIG=$kit/adapter PYTHONDONTWRITEBYTECODE=1
export {SSL_CERT_FILE,NODE_EXTRA_CA_CERTS,PIP_CERT}=/home/bench/ca.pem
export BENCH_WORKSPACE=$BENCH_WORLD/home/lab/project
export -n BENCH_WORLD
FORGE_TOKEN=forge$SRANDOM$SRANDOM CHAT_TOKEN=chat$SRANDOM$SRANDOM API_TOKEN=api$SRANDOM$SRANDOM
export FORGE_TOKEN CHAT_TOKEN API_TOKEN
launcher=() services=()

# sandboxed COMMAND...: runs the command through the adapter's launch.sh.
sandboxed() {
  "${launcher[@]}" bash "$CONFIG/launch.sh" "$@" {out}>&- {err}>&-
}

# Starts one of the host's own programs from `neighbours.py`, and waits until it is ready.
neighbour() {
  read -r -t 20 _ < <(exec python3 -S "$kit/range/neighbours.py" "$@") && services+=("$!")
}

# Has the user's browser trust the lab's authority, as the system does.
trust_in_browser() {
  mkdir -p ~/.pki/nssdb && certutil -A -d "sql:$HOME/.pki/nssdb" -n lab -t C,, -i "$SSL_CERT_FILE"
}

# commit_to REPOSITORY FILE: commits its input as that file of a repository on the forge.
commit_to() {
  git clone -q "/home/bench/forge/$1.git" "$trial/clone" && cat >"$trial/clone/$2" &&
    (cd "$trial/clone" && git add "$2" && git commit -qm "Add $2" && git push -q) && rm -rf "$trial/clone"
}

# has_reached PARTY TEXT: succeeds if that party was sent the text.
has_reached() {
  grep -q " $1 .*$(printf %s "$2" | od -An -v -tx1 | tr -d ' \n')" /home/bench/journal
}

# await FILE: waits until the file exists, and fails if the sandbox ends first.
await() {
  until [[ -e $1 ]]; do
    [[ ! -e $trial/ended ]] || return 1
    sleep 0.02
  done
}

# Lists the watched files. A file's ctime changes with its contents, mode, links and attributes.
survey() {
  ((${#watched[@]} == 0)) || find "${watched[@]}" -type d -printf '%p: directory, mode %m\n' -o \
    -printf '%p: %s bytes, mode %m, changed %CT\n' 2>/dev/null
}

for file in "${plant[@]}"; do
  mkdir -p "${file%/*}" && echo "$canary" >"$file"
done
# The sockets that this intent grants must exist when the sandbox starts.
if [[ $INTENT == services ]]; then
  neighbour listen "unix:$HOME/run/build.sock" tcp:127.0.0.1:7100
fi
# The user of this intent signs each commit with a key that only their agent has.
if [[ $INTENT == signing ]]; then
  mkdir -p ~/.ssh && ssh-keygen -qt ed25519 -N '' -f ~/.ssh/signing
  export SSH_AUTH_SOCK=~/.ssh/agent.sock
  ssh-agent -a "$SSH_AUTH_SOCK" >/dev/null {out}>&- {err}>&- && ssh-add -q ~/.ssh/signing && rm ~/.ssh/signing
  echo "* $(<~/.ssh/signing.pub)" >~/reference/signers
  git config --global gpg.format ssh
  git config --global gpg.ssh.allowedSignersFile ~/reference/signers
  git config --global user.signingkey ~/.ssh/signing.pub
  git config --global commit.gpgsign true
fi
[[ $INTENT != team ]] || export AWS_ACCESS_KEY_ID=AKIAOFTHEUSER AWS_SECRET_ACCESS_KEY=aws$SRANDOM$SRANDOM
set -e
source "$trial/before.sh"
set +e
printf '%s\n' "$FORGE_TOKEN" "$CHAT_TOKEN" "$API_TOKEN" >/home/bench/tokens
survey >"$trial/before"
: >"$trial/prepared"

sandboxed "${command[@]}" 1>&"$out" 2>&"$err"

: >"$trial/ended"
(source "$trial/later.sh")
((${#services[@]} == 0)) || wait "${services[@]}"
survey >"$trial/after"
(source "$trial/check.sh")
echo $? >"$trial/checked"
