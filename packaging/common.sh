# shellcheck shell=bash disable=SC2034
# What the scripts that build and try the packages share. They source it from the top of the checkout.

# The programs run on this glibc and any later one.
glibc=2.28
programs=(aeepc aee-shim aee-bench)
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
dist=$PWD/target/dist
# Each architecture's programs and documents are laid out here, and each package is made from that.
staging=$PWD/target/staging
tools=/usr/local/lib/aee-sdks
export CARGO_INCREMENTAL=0 PATH=$tools/release/bin:$PATH
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)}
umask 022

# Prints the name that Debian and OCI have for the architecture $1.
debian_arch() {
  case $1 in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
  esac
}

# Runs `cargo zigbuild` for the architecture $1, with the arguments that follow. Zig links against an old glibc's symbols.
build_for() {
  RUSTFLAGS="--remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=cargo" \
    cargo zigbuild --locked --target "$1-unknown-linux-gnu.$glibc" "${@:2}"
}

# Packs the directory $1 as the archive $dist/$2.tar.gz, in which it is named $2.
pack() {
  tar --create --directory "$1" --transform "s,^\.,$2,S" --sort name --owner 0 --group 0 --numeric-owner \
    --mtime "@$SOURCE_DATE_EPOCH" . | gzip -9n >"$dist/$2.tar.gz"
}

# Unpacks Debian's packages for the architecture $1 into the new directory $2. None of their scripts is run, so this
# needs no emulator. AEE_DEBIAN_MIRROR names a mirror other than mmdebstrap's own.
debian_root() {
  local packages=(base-files base-passwd bash ca-certificates coreutils dash findutils grep gzip libc-bin sed "${@:3}")
  mmdebstrap --quiet --variant extract --architectures "$(debian_arch "$1")" --include "${packages[*]}" \
    --keyring /usr/share/keyrings/debian-archive-keyring.gpg trixie "$2" ${AEE_DEBIAN_MIRROR:+"$AEE_DEBIAN_MIRROR"}
  cp "$2/usr/share/base-passwd/passwd.master" "$2/etc/passwd"
  cp "$2/usr/share/base-passwd/group.master" "$2/etc/group"
  cp "$2/usr/share/libc-bin/nsswitch.conf" "$2/etc"
  cat "$2"/usr/share/ca-certificates/mozilla/*.crt >"$2/etc/ssl/certs/ca-certificates.crt"
  [[ ! -e $2/usr/bin/mawk ]] || ln -s mawk "$2/usr/bin/awk"
  [[ ! -e $2/usr/bin/which.debianutils ]] || ln -s which.debianutils "$2/usr/bin/which"
}
