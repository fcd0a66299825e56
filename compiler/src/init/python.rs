//! Writes the rules for pip, uv and Poetry: their caches and the indexes that they use.

use std::collections::BTreeSet;
use std::path::Path;

use aee_plan::{RegistryKind, quote};
use aee_registries::package_name;
use toml::Value;

use super::project::{Project, files_modifier, origin, read_text, read_toml, sanitized_url};
use super::{StarterPolicy, set_env};

/// The files that mark a Python project.
pub const MARKER_FILES: &[&str] =
    &["pyproject.toml", "requirements.txt", "setup.py", "setup.cfg", "Pipfile", "requirements-dev.txt"];
/// No lockfile lists these build tools. They depend on nothing else, so the list cannot fall behind.
const BUILD_TOOLS: [&str; 7] =
    ["pip", "setuptools", "wheel", "packaging", "flit-core", "poetry-core", "uv-build"];

/// Adds the section on Python packages, if the project has one of the `MARKER_FILES`.
pub fn write(project: &Project, starter: &mut StarterPolicy) {
    if !project.has(MARKER_FILES) {
        return;
    }
    starter.section("Python packages: downloads only.");
    let caches = [
        (true, "~/.cache/pip"),
        (project.program("uv").is_some(), "~/.cache/uv"),
        (project.has(&["poetry.lock"]), "~/.cache/pypoetry"),
    ];
    starter.draft.list("cache", caches.iter().filter(|(is_used, _)| *is_used).map(|(_, path)| quote(path)));

    let is_listing = |name: &str| name.starts_with("requirements") && name.ends_with(".txt");
    let listings: Vec<_> = project.files(is_listing).map(read_text).collect();
    let manifests: Vec<_> =
        project.files(|name| name == "pyproject.toml").map(|path| Value::Table(read_toml(path))).collect();
    let mut indexes = user_indexes(project, starter);
    indexes
        .extend(project_indexes(project, &listings, &manifests).iter().filter_map(|url| sanitized_url(url)));
    if indexes.is_empty() {
        starter.draft.offer(
            "allow pip install \"https://INDEX/simple\" files \"https://FILES\"".to_owned(),
            "`pip config list` names it",
        );
    }

    // A requirements file that people keep by hand leaves out what its packages depend on, so only one that a
    // tool wrote counts as a lockfile.
    let is_generated = |listing: &str| listing.contains("--hash=") || listing.contains("# via");
    let files =
        project.files(is_lock).chain(project.files(is_listing).filter(|path| is_generated(&read_text(path))));
    let locks = project.locks(files, RegistryKind::Pip, &mut starter.draft);
    let required = |section: &str, key: &str| -> Vec<_> {
        let lists = manifests.iter().filter_map(|manifest| manifest.get(section)?.get(key)?.as_array());
        lists.flatten().filter_map(Value::as_str).filter_map(requirement).collect()
    };
    let builders = required("build-system", "requires");
    let locked = project.locked_modifier(&locks, MARKER_FILES);
    let is_pinned = !locked.is_empty()
        && listings.iter().all(|listing| is_generated(listing))
        && builders.iter().all(|name| BUILD_TOOLS.contains(&name.as_str()));
    let listed = listings.iter().flat_map(|listing| listing.lines()).filter_map(requirement);
    let samples: Vec<_> =
        listed.chain(required("project", "dependencies")).take(2).chain(["pip".to_owned()]).collect();

    for index in &indexes {
        let known: Vec<_> =
            locks.iter().flat_map(|(_, lock)| &lock.downloads).map(|(url, ..)| url.as_str()).collect();
        let page = if known.is_empty() {
            samples.iter().find_map(|name| project.fetch(&format!("{index}/{name}/")))
        } else {
            None
        };
        let links = page.iter().flat_map(|page| download_links(page));
        let rule = format!(
            "allow pip install {}{}",
            quote(index),
            files_modifier(index, known.iter().copied().chain(links))
        );
        if known.is_empty() && page.is_none() {
            starter
                .draft
                .comment("If its downloads are on another host, a denial will name that for `files`.");
        }
        if is_pinned {
            starter.draft.rule(rule.clone() + &locked);
            starter.draft.comment("Build tools, which no lockfile lists.");
            starter.draft.list(&format!("{rule}\n  packages"), BUILD_TOOLS.map(quote));
        } else {
            starter.draft.rule(rule);
        }
        starter.expectations.push(format!("http POST {}", quote(&format!("{index}/upload"))));
    }
}

fn is_lock(name: &str) -> bool {
    ["uv.lock", "poetry.lock", "pylock.toml"].contains(&name)
}

/// Returns the indexes that the project's requirements files, settings and lockfiles name.
fn project_indexes(project: &Project, listings: &[String], manifests: &[Value]) -> BTreeSet<String> {
    let in_listings =
        listings.iter().flat_map(|listing| listing.lines()).filter_map(index_option).map(str::to_owned);
    let tables = project
        .files(|name| name == "uv.toml" || name == "Pipfile")
        .map(|path| Value::Table(read_toml(path)));
    let mut urls = BTreeSet::from_iter(in_listings);
    for value in tables.chain(manifests.iter().cloned()) {
        index_fields(&value, "", &mut urls);
    }
    for lock in project.files(is_lock).map(read_text) {
        let packages = aee_registries::tables(&lock).filter_map(|(_, table)| table?.parse().ok());
        for package in packages {
            index_fields(&Value::Table(package), "", &mut urls);
        }
    }
    urls
}

