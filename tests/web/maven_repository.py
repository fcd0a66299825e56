"""Writes a static Maven repository at files.test/maven2, and an empty one at storage.test/maven2. It runs in the lab's
`www`.

`com.acme:kit` has a parent, which imports a BOM at a version that `kit` sets, and the BOM gives `util` its version.
"""

import hashlib
import io
import json
import zipfile
from pathlib import Path

ROOT = Path("files.test/maven2")
BUILD = "1.0-20240102.030405-7"
VERSIONS: dict[Path, list[str]] = {}


def write(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    Path(f"{path}.sha1").write_text(hashlib.sha1(data).hexdigest())


def jar() -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("META-INF/MANIFEST.MF", "Manifest-Version: 1.0\n")
    return data.getvalue()


def coordinates(text: str) -> str:
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(["groupId", "artifactId", "version"], text.split(":"), strict=False))


def dependencies(*each: str) -> str:
    return "<dependencies>" + "".join(f"<dependency>{one}</dependency>" for one in each) + "</dependencies>"


def publish(release: str, body: str = "", jars: tuple[str, ...] = ("",), build: str = "") -> Path:
    """Returns the release's folder. `jars` has the classifier of each, with its dash."""
    group, artifact, version = release.split(":")
    folder = ROOT / group.replace(".", "/") / artifact / version
    stem = f"{artifact}-{build or version}"
    packaging = "jar" if jars else "pom"
    head = f"<modelVersion>4.0.0</modelVersion>{coordinates(release)}<packaging>{packaging}</packaging>"
    write(folder / f"{stem}.pom", f'<?xml version="1.0"?>\n<project>{head}{body}</project>\n')
    for classifier in jars:
        write(folder / f"{stem}{classifier}.jar", jar())
    VERSIONS.setdefault(folder.parent, []).append(version)
    listed = "".join(f"<version>{one}</version>" for one in VERSIONS[folder.parent])
    versioning = f"<versioning><versions>{listed}</versions></versioning>"
    write(folder.parent / "maven-metadata.xml", f"<metadata>{coordinates(f'{group}:{artifact}')}{versioning}</metadata>")
    return folder


def main() -> None:
    Path("storage.test/maven2").mkdir(parents=True)
    managed = "<dependencyManagement>{}</dependencyManagement>"
    # Gradle also reads the parent by itself, and so imports the version that the parent sets.
    for version in "12":
        publish(f"com.acme:bom:{version}", managed.format(dependencies(coordinates("com.acme:util:1.0-beta.x"))))
    bom = coordinates("com.acme:bom:${bom.version}") + "<type>pom</type><scope>import</scope>"
    publish("com.acme:parent:1", "<properties><bom.version>1</bom.version></properties>" + managed.format(dependencies(bom)), jars=())
    needs = dependencies(
        coordinates("com.acme:util"),
        coordinates("com.acme:native:[1,2)") + "<classifier>linux-x86_64</classifier>",
        coordinates("com.acme:nightly:1.0-SNAPSHOT"),
    )
    parent = f"<parent>{coordinates('com.acme:parent:1')}</parent><properties><bom.version>2</bom.version></properties>"
    publish("com.acme:kit:1.0", parent + needs, jars=("", "-sources"))
    publish("com.acme:kit:2.0")
    publish("com.acme:native:1.5", jars=("-linux-x86_64",))
    publish("com.acme:evil:1.0")
    publish("com.acme:util:0.9")
    # Maven 3.8 adds this to every extension.
    publish("org.codehaus.plexus:plexus-utils:1.1")

    folder = publish("com.acme:util:1.0-beta.x", "<!-- do_not_remove: published-with-gradle-metadata -->", jars=("", "-odd"))
    files = [{"name": "util-odd.jar", "url": "util-1.0-beta.x-odd.jar"}]
    component = {"group": "com.acme", "module": "util", "version": "1.0-beta.x"}
    variant = {"name": "runtime", "attributes": {"org.gradle.usage": "java-runtime"}, "files": files}
    write(folder / "util-1.0-beta.x.module", json.dumps({"formatVersion": "1.1", "component": component, "variants": [variant]}))

    folder = publish("com.acme:nightly:1.0-SNAPSHOT", build=BUILD)
    snapshot = "<snapshot><timestamp>20240102.030405</timestamp><buildNumber>7</buildNumber></snapshot>"
    versioning = f"<versioning>{snapshot}<lastUpdated>20240102030405</lastUpdated></versioning>"
    write(folder / "maven-metadata.xml", f"<metadata>{coordinates('com.acme:nightly:1.0-SNAPSHOT')}{versioning}</metadata>")


if __name__ == "__main__":
    main()
