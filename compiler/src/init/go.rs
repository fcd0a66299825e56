//! Writes the rules for a Go project: its caches, its settings, and the module proxies that it uses.

use std::collections::BTreeMap;
use std::path::Path;

use aee_plan::{RegistryKind, quote};

use super::project::{Project, modifier, origin, read_text, sanitized_url};
use super::{StarterPolicy, set_env};

/// These say which modules bypass the proxy and the checksum database. They are lists of patterns.
const PRIVACY_SETTINGS: [&str; 3] = ["GOPRIVATE", "GONOPROXY", "GONOSUMDB"];
/// These are where `go` keeps downloads and builds when no setting moves them.
const CACHES: [&str; 3] = ["~/go/pkg/mod", "~/go/pkg/sumdb", "~/.cache/go-build"];

/// Adds the section on Go modules, if the project has a `go.mod`.
pub fn write(project: &Project, starter: &mut StarterPolicy) {
    if !project.has(&["go.mod"]) {
        return;
    }
    starter
        .section("Go modules: downloads only. To add one, approve it or add the line that its denial gives.");
    starter.draft.list("cache", CACHES.map(quote));
    let settings = settings(project);
    let setting = |name: &str| settings.get(name).map_or("", String::as_str);
    let proxies: Vec<_> = setting("GOPROXY").split([',', '|']).filter_map(sanitized_url).collect();
    // The settings are passed in variables, since their file may hold a password or move the caches. Without
    // `direct`, `go` shows the proxy's denial, and not that of a connection to the module's own host.
    if !proxies.is_empty() {
        starter.draft.rule(set_env("GOPROXY", &proxies.join(",")));
    }
    for name in PRIVACY_SETTINGS {
        let is_default = name != "GOPRIVATE" && setting(name) == setting("GOPRIVATE");
        if !setting(name).is_empty() && !is_default {
            starter.draft.rule(set_env(name, setting(name)));
        }
    }
    let (database, database_url) = database(setting("GOSUMDB"));
    if !database.is_empty() {
        starter.draft.rule(set_env("GOSUMDB", &database));
    }
    if !setting("GONOPROXY").is_empty() {
        let why = "private modules are fetched with git, and not from the proxy";
        starter.draft.offer("allow git fetch \"https://HOST/OWNER/REPO\"".to_owned(), why);
    }

    let sums = project.files(|name| ["go.sum", "go.work.sum"].contains(&name));
    let locks = project.locks(sums, RegistryKind::Go, &mut starter.draft);
    let locked = modifier("locked", locks.iter().map(|(path, _)| project.spell(path)));
    if proxies.is_empty() {
        let why = "your settings name no proxy, or `go` is not on PATH";
        starter.draft.offer("allow go fetch \"https://PROXY\" locked \"./go.sum\"".to_owned(), why);
    }
    for proxy in &proxies {
        // Under `locked` the database stays closed. The line that allows a new module takes its host from here.
        let files = database_url.as_ref().map(|url| format!(" files {}", quote(url))).unwrap_or_default();
        let rule = format!("allow go fetch {}{files}", quote(proxy));
        if locks.is_empty() {
            // A proxy asks the host in a module's path for it, so a rule for any module is an open channel.
            starter
                .draft
                .offer(format!("{rule} packages \"HOST/OWNER/*\""), "there is no go.sum to lock it by");
        } else {
            starter.draft.rule(format!("{rule}{locked}"));
        }
    }
}

/// Returns the settings as `go` sees them: from the environment, the user's file and the toolchain's `go.env`.
/// Without `go`, the first two are read here.
fn settings(project: &Project) -> BTreeMap<String, String> {
    let names = [&["GOPROXY", "GOSUMDB"][..], &PRIVACY_SETTINGS].concat();
    // Outside the project, its `go.mod` cannot make `go` download and run another toolchain.
    let reported = project.stdout_of("go", &[&["env", "-json"], &names[..]].concat(), Path::new("/"));
    reported.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_else(|| {
        let file = std::env::var_os("GOENV").map_or_else(|| project.home.join(".config/go/env"), Into::into);
        let text = read_text(&file);
        let saved =
            |name: &str| text.lines().rev().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        let value = |name: &str| std::env::var(name).ok().or_else(|| saved(name).map(str::to_owned));
        names.iter().filter_map(|name| Some(((*name).to_owned(), value(name)?))).collect()
    })
}

/// Reads `GOSUMDB`, which is `off` or `HOST[+KEY] [URL]`. Returns it without credentials, and the URL that names
/// the database in `files`.
fn database(setting: &str) -> (String, Option<String>) {
    let mut words = setting.split_whitespace();
    let name = words.next().unwrap_or_default();
    let url = words.next().and_then(sanitized_url);
    let host = name.split('+').next().filter(|host| host.contains('.'));
    let named = url.as_deref().and_then(origin).or_else(|| Some(format!("https://{}", host?)));
    (url.map_or_else(|| name.to_owned(), |url| format!("{name} {url}")), named)
}
