//! Writes the rules for a project that Maven or Gradle builds: its caches, its settings and its repositories.
//!
//! A Gradle build is a program, and is never run. Only the URLs that it spells out are found.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use aee_plan::{RegistryKind, quote};
use aee_registries::Element;

use super::StarterPolicy;
use super::project::{Project, read_text, sanitized_url};

const GRADLE_BUILDS: [&str; 2] = ["build.gradle", "build.gradle.kts"];
const GRADLE_SETTINGS: [&str; 2] = ["settings.gradle", "settings.gradle.kts"];
const GLOBAL_SETTINGS: &str = "/etc/maven/settings.xml";
/// Gradle has these repositories' URLs built in, and no setting names them.
const BUILT_IN: [&str; 3] = ["mavenCentral()", "gradlePluginPortal()", "google()"];
/// In Maven's settings, these elements may hold credentials.
const SECRET_ELEMENTS: [&str; 4] = ["<password", "<properties", "<proxy>", "<server>"];

/// Adds a section for each of Maven and Gradle that the project uses.
pub fn write(project: &Project, starter: &mut StarterPolicy) {
    if project.has(&["pom.xml"]) {
        write_maven(project, starter);
    }
    if project.has(&GRADLE_BUILDS) || project.has(&GRADLE_SETTINGS) {
        write_gradle(project, starter);
    }
}

fn write_maven(project: &Project, starter: &mut StarterPolicy) {
    starter.section("Maven: downloads only. It has no lockfile, so any artifact is allowed.");
    starter.draft.rule("cache \"~/.m2/repository\"".to_owned());
    let mut repositories = BTreeSet::new();
    let mut mirrors_all = false;
    let mut declared = Vec::new();
    for file in [project.home.join(".m2/settings.xml"), GLOBAL_SETTINGS.into()] {
        let text = read_text(&file);
        let Some(settings) = parse(project, starter, &file, &text, "settings") else { continue };
        let mirrors = settings.all(&["mirrors", "mirror"]);
        let mirrors: Vec<_> =
            mirrors.into_iter().filter(|one| one.text_at(&["blocked"]) != Some("true")).collect();
        mirrors_all |=
            mirrors.iter().any(|one| matches!(one.text_at(&["mirrorOf"]), Some("*" | "external:*")));
        repositories.extend(mirrors.iter().filter_map(|one| literal_url(one.text_at(&["url"])?)));
        let own = declared_repositories(&settings);
        if mirrors.is_empty() && own.is_empty() {
            continue;
        }
        declared.extend(own);
        if SECRET_ELEMENTS.iter().any(|element| text.contains(element)) || has_login_in_url(&text) {
            let why = "Maven needs its repositories, but it may hold a password; a `secret` and `with` keep that outside";
            starter.draft.offer(format!("allow read {}", project.spell(&file)), why);
        } else {
            starter.rule_once(format!("allow read {}", project.spell(&file)));
        }
    }
    if !mirrors_all {
        for file in project.files(|name| name == "pom.xml") {
            let pom = parse(project, starter, file, &read_text(file), "project");
            declared.extend(pom.iter().flat_map(declared_repositories));
        }
        repositories.extend(declared);
        match default_repository(project) {
            Some(url) => _ = repositories.insert(url),
            None => offer_repository(starter, "", "Maven did not say where its central repository is"),
        }
    }
    allow(starter, &repositories, "");
}

fn write_gradle(project: &Project, starter: &mut StarterPolicy) {
    starter.section("Gradle: downloads only. To add one, approve it or add the line that its denial gives.");
    starter.draft.rule("cache \"~/.gradle/caches\"".to_owned());
    let is_script = |name: &str| GRADLE_BUILDS.contains(&name) || GRADLE_SETTINGS.contains(&name);
    let mut scripts: Vec<_> = project.files(is_script).map(read_text).collect();
    for file in init_scripts(project) {
        let text = read_text(&file);
        if text.contains("credentials") || has_login_in_url(&text) {
            starter.draft.offer(format!("allow read {}", project.spell(&file)), "it may hold a password");
        } else {
            starter.grant_settings(project, &file);
        }
        scripts.push(text);
    }
    let text =
        scripts.iter().flat_map(|script| script.lines()).filter(|line| !line.trim_start().starts_with("//"));
    let text = Vec::from_iter(text).join("\n");
    let (downloading, _) = split_blocks(&text, "publishing");
    let declared = blocks(&downloading, "repositories").concat();
    let mut repositories: BTreeSet<_> = declared.split(['"', '\'']).filter_map(literal_url).collect();

    let lockfiles = project.files(|name| name.ends_with("gradle.lockfile"));
    let locks = project.locks(lockfiles, RegistryKind::Maven, &mut starter.draft);
    // Plugins are downloaded too, and are pinned only if the build locks its own classpath.
    let has_plugins =
        blocks(&text, "plugins").iter().any(|block| block.contains("version") || block.contains("alias"));
    let needs_own_lock = has_plugins || !blocks(&text, "buildscript").is_empty();
    let has_lock = |name: &str| locks.iter().any(|(path, _)| path.ends_with(name));
    let is_complete =
        has_lock("gradle.lockfile") && (!needs_own_lock || has_lock("buildscript-gradle.lockfile"));
    let locked = project.locked_modifier(if is_complete { &locks } else { &[] }, &GRADLE_BUILDS);

    let uses_portal =
        has_plugins && blocks(&text, "pluginManagement").iter().all(|one| !one.contains("repositories"));
    for name in BUILT_IN
        .into_iter()
        .filter(|name| declared.contains(name) || (uses_portal && name.contains("Portal")))
    {
        // Maven knows the same central repository, unless a mirror stands in for it.
        let is_mirrored = || read_text(&project.home.join(".m2/settings.xml")).contains("<mirror");
        match (name == "mavenCentral()" && !is_mirrored()).then(|| default_repository(project)).flatten() {
            Some(url) => _ = repositories.insert(url),
            None => offer_repository(
                starter,
                &locked,
                &format!("no setting gives the URL of {name}; a denial will"),
            ),
        }
    }
    allow(starter, &repositories, &locked);
    if project.has(&["gradlew"]) {
        starter
            .draft
            .comment("The wrapper's download of Gradle itself has no rule. A denial names the line to add.");
    }
}

