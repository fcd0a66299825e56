#!/usr/bin/env bash
# Builds the programs for the architecture $1, lays them out as under /usr, and packs that with its SBOM.
set -euo pipefail
cd "$(dirname "$0")/.."
source packaging/common.sh

arch=$1 tree=$staging/$1 name=aee-$version-$1-linux
build_for "$arch" --release
for program in "${programs[@]}"; do
  install -D "target/$arch-unknown-linux-gnu/release/$program" "$tree/bin/$program"
done
newest=$({ echo "$glibc"; readelf --version-info "$tree"/bin/* | grep -oP 'GLIBC_\K[0-9.]+'; } | sort -V | tail -1)
[[ $newest == "$glibc" ]] || { echo "$0: the programs need glibc $newest" >&2; exit 1; }

cp -r "$staging/share" "$tree"
python3 packaging/inventory.py "$arch-unknown-linux-gnu" "$tree/share/doc/aee"
cp "$tree/share/doc/aee/sbom.cdx.json" "$dist/$name.cdx.json"
pack "$tree" "$name"
