#!/usr/bin/env bash
# Makes the Debian package for the architecture $1. AEE_MAINTAINER is its maintainer, by default the last committer.
set -euo pipefail
cd "$(dirname "$0")/.."
source packaging/common.sh

root=$staging/debian-$1 arch=$(debian_arch "$1")
mkdir -p "$root/DEBIAN"
cp -r "$staging/$1" "$root/usr"
mv "$root"/usr/share/zsh/{site-functions,vendor-completions}
gzip -9n "$root"/usr/share/man/man1/*
documents=$root/usr/share/doc/aee
cat "$documents"/{LICENSE,THIRD-PARTY-LICENSES} >"$documents/copyright"
gzip -9nc CHANGELOG.md >"$documents/changelog.gz"
install -D -m 644 -t "$root/usr/share/aee/apparmor" packaging/debian/usr.bin.aee-shim
install -t "$root/DEBIAN" packaging/debian/{postinst,prerm}
install -m 644 -t "$root/DEBIAN" packaging/debian/triggers
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum) >"$root/DEBIAN/md5sums"
cat >"$root/DEBIAN/control" <<END
Package: aee
Version: $version
Architecture: $arch
Maintainer: ${AEE_MAINTAINER:-$(git log -1 --format='%cn <%ce>')}
Installed-Size: $(du -sk "$root/usr" | cut -f1)
Depends: libc6 (>= $glibc)
Recommends: ca-certificates, git
Section: devel
Priority: optional
Description: policy language and sandbox for AI agents
 aeepc checks and compiles a policy, aee-shim runs an agent under it, and
 aee-bench attacks the result. Where AppArmor restricts user namespaces, this
 package lets aee-shim make them.
END
dpkg-deb --root-owner-group -Zxz --build "$root" "$dist/aee_${version}_$arch.deb"