fn allow(starter: &mut StarterPolicy, repositories: &BTreeSet<String>, locked: &str) {
    for url in repositories {
        starter.rule_once(format!("allow maven fetch {}{locked}", quote(url)));
        starter.expectations.push(format!("http PUT {}", quote(&format!("{url}/a/b/1/b-1.jar"))));
    }
}

fn offer_repository(starter: &mut StarterPolicy, locked: &str, why: &str) {
    starter
        .draft
        .offer(format!("allow maven fetch \"https://REPOSITORY\"{}", locked.replace("\n ", "")), why);
}

/// Reads an XML file's text. A file that is there and cannot be read is named in a comment.
fn parse(
    project: &Project,
    starter: &mut StarterPolicy,
    file: &Path,
    text: &str,
    root: &str,
) -> Option<Element> {
    let note = |why| starter.draft.comment(&format!("{} was passed over, since {why}.", project.spell(file)));
    file.is_file().then(|| Element::parse(text, root).map_err(note).ok()).flatten()
}

/// Returns the repositories that a POM or a settings file downloads from, in any of its profiles.
fn declared_repositories(root: &Element) -> Vec<String> {
    let sections = root.all(&["profiles", "profile"]).into_iter().chain([root]);
    let lists = [["repositories", "repository", "url"], ["pluginRepositories", "pluginRepository", "url"]];
    let urls = sections.flat_map(|section| lists.iter().flat_map(|list| section.all(list)));
    urls.filter_map(|url| literal_url(url.text())).collect()
}

/// Returns `None` for a URL with a variable in it, whose value only the build knows.
fn literal_url(text: &str) -> Option<String> {
    sanitized_url(text).filter(|_| !text.contains('$'))
}

/// Returns whether a URL in `text` has a user, a query, or a name in its path that looks like a token.
fn has_login_in_url(text: &str) -> bool {
    let mut urls = text.split(['<', '>', '"', '\'']).filter_map(|word| url::Url::parse(word.trim()).ok());
    urls.any(|url| {
        !url.username().is_empty()
            || url.password().is_some()
            || url.query().is_some()
            || aee_draft::secrets::without_tokens(url.path()) != url.path()
    })
}

/// Returns the URL of Maven's central repository, or of its mirror. No setting names it, but the error for a
/// plugin that is missing offline does. Nothing is sent over the network.
fn default_repository(project: &Project) -> Option<String> {
    let output = project.run(
        "mvn",
        &["--batch-mode", "--offline", "--quiet", "no.such:plugin:0:goal"],
        Path::new("/"),
    )?;
    let text = String::from_utf8_lossy(&output.stdout);
    text.split(['(', ')']).find_map(sanitized_url)
}

/// Returns the scripts that Gradle runs before every build of the user's.
fn init_scripts(project: &Project) -> BTreeSet<PathBuf> {
    let home = project.home.join(".gradle");
    let listed = home.join("init.d").read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let all = listed.chain(["init.gradle", "init.gradle.kts"].map(|name| home.join(name)));
    all.filter(|path| path.is_file()).collect()
}

/// Returns what is between the braces of each outermost `NAME { ... }` in a script.
fn blocks<'a>(script: &'a str, name: &str) -> Vec<&'a str> {
    split_blocks(script, name).1
}

/// Returns the script without its outermost `NAME { ... }` blocks, and what is between their braces.
fn split_blocks<'a>(mut script: &'a str, name: &str) -> (String, Vec<&'a str>) {
    let (mut outside, mut found) = (String::new(), Vec::new());
    while let Some((before, after)) = script.split_once(name) {
        outside += before;
        script = after;
        let Some(inside) = after.trim_start().strip_prefix('{') else {
            outside += name;
            continue;
        };
        let mut depth = 1;
        let end = inside.find(|c| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            depth == 0
        });
        let (block, rest) = inside.split_at(end.unwrap_or(inside.len()));
        found.push(block);
        script = rest.strip_prefix('}').unwrap_or(rest);
    }
    (outside + script, found)
}
