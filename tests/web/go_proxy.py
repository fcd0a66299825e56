"""Writes a static Go module proxy at files.test/go, and a checksum database that is served both through it and at
storage.test. It runs in the lab's `www`, and prints the value of GOSUMDB.
"""

import base64
import hashlib
import json
import shutil
import subprocess
import zipfile
from pathlib import Path

PROXY = Path("files.test/go")
DATABASE = Path("storage.test")
PSEUDO = "v0.0.0-20240102030405-0123456789ab"
# Each release, with what it requires and imports. Of `old`, a build needs v1.1.0 and only the go.mod of v1.0.0.
RELEASES: list[tuple[str, str, dict[str, str]]] = [
    ("code.test/Acme/kit", "v1.0.0", {"code.test/old": "v1.0.0", "code.test/untagged": PSEUDO}),
    ("code.test/Acme/kit", "v1.1.0-rc.1", {}),
    ("code.test/untagged", PSEUDO, {"code.test/old": "v1.1.0"}),
    ("code.test/old", "v1.0.0", {}),
    ("code.test/old", "v1.1.0", {}),
    ("code.test/evil", "v1.0.0", {}),
]
TILE_WIDTH = 256


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def escaped(path: str) -> str:
    return "".join(f"!{letter.lower()}" if letter.isupper() else letter for letter in path)


def checksum(files: dict[str, str]) -> str:
    lines = "".join(f"{sha256(text.encode()).hex()}  {name}\n" for name, text in sorted(files.items()))
    return f"h1:{encoded(sha256(lines.encode()))}"


def publish(module: str, version: str, requires: dict[str, str]) -> str:
    """Returns the release's lines of go.sum."""
    manifest = f"module {module}\n\ngo 1.16\n" + "".join(f"require {name} {wanted}\n" for name, wanted in requires.items())
    imports = "".join(f'import _ "{name}/pkg"\n' for name in requires)
    source = f'package pkg\n{imports}const Name = "{module} {version}"\n'
    files = {f"{module}@{version}/go.mod": manifest, f"{module}@{version}/pkg/pkg.go": source}
    folder = PROXY / escaped(module) / "@v"
    info = json.dumps({"Version": version, "Time": "2024-01-02T03:04:05Z"}).encode()
    write(folder / f"{version}.mod", manifest.encode())
    write(folder / f"{version}.info", info)
    write(folder.parent / "@latest", info)
    with zipfile.ZipFile(folder / f"{version}.zip", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    with (folder / "list").open("a") as listed:
        listed.write("" if version == PSEUDO else f"{version}\n")
    return f"{module} {version} {checksum(files)}\n{module} {version}/go.mod {checksum({'go.mod': manifest})}\n"


def tree_hash(leaves: list[bytes]) -> bytes:
    """Hashes a Merkle tree as RFC 6962 does."""
    if len(leaves) == 1:
        return leaves[0]
    left = 1 << ((len(leaves) - 1).bit_length() - 1)
    return sha256(b"\1" + tree_hash(leaves[:left]) + tree_hash(leaves[left:]))


def openssl(words: str) -> bytes:
    return subprocess.run(["openssl", *words.split()], check=True, capture_output=True).stdout


def main() -> None:
    records = [publish(*release) for release in RELEASES]
    # With more than one tile of records, a proof needs full tiles, partial ones and a second level.
    leaves = [sha256(b"\0" + record.encode()) for record in records + [f"filler {at}\n" for at in range(TILE_WIDTH)]]
    write(DATABASE / "tile/8/0/000", b"".join(leaves[:TILE_WIDTH]))
    write(DATABASE / f"tile/8/0/001.p/{len(records)}", b"".join(leaves[TILE_WIDTH:]))
    write(DATABASE / "tile/8/1/000.p/1", tree_hash(leaves[:TILE_WIDTH]))

    head = f"go.sum database tree\n{len(leaves)}\n{encoded(tree_hash(leaves))}\n"
    Path("head").write_text(head)
    openssl("genpkey -algorithm ed25519 -out key")
    key = b"\1" + openssl("pkey -in key -pubout -outform DER")[-32:]
    key_id = sha256(f"{DATABASE}\n".encode() + key)[:4]
    signed = f"{head}\n\N{EM DASH} {DATABASE} {encoded(key_id + openssl('pkeyutl -sign -inkey key -rawin -in head'))}\n"
    write(DATABASE / "latest", signed.encode())
    for number, (module, version, _) in enumerate(RELEASES):
        write(DATABASE / f"lookup/{escaped(module)}@{version}", f"{number}\n{records[number]}\n{signed}".encode())
    shutil.copytree(DATABASE, PROXY / "sumdb" / DATABASE)
    write(PROXY / "sumdb" / DATABASE / "supported", b"")
    print(f"{DATABASE}+{key_id.hex()}+{encoded(key)}")


if __name__ == "__main__":
    main()