/// Returns the absolute links to archives on a package's page of an index.
fn download_links(page: &str) -> impl Iterator<Item = &str> {
    let links = page.split("href=").skip(1).filter_map(|rest| rest.split(['"', '\'']).nth(1));
    links.filter(|link| {
        [".whl", ".tar.gz", ".zip"].iter().any(|ending| link.contains(ending)) && origin(link).is_some()
    })
}

/// Returns the indexes in the user's settings. They are passed on as variables, since the settings files may
/// hold a password.
fn user_indexes(project: &Project, starter: &mut StarterPolicy) -> BTreeSet<String> {
    let pip = |arguments: &[&str]| {
        let as_module =
            || project.stdout_of("python3", &[&["-m", "pip"], arguments].concat(), Path::new("/"));
        project.stdout_of("pip", arguments, Path::new("/")).or_else(as_module).unwrap_or_default()
    };
    let settings = pip(&["config", "list"]);
    let setting = |key: &str| {
        let from_files = settings.lines().rev().find_map(|line| {
            Some(line.split_once(&format!(".{key}='"))?.1.trim_end_matches('\'').replace("\\n", " "))
        });
        std::env::var(format!("PIP_{}", key.to_uppercase().replace('-', "_"))).ok().or(from_files)
    };
    // pip's help names its own default.
    let by_default = || {
        let help = pip(&["download", "--help"]).split_whitespace().collect::<String>();
        Some(
            help.split_once("--index-url<url>")?
                .1
                .split_once("(default")?
                .1
                .split(')')
                .next()?
                .trim_start_matches(':')
                .to_owned(),
        )
    };
    let chosen = setting("index-url").and_then(|url| sanitized_url(&url));
    let extra: Vec<_> = setting("extra-index-url")
        .iter()
        .flat_map(|urls| urls.split_whitespace())
        .filter_map(sanitized_url)
        .collect();
    let uv_file = read_toml(&project.home.join(".config/uv/uv.toml"));
    let mut of_uv = BTreeSet::new();
    index_fields(&Value::Table(uv_file), "", &mut of_uv);
    if project.program("uv").is_some() {
        starter.grant_settings(project, &project.home.join(".config/uv/uv.toml"));
    }
    let in_variable = ["UV_DEFAULT_INDEX", "UV_INDEX_URL"]
        .iter()
        .find_map(|name| sanitized_url(&std::env::var(name).ok()?));
    let variables = [
        ("PIP_INDEX_URL", chosen.clone()),
        ("PIP_EXTRA_INDEX_URL", Some(extra.join(" ")).filter(|urls| !urls.is_empty())),
        ("PIP_TRUSTED_HOST", setting("trusted-host")),
        ("UV_DEFAULT_INDEX", in_variable.clone()),
    ];
    for (name, value) in &variables {
        if let Some(value) = value {
            starter.draft.rule(set_env(name, value));
        }
    }
    let main = chosen.or_else(|| sanitized_url(&by_default()?));
    main.into_iter()
        .chain(extra)
        .chain(in_variable)
        .chain(of_uv.iter().filter_map(|url| sanitized_url(url)))
        .collect()
}

/// Returns the index that a line of a requirements file names, if it names one.
fn index_option(line: &str) -> Option<&str> {
    let rest = ["--index-url", "--extra-index-url", "-i"]
        .iter()
        .find_map(|option| line.trim_start().strip_prefix(option))?;
    rest.trim_start_matches(['=', ' ', '\t']).split_whitespace().next()
}

/// Collects each index that uv or Poetry names in its settings or its lockfile. `under` is the key of
/// `value`.
fn index_fields(value: &Value, under: &str, found: &mut BTreeSet<String>) {
    match value {
        Value::Array(items) => {
            for item in items {
                index_fields(item, under, found);
            }
        }
        Value::String(url) if ["index-url", "extra-index-url", "registry", "index"].contains(&under) => {
            found.insert(url.clone());
        }
        Value::Table(fields) => {
            let kind = fields.get("type").and_then(Value::as_str);
            let is_index = under == "index"
                || (under == "source" && (kind == Some("legacy") || fields.contains_key("name")));
            if is_index && let Some(url) = fields.get("url").and_then(Value::as_str) {
                found.insert(url.to_owned());
            }
            for (key, field) in fields {
                index_fields(field, key, found);
            }
        }
        _ => {}
    }
}

/// Returns the package that a line such as `requests>=2` names.
fn requirement(line: &str) -> Option<String> {
    let name = line.trim_start().split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).next()?;
    name.starts_with(|c: char| c.is_ascii_alphanumeric()).then(|| package_name(RegistryKind::Pip, name))
}
