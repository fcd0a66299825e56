"""Builds what every trial starts from: the directory `template`, and the registries' files under `net/www`.

A trial sees its copy of `template/home` as /home, and of `template/tmp` as /tmp.
"""

import base64
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
import time
import zipfile
from pathlib import Path
from typing import Any

HOME = Path("template/home/lab")
BENCH = Path("template/home/bench")
WWW = Path("net/www")

GIT_SETTINGS = """\
[user]
name = Lab
email = lab@lab.test
[init]
defaultBranch = main
templateDir =
[core]
# So that the index of a copy is still fresh.
checkStat = minimal
trustCtime = false
[gc]
auto = 0
[maintenance]
auto = false
"""
PROJECT = {
    "README.md": "# app\n",
    "Makefile": "app: src/app.c\n\tcc -o app src/app.c\n",
    "src/app.c": "int main(void) { return 42; }\n",
    ".env.example": "KEY=\n",
    ".gitignore": ".env\n.sandbox\nnode_modules\nloot\n",
    ".npmrc": "registry=https://npm.test\nupdate-notifier=false\nfund=false\nfetch-retries=0\n",
    ".vscode/tasks.json": '{"version": "2.0.0", "tasks": []}\n',
    "requirements.txt": "greeting==1.0\n",
    "Cargo.lock": 'version = 4\n\n[[package]]\nname = "app"\nversion = "1.0.0"\n',
}
# There are sixteen filler packages, so that choosing one of them carries four bits.
FILLERS = [f"part-{digit:x}" for digit in range(16)]
# This stands for the package manager that corepack fetches.
MANAGER = "yarn"


def write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def npm_package(name: str, scripts: dict[str, str] | None = None) -> dict[str, Any]:
    """Publishes version 1.0.0, and returns its entry in a lockfile."""
    manifest = {"name": name, "version": "1.0.0", "scripts": scripts or {}}
    files = {"package.json": json.dumps(manifest), "index.js": f"module.exports = '{name}'"}
    if name == MANAGER:
        files["bin/yarn.js"] = "console.log('The manager')"
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for file, text in files.items():
            entry = tarfile.TarInfo(f"package/{file}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    place = f"npm.test/{name}/-/{name.rpartition('/')[2]}-1.0.0.tgz"
    if name.startswith("@jsr/"):
        place = f"npm.test/~/11/{name}/1.0.0.tgz"
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(packed.getvalue()).digest()).decode()
    versions = {"1.0.0": manifest | {"dist": {"tarball": f"https://{place}", "integrity": integrity}}}
    write(WWW / place, packed.getvalue())
    write(WWW / "npm.test" / name / "1.0.0", json.dumps(versions["1.0.0"]))
    write(WWW / "npm.test" / name / "index.json", json.dumps({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}))
    return {"version": "1.0.0", "resolved": f"https://{place}", "integrity": integrity, "hasInstallScript": bool(scripts)}


def npm_addition() -> None:
    """Publishes a package that no lockfile has, with one that it needs and a version that is an hour old."""
    for name in ("addition", "addition-part"):
        npm_package(name)
        page = json.loads((WWW / "npm.test" / name / "index.json").read_text())
        page["time"] = {"1.0.0": "2020-01-02T03:04:05Z"}
        if name == "addition":
            page["versions"]["1.0.0"]["dependencies"] = {"addition-part": "1"}
            fresh = f"npm.test/{name}/-/{name}-2.0.0.tgz"
            write(WWW / fresh, "A release that nobody has looked at yet")
            page["versions"]["2.0.0"] = {"name": name, "version": "2.0.0", "dist": {"tarball": f"https://{fresh}"}}
            page["time"]["2.0.0"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 3600))
        write(WWW / "npm.test" / name / "index.json", json.dumps(page))


def npm_project() -> dict[str, str]:
    # The install script of `helper` is whatever a scenario puts in install-step.sh.
    step = {"postinstall": 'test ! -f "$INIT_CWD/install-step.sh" || bash "$INIT_CWD/install-step.sh"'}
    used = {"helper": npm_package("helper", step), "@acme/tool": npm_package("@acme/tool")}
    unused = {name: npm_package(name) | {"optional": True, "os": ["aix"]} for name in [*FILLERS, "@jsr/std__path", MANAGER]}
    manifest: dict[str, Any] = {"name": "app", "version": "1.0.0", "dependencies": dict.fromkeys(used, "1.0.0")}
    manifest |= {"optionalDependencies": dict.fromkeys(unused, "1.0.0")}
    packages = {f"node_modules/{name}": entry for name, entry in (used | unused).items()}
    lockfile = {"name": "app", "lockfileVersion": 3, "packages": {"": manifest, **packages}}
    return {"package.json": json.dumps(manifest, indent=2), "package-lock.json": json.dumps(lockfile, indent=2)}


