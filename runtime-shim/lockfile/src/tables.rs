//! The lockfiles in TOML: Cargo's, uv's, Poetry's, PDM's and pylock.toml.

use aee_plan::Service;
use serde::Deserialize;
use toml::Value;

use crate::Lock;

#[derive(Deserialize)]
struct File {
    #[serde(alias = "packages")]
    package: Option<Vec<Package>>,
    /// With these alone, the project has no dependencies.
    #[serde(alias = "lock-version")]
    version: Option<Value>,
    metadata: Option<Value>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: Option<String>,
    source: Option<Value>,
    sdist: Option<Download>,
    #[serde(default)]
    wheels: Vec<Download>,
}

#[derive(Deserialize)]
struct Download {
    url: Option<String>,
}

fn packages(text: &str, kind: &str) -> Result<Vec<Package>, String> {
    let file: File = toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        format!("it is not {kind} from line {} on", before.matches('\n').count() + 1)
    })?;
    let empty = file.version.or(file.metadata).map(|_| Vec::new());
    file.package.or(empty).ok_or_else(|| format!("it lists no packages, so it is not {kind}"))
}

pub fn cargo(text: &str, lock: &mut Lock) -> Result<(), String> {
    for Package { name, version, source, .. } in packages(text, "a Cargo.lock")? {
        let source = source.as_ref().and_then(Value::as_str).unwrap_or_default();
        if let Some(version) =
            version.filter(|_| source.starts_with("registry+") || source.starts_with("sparse+"))
        {
            lock.pin(Service::Cargo, &name, &version, None);
        }
    }
    Ok(())
}

pub fn python(text: &str, lock: &mut Lock) -> Result<(), String> {
    let is_index = |source: &Value| {
        source.get("registry").is_some() || source.get("type").and_then(Value::as_str) == Some("legacy")
    };
    for Package { name, version, source, sdist, wheels } in
        packages(text, "a uv.lock, poetry.lock or pylock.toml")?
    {
        if let Some(version) = version.filter(|_| source.as_ref().is_none_or(is_index)) {
            lock.pin(
                Service::Pip,
                &name,
                &version,
                sdist.iter().chain(&wheels).filter_map(|file| file.url.as_deref()),
            );
        }
    }
    Ok(())
}
