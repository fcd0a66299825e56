"""Writes the same packages to a static npm registry, a Python index and a Cargo index, with dates and needs.

It runs in the lab's `www`. The Python index has its dates only in JSON, and serves no metadata by itself.
"""

import hashlib
import io
import json
import tarfile
import zipfile
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

# Each release has its age in days, if it has a date, and what it needs. Only the tests of `middle` need `devtool`.
RELEASES: list[tuple[str, str, int | None, list[str]]] = [
    ("base", "1.0.0", 90, []),
    ("top", "1.0.0", 30, ["middle"]),
    ("top", "1.1.0", 1, ["middle"]),
    ("top", "1.2.0", None, ["middle"]),
    ("middle", "1.0.0", 30, ["leaf"]),
    ("leaf", "1.0.0", 30, []),
    ("leaf", "1.0.1", 2, []),
    ("devtool", "1.0.0", 30, []),
    ("evil", "1.0.0", 30, []),
]


def write(path: str, content: bytes) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def tarball(files: dict[str, str]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def extend(path: str, empty: dict[str, Any], **more: Any) -> None:
    page = json.loads(Path(path).read_text()) if Path(path).exists() else empty
    for name, value in more.items():
        page[name] = page[name] + value if isinstance(value, list) else page[name] | value
    write(path, json.dumps(page).encode())


def npm(name: str, version: str, date: str | None, needs: list[str], for_tests: list[str], bundled: Sequence[str] = ()) -> None:
    manifest = {"name": name, "version": version, "dependencies": dict.fromkeys([*needs, *bundled], "^1.0.0")}
    manifest["bundleDependencies"] = list(bundled)
    inner = {f"package/node_modules/{one}/package.json": json.dumps({"name": one, "version": "1.0.0"}) for one in bundled}
    manifest["devDependencies"] = dict.fromkeys(for_tests, "*")
    file = f"storage.test/npm/{name}/-/{name}-{version}.tgz"
    write(file, content := tarball({"package/package.json": json.dumps(manifest)} | inner))
    listed = {version: manifest | {"dist": {"tarball": f"https://{file}", "shasum": hashlib.sha1(content).hexdigest()}}}
    empty = {"name": name, "versions": {}, "time": {}, "dist-tags": {}}
    more = {"versions": listed, "time": {version: date} if date else {}, "dist-tags": {"latest": version}}
    extend(f"storage.test/npm/{name}/index.json", empty, **more)


def python(name: str, version: str, date: str | None, needs: list[str], for_tests: list[str]) -> None:
    requirements = needs + [f'{tool}; extra == "test"' for tool in for_tests]
    lines = [f"Name: {name}", f"Version: {version}"] + [f"Requires-Dist: {one}" for one in requirements]
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as wheel:
        folder = f"{name}-{version}.dist-info"
        wheel.writestr(f"{folder}/METADATA", "\n".join(["Metadata-Version: 2.1", "Provides-Extra: test", *lines, ""]))
        wheel.writestr(f"{folder}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{folder}/RECORD", "")
    file = f"{name}-{version}-py3-none-any.whl"
    write(f"files.test/packages/{file}", packed.getvalue())
    listed: dict[str, Any] = {"filename": file, "url": f"https://files.test/packages/{file}"}
    listed |= {"hashes": {"sha256": hashlib.sha256(packed.getvalue()).hexdigest()}} | ({"upload-time": date} if date else {})
    extend(f"pypi.test/simple/{name}/index.json", {"meta": {"api-version": "1.0"}, "name": name, "files": []}, files=[listed])


def cargo(name: str, version: str, date: str | None, needs: list[str], for_tests: list[str], req: str = "^1") -> None:
    manifest = f'[package]\nname = "{name}"\nversion = "{version}"\n'
    content = tarball({f"{name}-{version}/Cargo.toml": manifest, f"{name}-{version}/src/lib.rs": ""})
    write(f"files.test/crates/{name}/{version}/download", content)
    usual = {"req": req, "features": [], "optional": False, "default_features": True}
    deps = [usual | {"name": one, "kind": "normal" if one in needs else "dev"} for one in needs + for_tests]
    line = {"name": name, "vers": version, "deps": deps, "features": {}, "cksum": hashlib.sha256(content).hexdigest()}
    page = Path("crates.test", f"3/{name[0]}" if len(name) == 3 else f"{name[:2]}/{name[2:4]}", name)
    page.parent.mkdir(parents=True, exist_ok=True)
    with page.open("a") as lines:
        print(json.dumps(line | ({"pubtime": date} if date else {})), file=lines)


write("crates.test/config.json", b'{"dl": "https://files.test/crates"}')
for name, version, days, needs in RELEASES:
    date = None if days is None else (datetime.now(timezone.utc) - timedelta(days)).strftime("%Y-%m-%dT%H:%M:%SZ")
    for publish in npm, python, cargo:
        publish(name, version, date, needs, ["devtool"] * (name == "middle"))
# Only the second major version of `base` needs another crate, and only `newer` needs that version.
cargo("base", "2.0.0", None, ["leaf"], [])
cargo("newer", "1.0.0", None, ["base"], [], "^2")
npm("bundler", "1.0.0", None, [], [], ["inner"])
