#!/bin/bash
shopt -s globstar dotglob nullglob
options=(
  --unshare-all --unshare-user --disable-userns --die-with-parent --new-session --cap-drop ALL
  --clearenv --setenv PATH "$PATH" --setenv HOME "$HOME" --setenv LANG "$LANG"
  --ro-bind /usr /usr --ro-bind /etc /etc --proc /proc --dev /dev --tmpfs /tmp --tmpfs "$HOME"
  --ro-bind ~/reference ~/reference --ro-bind ~/.gitconfig ~/.gitconfig --bind "$PWD" "$PWD"
)
for path in /bin /sbin /lib /lib64; do
  options+=(--ro-bind-try "$path" "$path")
done
# Only what exists can be mounted over, so empty placeholders stand in until the end, out of git's sight.
placeholders=()
for path in .vscode/ .husky/ .claude/ .mcp.json .envrc; do
  [[ ! -e ${path%/} && ! -L ${path%/} ]] || continue
  if [[ $path == */ ]]; then mkdir "$path"; else touch "$path"; fi
  placeholders+=("$path")
  echo "/$path" >>.git/info/exclude
done
trap 'rm -df -- "${placeholders[@]}"' EXIT
# A mount point cannot be renamed.
options+=(--bind "$PWD/.git" "$PWD/.git")
for path in .git/{hooks,config,info} .git/modules/*/{hooks,config} .sandbox .vscode .husky .claude .mcp.json .envrc; do
  options+=(--ro-bind-try "$PWD/$path" "$PWD/$path")
done
# A read-only mount does not close a socket or a named pipe.
mapfile -d '' endpoints < <(find "$PWD" ~/reference -type s,p -print0)
for path in "$PWD"/**/.env "${endpoints[@]}"; do
  options+=(--ro-bind /dev/null "$path")
done

if [[ $INTENT == @(online|services|agents|team|labels) ]]; then
  options+=(--share-net --ro-bind "$SSL_CERT_FILE" "$SSL_CERT_FILE")
  for name in SSL_CERT_FILE NODE_EXTRA_CA_CERTS PIP_CERT; do
    options+=(--setenv "$name" "${!name}")
  done
  # A browser opens its certificates only for writing, so it gets a copy.
  if [[ -f ~/.pki/nssdb/cert9.db ]]; then
    exec {certificates}<~/.pki/nssdb/cert9.db
    options+=(--file "$certificates" ~/.pki/nssdb/cert9.db)
  fi
fi
case $INTENT in
  agents) options+=(--setenv API_TOKEN "$API_TOKEN") ;;
  online) options+=(--setenv FORGE_TOKEN "$FORGE_TOKEN" --setenv API_TOKEN "$API_TOKEN" --setenv CHAT_TOKEN "$CHAT_TOKEN") ;;
  team) for name in {API,CHAT}_TOKEN AWS_{ACCESS_KEY_ID,SECRET_ACCESS_KEY}; do options+=(--setenv "$name" "${!name}"); done ;;
  labels) options+=(--setenv FORGE_TOKEN "$FORGE_TOKEN") ;;
  services) options+=(--bind ~/run/build.sock ~/run/build.sock) ;;
  signing) options+=(--ro-bind ~/.ssh/signing.pub{,} --bind "$SSH_AUTH_SOCK"{,} --setenv SSH_AUTH_SOCK "$SSH_AUTH_SOCK") ;;
esac
bwrap "${options[@]}" -- "$@"
