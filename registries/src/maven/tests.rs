//! Tests which requests a Maven repository recognises, and how its lists and POMs are read.

use super::{Maven, Pom};
use crate::composed::{Composed, ListFormat};
use crate::registry::{Observed, Wanted, WantedKind};
use crate::testing::{index_page, names, observe, recognise};

/// Returns the pin that a request for a path under `com/acme/kit` needs, and the rest.
#[track_caller]
fn get(path: &str) -> (Option<String>, Composed) {
    let path = format!("/r/com/acme/kit/{path}");
    let Some(Wanted { name, version, kind: WantedKind::Composed(composed) }) =
        recognise(&Maven, "/r", &path, "")
    else {
        panic!("{path} is not a download");
    };
    assert_eq!((name.as_deref(), &composed.path), (Some("com.acme:kit"), &names(&path)));
    (version, *composed)
}

#[test]
fn metadata_needs_only_the_pin_of_a_pom() {
    assert_eq!(get("maven-metadata.xml.sha1").0, None);
    assert_eq!(get("1-SNAPSHOT/maven-metadata.xml").0.unwrap(), "1-SNAPSHOT/pom");
    assert_eq!(get("1.0/kit-1.0.module").0.unwrap(), "1.0/pom");
    assert_eq!(get("1.0/kit-1.0.jar.asc.sha512").0.unwrap(), "1.0");
    let pom = get("1.0/kit-1.0.pom.md5").1.pom.unwrap();
    assert_eq!(pom.page(&names("/r")), index_page("/r/com/acme/kit/1.0/kit-1.0.pom", "*/*"));
}

#[test]
fn an_unusual_file_must_be_listed() {
    for end in [".jar", ".tar.gz", "-sources.jar", "-osx-aarch_64.exe", "-natives-linux.jar"] {
        assert_eq!(get(&format!("1.0/kit-1.0{end}")).1.file, None, "{end}");
    }
    for end in [".text", ".5.jar", "-text.jar", "-.jar", "-linux-text.jar", "-sources", ".jar.md5.sha1"] {
        let file = get(&format!("1.0/kit-1.0{end}")).1.file.unwrap();
        assert_eq!(file.lists[0].1, index_page("/r/com/acme/kit/1.0/kit-1.0.module", "*/*"), "{end}");
    }
    let entry = |end: &str| get(&format!("1-SNAPSHOT/kit-1-20240102.030405-7{end}")).1.file.unwrap().entry;
    assert_eq!(entry(".jar"), "1-20240102.030405-7");
    assert_eq!(entry("-odd.jar.sha1"), "1-20240102.030405-7-odd.jar");
}

#[test]
fn a_plain_version_is_a_few_numbers_and_known_words() {
    let is_plain = |version: &str| get(&format!("{version}/kit-{version}.jar")).1.has_plain_version;
    assert!(["1", "4.1.100.Final", "33.0.0-jre"].into_iter().all(is_plain));
    assert!(!["1.0-text", "1.2.3.4.5", "20240102", "01"].into_iter().any(is_plain));
}

#[test]
fn a_path_has_one_name_or_none() {
    for path in [
        "/r",
        "/r/kit/maven-metadata.xml",
        "/r/com.acme/kit/1/kit-1.jar",
        "/r/a:b/c/1/c-1.jar",
        "/a/b/1/b-1.jar",
    ] {
        assert_eq!(recognise(&Maven, "/r", path, ""), None, "{path}");
    }
    let other = Wanted { name: Some("a:b".to_owned()), version: None, kind: WantedKind::Other };
    assert_eq!(recognise(&Maven, "/r", "/r/a/b/1/c-1.jar", ""), Some(other));
}

#[test]
fn lists_are_read_or_refused() {
    let versions =
        "\u{feff}<?xml version='1.0'?><metadata xmlns='a'><versioning><versions><!-- <version>0</version> -->
        <version> 1&#x2B;a </version><version><![CDATA[2]]></version></versions></versioning></metadata>";
    assert_eq!(ListFormat::MavenVersions.entries(versions).unwrap(), ["1+a", "2"]);
    let snapshot = "<metadata><versioning><snapshotVersions><snapshotVersion><classifier>odd</classifier><extension>jar</extension>
        <value>1-2-3</value></snapshotVersion></snapshotVersions></versioning></metadata>";
    assert_eq!(ListFormat::MavenSnapshot.entries(snapshot).unwrap(), ["1-2-3", "1-2-3-odd.jar"]);
    assert_eq!(
        ListFormat::GradleModule.entries(r#"{"variants": [{}, {"files": [{"url": "a.jar"}]}]}"#).unwrap(),
        ["a.jar"]
    );
    assert_eq!(
        ListFormat::Directory.entries(r#"<a href="/r/a%2Bb.jar"> <a href="1.0/">"#).unwrap(),
        ["a+b.jar", "1.0"]
    );

    let deep = format!("<metadata>{}", "<a>".repeat(100_000));
    for (text, cause) in
        [("", "starts with"), ("<metadata><a>", "cut short"), ("<metadata></a>", "at byte"), (&deep, "nest")]
    {
        assert!(ListFormat::MavenVersions.entries(text).unwrap_err().0.contains(cause), "{cause}");
    }
}

#[test]
fn a_pom_needs_its_parents_and_the_boms_at_the_versions_that_it_sets() {
    let import = |artifact: &str, version: &str, scope: &str| {
        format!(
            "<dependency><groupId>${{project.groupId}}</groupId><artifactId>{artifact}</artifactId><version>{version}</version><scope>{scope}</scope></dependency>"
        )
    };
    let imports = [
        import("bom", "${v}", "import"),
        import("loop", "${loop}", "import"),
        import("../up", "1", "import"),
        import("code", "1", "test"),
    ];
    let parent = format!(
        "<project><properties><v>1</v><loop>${{loop}}</loop></properties><name>S&oslash;ren</name>
         <dependencyManagement><dependencies>{}</dependencies></dependencyManagement></project>",
        imports.concat()
    );
    let child =
        "<project><parent><groupId>g</groupId><artifactId>parent</artifactId><version>5</version></parent>
        <properties><v>${project.version}.1</v></properties></project>";
    let needs = Pom::needs(&[&Pom::parse(child).unwrap(), &Pom::parse(&parent).unwrap()]);
    let needs: Vec<_> = needs.iter().map(|one| format!("{} {}", one.name, one.pin())).collect();
    assert_eq!(needs, ["g:parent 5/pom", "g:bom 5.1/pom"]);
}

#[test]
fn learn_guesses_where_the_repository_starts() {
    for base in [&[][..], &["maven2"], &["repository", "public"], &["artifactory", "libs"], &["releases"]] {
        let request = format!("GET /{}/com/acme/kit/1/kit-1.pom", base.join("/"));
        assert_eq!(observe(&Maven, "gradle", &request), Some(Observed::package(base, "com.acme:kit")));
    }
    assert_eq!(observe(&Maven, "apache-maven", "PUT /com/acme/kit/1/kit-1.pom"), None);
    assert_eq!(observe(&Maven, "curl", "GET /com/acme/kit/1/kit-1.pom"), None);
}
