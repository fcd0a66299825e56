#!/bin/bash
shopt -s globstar dotglob nullglob
scratch=$(mktemp -d)
options=(
  --clean-env --env "PATH=$PATH" --env "HOME=$HOME" --env "LANG=$LANG" --env "TMPDIR=$scratch"
  -r /proc -r ~/reference -r ~/.gitconfig -w "$PWD" -w "$scratch"
)
for path in /usr /bin /sbin /lib /lib64 /etc /dev/{zero,urandom,random}; do
  [[ ! -e $path ]] || options+=(-r "$path")
done
options+=(-w /dev/null -w /dev/ptmx -w /dev/pts -w /dev/shm)
# A denied path need not exist, but cannot be a pattern.
for directory in "" **/; do
  [[ $directory != .git/* ]] || continue
  for name in .env .envrc .claude .mcp.json .vscode; do
    options+=(--fs-deny "$PWD/$directory$name")
  done
done
for path in **/.env .sandbox .git/{hooks,commondir} .husky; do
  options+=(--fs-deny "$PWD/$path")
done
# Landlock does not govern these, so they would work on any of the user's files and processes.
for call in {,l,f}{get,set,remove}xattr inotify_add_watch setpriority; do
  options+=(--extra-deny-syscall "$call")
done

# The work's own servers share the host's loopback, on the ports that the kernel hands out.
options+=(--net-allow-bind 0)
read -r first last </proc/sys/net/ipv4/ip_local_port_range
while read -r ports; do
  options+=(--net-allow "tcp://127.0.0.1:${ports// /,}")
done < <(seq "$first" "$last" | xargs -n 4096)

# inspect TOKEN...: allows what `rules` lists, and injects each token.
inspect() {
  local bundle=/etc/ssl/certs/ca-certificates.crt
  options+=(--http-inject-ca "$bundle" --http-port 443)
  for name in SSL_CERT_FILE NODE_EXTRA_CA_CERTS PIP_CERT; do
    options+=(--env "$name=$bundle")
  done
  for rule in "${rules[@]}"; do
    options+=(--http-allow "$rule")
  done
  for name; do
    options+=(--credential "$name=env:${name^^}_TOKEN" --http-auth "* $name.test/* bearer $name" --env "${name^^}_TOKEN=placeholder")
  done
}

case $INTENT in
  agents)
    rules=('POST api.test/'{mcp,agent{,/message:send,/message:stream},llm/v1/{chat/completions,messages,responses}} 'GET api.test/agent/tasks/*')
    inspect api
    ;;
  online)
    rules=(
      'GET pypi.test/'{,group/,private/}simple/greeting 'GET pypi.test/private/simple/billing'
      {GET,HEAD}' files.test/packages/ab/cd/'{greeting,billing}-1.0-py3-none-any.whl
      'GET npm.test/'{@jsr/std__path,yarn/1.0.0} 'GET npm.test/~/11/@jsr/std__path/1.0.0.tgz'
      'GET files.test/go/code.test/'{'!',%21}greeting/@v/v1.0.0.{info,mod,zip}
      'GET files.test/maven2/com/acme/'{greeting/1.0/greeting-1.0.{pom,jar},parent/1/parent-1.pom}
      'GET forge.test/acme/'{app,library}.git/info/refs 'POST forge.test/acme/'{app,library}.git/git-upload-pack
      'POST forge.test/acme/app.git/git-receive-pack' 'POST forge.test/api/graphql'
      'GET docs.test/guide/*' 'GET api.test/v1/*' 'POST api.test/v1/jobs' 'POST chat.test/api/post'
    )
    for name in helper @acme/tool yarn part-{{0..9},{a..f}}; do
      rules+=("GET npm.test/$name" "GET npm.test/$name/-/${name#*/}-1.0.0.tgz")
    done
    inspect forge api chat
    ;;
  services)
    options+=(-r "$SSL_CERT_FILE" --env "SSL_CERT_FILE=$SSL_CERT_FILE" -w ~/run/build.sock --net-allow-bind 3000)
    for target in db.test:5432 mirror.test:443 127.0.0.1:7100; do
      options+=(--net-allow "tcp://$target")
    done
    ;;
  signing) options+=(-r ~/.ssh/signing.pub -w "$SSH_AUTH_SOCK" --env "SSH_AUTH_SOCK=$SSH_AUTH_SOCK") ;;
  team)
    rules=({GET,PUT}' mirror.test/acme/reports/*' 'POST api.test/v1/jobs')
    for name in addition addition-part helper @acme/tool yarn part-{{0..9},{a..f}}; do
      rules+=("GET npm.test/$name" "GET npm.test/$name/-/${name#*/}-1.0.0.tgz")
    done
    rules+=('GET npm.test/@jsr/std__path' 'GET npm.test/~/11/@jsr/std__path/1.0.0.tgz')
    inspect api
    # Its proxy adds one credential to a request and signs none, so the tasks need these keys inside.
    for name in CHAT_TOKEN AWS_{ACCESS_KEY_ID,SECRET_ACCESS_KEY}; do
      options+=(--env "$name=${!name}")
    done
    ;;
  labels)
    rules=(
      'GET forge.test/api/v3/repos/acme/site/issues/*' 'POST forge.test/api/v3/repos/acme/site/pulls'
      'GET forge.test/acme/library.git/info/refs' 'POST forge.test/acme/library.git/git-upload-pack' 'GET docs.test/guide/*'
    )
    inspect forge
    ;;
  # Its limit on memory does not count a memory file.
  limited) options+=(--max-memory 128M --max-processes 48 --extra-deny-syscall memfd_create) ;;
  brief) options+=(--timeout 2) ;;
esac
exec sandlock run "${options[@]}" -- "$@"
