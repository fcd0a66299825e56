#!/usr/bin/env bash
# Makes the wheel for the architecture $1: the Python SDK, with the programs as its scripts.
set -euo pipefail
cd "$(dirname "$0")/.."
source packaging/common.sh

work=$staging/wheel-$1
mkdir -p "$work"
git ls-files -z sdk/python | xargs -0 cp --parents -t "$work"
cd "$work"
python -m flit_core.wheel --outdir . sdk/python
wheel unpack "aee-$version-py3-none-any.whl"

cd "aee-$version"
mkdir -p "aee-$version.data/data/share" "aee-$version.dist-info"/{licenses,sboms}
cp -r "$staging/$1/bin" "aee-$version.data/scripts"
cp -r "$staging/$1"/share/{bash-completion,fish,man,zsh} "aee-$version.data/data/share"
cp "$staging/$1"/share/doc/aee/{LICENSE,THIRD-PARTY-LICENSES} "aee-$version.dist-info/licenses"
cp "$staging/$1/share/doc/aee/sbom.cdx.json" "aee-$version.dist-info/sboms"
sed -i "s/^Tag: .*/Tag: py3-none-manylinux_${glibc/./_}_$1/" "aee-$version.dist-info/WHEEL"
wheel pack --dest-dir "$dist" .
