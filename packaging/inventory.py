"""Lists the crates that are linked into the programs, as a CycloneDX SBOM and as the texts of their licences.

Usage: inventory.py TARGET DIRECTORY
"""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

Package = dict[str, Any]
LICENCE_FILE = re.compile(r"(licen[cs]e|copying|copyright|notice|unlicense)", re.IGNORECASE)


def cargo(*words: str) -> str:
    return subprocess.run(["cargo", *words, "--locked"], check=True, stdout=subprocess.PIPE, text=True).stdout


def reference(name: str, version: str) -> str:
    return f"pkg:cargo/{name}@{version.replace('+', '%2B')}"


def linked_crates(target: str) -> dict[str, set[str]]:
    """Maps each linked crate to those that it depends on. The programs' own crate is first."""
    tree = cargo("tree", "--package=aee", f"--target={target}", "--edges=normal,no-proc-macro", "--prefix=depth")
    graph: dict[str, set[str]] = {}
    path: list[str] = []
    for depth, name, version in re.findall(r"^(\d+)(\S+) v(\S+)", tree, re.MULTILINE):
        path[int(depth) :] = [reference(name, version)]
        graph.setdefault(path[-1], set())
        if len(path) > 1:
            graph[path[-2]].add(path[-1])
    return graph


def component(package: Package, checksums: dict[str, str]) -> dict[str, Any]:
    purl = reference(package["name"], package["version"])
    return {
        "type": "application" if package["name"] == "aee" else "library",
        "bom-ref": purl,
        "purl": purl,
        "name": package["name"],
        "version": package["version"],
        # Old manifests write a choice of licences with a slash.
        "licenses": [{"expression": re.sub(r"\s*/\s*", " OR ", package["license"])}],
        "hashes": [{"alg": "SHA-256", "content": checksums[purl]}] if purl in checksums else [],
    }


def licence_texts(packages: list[Package]) -> str:
    """Returns each distinct licence file once, under the names of the crates that have it."""
    crates_by_text: dict[str, list[str]] = {}
    for package in packages:
        files = sorted(Path(package["manifest_path"]).parent.iterdir())
        texts = [file.read_text(errors="replace") for file in files if file.is_file() and LICENCE_FILE.match(file.name)]
        for text in texts or [f"Licensed under {package['license']}."]:
            crates_by_text.setdefault(text.strip(), []).append(f"{package['name']} {package['version']}")
    return "".join(f"{'=' * 78}\n{', '.join(crates)}\n\n{text}\n\n" for text, crates in crates_by_text.items())


def main(target: str, directory: Path) -> None:
    graph = linked_crates(target)
    metadata = json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={target}"))
    known = {reference(package["name"], package["version"]): package for package in metadata["packages"]}
    locked = tomllib.loads(Path("Cargo.lock").read_text())["package"]
    checksums = {reference(one["name"], one["version"]): one["checksum"] for one in locked if "checksum" in one}
    own, *others = (component(known[crate], checksums) for crate in graph)
    sbom = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": own},
        "components": others,
        "dependencies": [{"ref": crate, "dependsOn": sorted(used)} for crate, used in graph.items()],
    }
    (directory / "sbom.cdx.json").write_text(json.dumps(sbom, indent=2) + "\n")
    foreign = [known[crate] for crate in sorted(graph) if crate in checksums]
    (directory / "THIRD-PARTY-LICENSES").write_text(licence_texts(foreign))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
