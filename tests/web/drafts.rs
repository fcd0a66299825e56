//! `aeepc init` and `aee-shim learn`, on Go, Maven and Gradle projects and on ones that `init` does not know.

use super::go::go_project;
use super::init::under_init;
use super::maven::{POM, VALIDATE, maven_repository};
use super::web;
use crate::observing::learn::{learn, rules};
use crate::support::{Lab, needs};

#[test]
fn a_go_project_gets_its_proxy_from_the_users_settings() {
    needs!("go");
    let web = web!();
    let go = go_project(&web);
    let setting = format!(
        "{go} go get code.test/Acme/kit/pkg; unset GOPROXY; go env -w GOPROXY=https://me:canary@files.test/go,direct"
    );
    let (run, policy) = under_init(
        &web,
        &setting,
        "export GOFLAGS=-modcacherw; go mod download; go list .; ! go get code.test/evil",
    );
    run.prints("app\n").says("packages \"code.test/evil\"");
    assert!(
        policy.contains(
            "allow go fetch \"https://files.test/go\" files \"https://storage.test\"\n  locked \"./go.sum\"\n"
        ),
        "{policy}"
    );
}

#[test]
fn a_maven_project_gets_the_mirror_in_its_settings() {
    needs!("mvn");
    let web = web!();
    maven_repository(&web);
    let mirror = "<mirror><id>lab</id><mirrorOf>*</mirrorOf><url>https://files.test/maven2/</url></mirror>";
    web.write("../.m2/settings.xml", format!("<settings><mirrors>{mirror}</mirrors></settings>")).unwrap();
    web.write("pom.xml", POM.replace("files.test", "other.test")).unwrap();
    let (_, policy) = under_init(&web, "", VALIDATE);
    assert!(
        policy.contains("allow maven fetch \"https://files.test/maven2\"\n")
            && !policy.contains("other.test")
    );
}

#[test]
fn a_gradle_build_is_read_and_never_run() {
    let build = "repositories {\n  maven(\"https://me:canary@one.example/m2/\")\n  google()\n  // maven(\"https://old.example\")\n}\n\
                 publishing { repositories { maven { url = uri(\"https://upload.example\") } } }\n";
    let lab = Lab::new()
        .file("build.gradle.kts", build)
        .file("gradle.lockfile", "com.acme:kit:1.0=runtimeClasspath\n")
        .file(
            "../.gradle/init.gradle",
            "repositories { maven { url 'https://two.example'; credentials { } } }",
        );
    let init = || {
        lab.host("rm -f policy.aee; aeepc init >&2 && aeepc check --strict policy.aee >&2 && cat policy.aee")
    };
    let policy = init();
    for text in [
        "\nallow maven fetch \"https://one.example/m2\"\n  locked \"./gradle.lockfile\"\n",
        "\nallow maven fetch \"https://two.example\"\n",
        "no setting gives the URL of google()",
        "# allow read \"~/.gradle/init.gradle\"",
    ] {
        assert!(policy.contains(text), "{text} in {policy}");
    }
    assert!(
        ["canary", "old.example", "upload.example"].iter().all(|text| !policy.contains(text)),
        "{policy}"
    );

    // The lockfile does not pin a plugin.
    lab.write("build.gradle.kts", format!("plugins {{ id(\"a.b\") version \"1\" }}\n{build}")).unwrap();
    let policy = init();
    assert!(!policy.contains("locked \"") && policy.contains("gradlePluginPortal()"), "{policy}");
}

#[test]
fn init_names_the_toolchains_that_it_does_not_know() {
    let lab = Lab::new().file("README", "");
    assert!(!lab.host("aeepc init 2>&1; cat policy.aee; rm policy.aee").contains("does not know"), "control");
    lab.host("mkdir api; touch Gemfile api/Api.csproj");
    let said = lab.host("aeepc init 2>&1");
    assert!(said.contains("wrote no rules for their downloads: Ruby's Bundler, .NET"), "{said}");
    assert!(lab.read("policy.aee").contains(".NET, for \"./api/Api.csproj\""));
}

#[test]
fn learn_names_the_modules_and_the_database_and_not_the_probes() {
    needs!("go");
    let web = web!();
    let go = go_project(&web);
    let variables = format!("SSL_CERT_FILE={}", web.root().join("net/cert.pem").display());
    let get =
        |package: &str| format!("{go} rm -f go.sum; echo module app > go.mod; go get {package}; cat go.sum");
    let rule = "allow go fetch \"https://files.test/go\" files \"https://storage.test\"";
    let policy = learn(&web, &variables, &get("code.test/old/pkg"));
    assert!(rules(&policy).contains(&format!("{rule} packages \"code.test/old\"").as_str()), "{policy}");

    // The proxy need not list a pseudo-version, so only a lockfile can narrow this rule.
    web.host("rm ../learnt.aee");
    let policy = learn(&web, &variables, &get("code.test/untagged/pkg"));
    assert!(rules(&policy).contains(&rule) && policy.contains("locked \"./LOCKFILE\""), "{policy}");
}

#[test]
fn learn_finds_where_a_maven_repository_starts() {
    needs!("mvn");
    let web = web!();
    maven_repository(&web);
    web.write("pom.xml", POM).unwrap();
    let policy =
        learn(&web, &format!("SSL_CERT_FILE={}", web.root().join("net/cert.pem").display()), VALIDATE);
    let rule =
        "allow maven fetch \"https://files.test/maven2\" packages \"com.acme:bom\", \"com.acme:kit\", ";
    assert!(policy.contains(rule) && !policy.contains("http GET"), "{policy}");
}