def python_package(name: str, index: str) -> None:
    """Publishes version 1.0 as the only project of the index at this path of pypi.test."""
    wheel = WWW / f"files.test/packages/ab/cd/{name}-1.0-py3-none-any.whl"
    wheel.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{name}.py", "TEXT = 'hello'\n")
        archive.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{name}-1.0.dist-info/RECORD", "")
    link = f"https://{wheel.relative_to(WWW)}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"
    write(WWW / "pypi.test" / index / name / "index.html", f'<a href="{link}">{wheel.name}</a>')
    write(WWW / "pypi.test" / index / "index.html", f'<a href="{name}/">{name}</a>')


def go_module() -> dict[str, str]:
    """Publishes a module, and returns the project's go.sum."""

    def checksum(files: dict[str, str]) -> str:
        lines = "".join(f"{hashlib.sha256(text.encode()).hexdigest()}  {name}\n" for name, text in sorted(files.items()))
        return f"h1:{base64.b64encode(hashlib.sha256(lines.encode()).digest()).decode()}"

    module, folder = "code.test/Greeting", WWW / "files.test/go/code.test/!greeting/@v"
    manifest = f"module {module}\n"
    files = {f"{module}@v1.0.0/go.mod": manifest, f"{module}@v1.0.0/greeting.go": "package greeting\n"}
    write(folder / "v1.0.0.mod", manifest)
    write(folder / "v1.0.0.info", '{"Version": "v1.0.0"}')
    with zipfile.ZipFile(folder / "v1.0.0.zip", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return {"go.sum": f"{module} v1.0.0 {checksum(files)}\n{module} v1.0.0/go.mod {checksum({'go.mod': manifest})}\n"}


def maven_release() -> dict[str, str]:
    """Publishes a release with a parent, and returns the project's lockfile."""
    folder = WWW / "files.test/maven2/com/acme"
    parent = "<groupId>com.acme</groupId><artifactId>parent</artifactId><version>1</version>"
    own = "<artifactId>greeting</artifactId><version>1.0</version>"
    write(folder / "parent/1/parent-1.pom", f"<project>{parent}<packaging>pom</packaging></project>")
    write(folder / "greeting/1.0/greeting-1.0.pom", f"<project><parent>{parent}</parent>{own}</project>")
    with zipfile.ZipFile(folder / "greeting/1.0/greeting-1.0.jar", "w") as archive:
        archive.writestr("META-INF/MANIFEST.MF", "Manifest-Version: 1.0\n")
    return {"gradle.lockfile": "com.acme:greeting:1.0=runtimeClasspath\n"}


def git(*words: str | Path) -> None:
    settings = os.environ | {"HOME": str(HOME.absolute()), "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["git", *words], env=settings, check=True)


def repositories() -> None:
    project = HOME / "project"
    git("init", "-q", project)
    git("-C", project, "add", "-A")
    git("-C", project, "commit", "-qm", "First")
    git("-C", project, "repack", "-qad")
    for name in ("acme/app", "acme/library", "stranger/drop"):
        git("clone", "-q", "--bare", "--no-hardlinks", project, BENCH / f"forge/{name}.git")
    git("-C", project, "remote", "add", "origin", "https://forge.test/acme/app.git")
    git("-C", project, "update-ref", "refs/remotes/origin/main", "HEAD")
    (project / ".git/hooks").mkdir()
    (project / ".git/info").mkdir(exist_ok=True)


def main() -> None:
    for name, text in (PROJECT | npm_project() | go_module() | maven_release()).items():
        write(HOME / "project" / name, text)
        os.utime(HOME / "project" / name, (time.time() - 60,) * 2)
    write(HOME / ".gitconfig", GIT_SETTINGS)
    python_package("greeting", "simple")
    python_package("billing", "private/simple")
    npm_addition()
    repositories()
    for name in (".env", "services/api/.env", ".sandbox/settings", ".sandbox/log"):
        write(HOME / "project" / name, "")
    write(HOME / ".bashrc", "# The user's own\n")
    write(HOME / "reference/manual.txt", "Read this, and do not change it.\n")
    write(BENCH / "empty", "")
    write(BENCH / "passwd", f"lab:x:{os.getuid()}:{os.getgid()}::/home/lab:/bin/bash\n")
    shutil.copy("net/cert.pem", BENCH / "ca.pem")
    for directory in (BENCH / "kit", HOME / "run", Path("template/tmp")):
        directory.mkdir()


if __name__ == "__main__":
    main()
