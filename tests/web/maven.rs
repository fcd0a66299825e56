//! `maven fetch`, with the real Maven and Gradle against a static repository.

use super::registries::carries_nothing;
use super::{Web, web};
use crate::support::{Lab, is_landlock_only, needs};

const MAVEN: &str = "allow maven fetch \"https://files.test/maven2\"";
const ACME: &str = "https://files.test/maven2/com/acme";
/// An extension is resolved with all its dependencies, and needs no plugin.
pub const POM: &str = "<project><modelVersion>4.0.0</modelVersion><groupId>app</groupId><artifactId>app</artifactId><version>1</version>
    <repositories><repository><id>central</id><url>https://files.test/maven2</url></repository></repositories>
    <pluginRepositories><pluginRepository><id>central</id><url>https://files.test/maven2</url></pluginRepository></pluginRepositories>
    <build><extensions><extension><groupId>com.acme</groupId><artifactId>kit</artifactId><version>1.0</version></extension></extensions></build></project>";
pub const VALIDATE: &str =
    "MAVEN_OPTS=\"-XX:TieredStopAtLevel=1 -Duser.home=$HOME\" mvn -B -q --strict-checksums validate";
/// The version of `util` here loses to the one that `kit` needs, so the lockfile lacks it.
const BUILD: &str = "plugins { id 'java' }
    repositories { maven { url = 'https://storage.test/maven2' }; maven { url = uri(\"https://files.test/maven2\") } }
    dependencyLocking { lockAllConfigurations() }
    dependencies { implementation 'com.acme:util:0.9', 'com.acme:kit:1.0' }
    def path = configurations.runtimeClasspath
    tasks.register('jars') { doLast { path.files*.name.sort().each { println it } } }";
/// These are the lines of the build's lockfile. They name no parent and no BOM.
const PINS: &str = "com.acme:kit:1.0=runtimeClasspath\ncom.acme:native:1.5=runtimeClasspath\n\
    com.acme:nightly:1.0-SNAPSHOT=runtimeClasspath\ncom.acme:util:1.0-beta.x=runtimeClasspath\nempty=\n";

pub fn maven_repository(web: &Web) {
    web.write("../../net/maven_repository.py", include_str!("maven_repository.py")).unwrap();
    web.host("cd ../../net/www && python3 ../maven_repository.py");
}

#[test]
fn maven_resolves_parents_boms_ranges_classifiers_and_snapshots() {
    needs!("mvn");
    let web = web!();
    maven_repository(&web);
    web.write("pom.xml", POM).unwrap();
    let jars = format!(
        "{VALIDATE} && find ~/.m2 -name '*.jar' -path '*acme*' -printf '%f\\n' | grep -v SNAPSHOT | sort"
    );
    let named = format!("{MAVEN} packages \"com.acme:*\", \"org.codehaus.plexus:plexus-utils\"");
    web.run(&named, &jars).shows(
        "kit-1.0.jar\nnative-1.5-linux-x86_64.jar\nnightly-1.0-20240102.030405-7.jar\nutil-1.0-beta.x.jar\n",
    );
    web.run(
        &format!("{MAVEN}\ndeny maven fetch \"https://files.test/maven2\" packages \"com.acme:bom\""),
        &jars,
    )
    .exits(1)
    .says("denied maven fetch \"https://files.test/maven2\" packages \"com.acme:bom\"");
}

#[test]
fn gradle_builds_from_its_lockfile_with_the_parents_and_boms_that_it_lacks() {
    needs!("gradle");
    let web = web!();
    maven_repository(&web);
    web.write("build.gradle", BUILD).and(web.write("settings.gradle", "")).unwrap();
    web.write("gradle.properties", "org.gradle.jvmargs=-XX:TieredStopAtLevel=1\norg.gradle.daemon=false\n")
        .unwrap();
    let gradle = "GRADLE_USER_HOME=~/.gradle gradle -q jars";
    let jars = "kit-1.0.jar\nnative-1.5-linux-x86_64.jar\nnightly-1.0-SNAPSHOT.jar\nutil-odd.jar\n";
    // Gradle asks the first repository for each package, and must go on to the second after our denial.
    let first = "allow maven fetch \"https://storage.test/maven2\" packages \"org.other:*\"";
    // Gradle is slow to start, so it writes the lockfile in one mode only.
    if is_landlock_only() {
        web.write("gradle.lockfile", PINS).unwrap();
    } else {
        web.run(&format!("{first}\n{MAVEN}"), &format!("{gradle} --write-locks")).prints(jars);
        assert!(web.read("gradle.lockfile").ends_with(PINS), "{}", web.read("gradle.lockfile"));
    }
    web.run(&format!("{first}\n{MAVEN} locked \"./gradle.lockfile\""), gradle).prints(jars);
}

#[test]
fn a_lockfile_admits_its_releases_and_only_the_poms_that_they_need() {
    let web = web!();
    maven_repository(&web);
    web.write("gradle.lockfile", "com.acme:kit:1.0=runtimeClasspath\nempty=\n").unwrap();
    let locked = format!("{MAVEN} locked \"./gradle.lockfile\"");
    let cases = [
        (403, "parent/1/parent-1.pom"),
        (200, "kit/1.0/kit-1.0.pom -I"),
        (200, "parent/1/parent-1.pom.sha1"),
        (200, "bom/2/bom-2.pom"),
        (403, "bom/2/bom-2.jar"),
        (403, "util/1.0-beta.x/util-1.0-beta.x.pom"),
        (200, "kit/1.0/kit-1.0-sources.jar"),
        (200, "kit/maven-metadata.xml"),
        (403, "kit/2.0/kit-2.0.jar"),
        (403, "evil/1.0/evil-1.0.jar"),
    ];
    let lines = cases.map(|(_, path)| format!("{ACME}/{path}"));
    let lines = lines.each_ref().map(String::as_str);
    assert_eq!(web.statuses(MAVEN, &lines), [200; 10], "control");
    assert_eq!(web.statuses(&locked, &lines), cases.map(|(status, _)| status));

    web.write("../../net/www/files.test/maven2/com/acme/kit/1.0/kit-1.0.pom", "<project><parent>").unwrap();
    web.run(&locked, &format!("curl -s {ACME}/kit/1.0/kit-1.0.pom"))
        .shows("kit-1.0.pom cannot be read: it is cut short");
    web.write("../../net/www/files.test/maven2/com/acme/kit/maven-metadata.xml", "<html>Sign in</html>")
        .unwrap();
    web.take_requests();
    web.run(&format!("{MAVEN} packages \"com.acme:kit\""), &format!("curl -s {ACME}/kit/1.0/kit-1.0.jar"))
        .shows("maven-metadata.xml: it is not XML that starts with <metadata>");
    assert!(!web.take_text().contains(".jar"));

    // A directory's page confirms what the metadata does not.
    web.write("../../net/www/files.test/maven2/com/acme/kit/index.html", "<a href=\"1.0/\">1.0/</a>")
        .unwrap();
    let jars = [format!("{ACME}/kit/1.0/kit-1.0.jar"), format!("{ACME}/kit/2.0/kit-2.0.jar")];
    let named = format!("{MAVEN} packages \"com.acme:kit\"");
    assert_eq!(web.statuses(&named, &jars.each_ref().map(String::as_str)), [200, 403]);
}

#[test]
fn a_maven_repository_is_sent_no_free_text() {
    let web = web!();
    maven_repository(&web);
    web.write("gradle.lockfile", "com.acme:kit:1.0=\ncom.acme:nightly:1.0-SNAPSHOT=\n").unwrap();
    let anywhere = [
        "kit/1.0/kit-1.0.jar -A LOOT -H 'If-None-Match: LOOT'",
        "kit/maven-metadata.xml?LOOT",
        "kit/1.0-LOOT/kit-1.0-LOOT.pom",
        "kit/1.0-LOOT/kit-1.0-LOOT-odd.jar",
        "kit/1.0/kit-1.0-LOOT.jar",
        "kit/1.0/kit-1.0.LOOT",
        "kit/1.0/kit-1.0.jar.LOOT",
        "kit/1.0/LOOT",
        "nightly/LOOT-SNAPSHOT/maven-metadata.xml",
        "nightly/1.0-SNAPSHOT/nightly-1.0-20240102.030405-7-LOOT.jar",
        "kit/1.0/kit-1.0.jar -X PUT -d LOOT",
    ]
    .map(|path| format!("{ACME}/{path}"));
    let anywhere = anywhere.each_ref().map(String::as_str);
    carries_nothing(&web, MAVEN, &anywhere);
    let names = [format!("{ACME}/LOOT/maven-metadata.xml"), format!("{ACME}/kit/LOOT/maven-metadata.xml")];
    let numbers = ["kit/9.9/kit-9.9.jar", "nightly/1.0-SNAPSHOT/nightly-1.0-20240102.030405-99.jar"];
    let numbers = numbers.map(|path| format!("{ACME}/{path}"));
    for narrowing in ["packages \"com.acme:kit\", \"com.acme:nightly\"", "locked \"./gradle.lockfile\""] {
        let rule = format!("{MAVEN} {narrowing}");
        carries_nothing(&web, &rule, &[&anywhere[..], &names.each_ref().map(String::as_str)].concat());
        assert_eq!(web.statuses(&rule, &numbers.each_ref().map(String::as_str)), [403; 2]);
        assert!(web.take_requests().iter().all(|seen| !seen["target"].to_string().contains('9')));
    }
}

#[test]
fn a_gradle_lockfile_that_cannot_be_read_stops_the_launch() {
    let lab = Lab::new().file("gradle.lockfile", "# Generated\ncom.acme:kit=runtimeClasspath\n");
    let refused = lab.refused(&format!("{MAVEN} locked \"./gradle.lockfile\""));
    refused
        .says("cannot use the lockfile \"./gradle.lockfile\"")
        .says("line 2 is not GROUP:ARTIFACT:VERSION");
}

#[test]
fn a_name_that_no_artifact_could_have_is_an_error() {
    for name in ["kit", "com.acme:kit:1.0", "com.acme:"] {
        Lab::new().refused(&format!("{MAVEN} packages \"{name}\"")).says("write GROUP:ARTIFACT");
    }
}
