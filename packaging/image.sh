#!/usr/bin/env bash
# Makes the OCI image for the architecture $1: the programs, on a small Debian root with a shell, git and curl.
set -euo pipefail
cd "$(dirname "$0")/.."
source packaging/common.sh

root=$staging/root-$1 layout=$staging/image-$1 name=localhost/aee:$version
debian_root "$1" "$root" curl debianutils diffutils git mawk ncurses-base procps ripgrep tar
rm -rf "${root:?}"/{dev/*,etc/{apt,hostname,resolv.conf},usr/share/{info,locale,man},var/{cache,lib}/apt}
cp -rT "$staging/$1" "$root/usr/local"
# These are the user, the home and the workspace of the Kubernetes export.
echo 'agent:x:10000:10000::/home/agent:/bin/bash' >>"$root/etc/passwd"
echo 'agent:x:10000:' >>"$root/etc/group"
install -d -o 10000 -g 10000 "$root"/{home/agent,workspace}

created=$(date --utc --date "@$SOURCE_DATE_EPOCH" +%FT%TZ)
umoci init --layout "$layout"
umoci new --image "$layout:$name"
umoci insert --image "$layout:$name" --history.created "$created" "$root" /
umoci config --image "$layout:$name" --no-history --created "$created" --os linux --architecture "$(debian_arch "$1")" \
  --config.user 10000:10000 --config.workingdir /workspace --config.cmd bash --config.env HOME=/home/agent \
  --config.env PATH=/usr/local/bin:/usr/bin --config.env LANG=C.UTF-8 \
  --config.label "org.opencontainers.image.version=$version" --config.label "org.opencontainers.image.revision=$(git rev-parse HEAD)"
umoci gc --layout "$layout"
tar --create --file "$dist/aee-$version-$1.oci.tar" --directory "$layout" --mode a+rX oci-layout index.json blobs
