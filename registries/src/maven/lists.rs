//! Reads the lists of versions and of files that a Maven repository serves.

use serde::Deserialize;

use super::SNAPSHOT;
use super::xml::Element;
use crate::lock::Malformed;

/// Returns the versions in an artifact's `maven-metadata.xml`.
pub fn versions(text: &str) -> Result<Vec<String>, Malformed> {
    let metadata = Element::parse(text, "metadata")?;
    let versions = metadata.all(&["versioning", "versions", "version"]);
    Ok(versions.into_iter().map(|version| version.text().to_owned()).collect())
}

/// Returns each build in a snapshot's `maven-metadata.xml`, alone and with the end of each of its files'
/// names.
pub fn snapshot_files(text: &str) -> Result<Vec<String>, Malformed> {
    let metadata = Element::parse(text, "metadata")?;
    let latest = |name| metadata.text_at(&["versioning", "snapshot", name]);
    let release = metadata.text_at(&["version"]).and_then(|version| version.strip_suffix(SNAPSHOT));
    let mut entries = Vec::new();
    if let (Some(release), Some(time), Some(build)) = (release, latest("timestamp"), latest("buildNumber")) {
        entries.push(format!("{release}-{time}-{build}"));
    }
    for file in metadata.all(&["versioning", "snapshotVersions", "snapshotVersion"]) {
        let Some((build, extension)) = file.text_at(&["value"]).zip(file.text_at(&["extension"])) else {
            continue;
        };
        let classifier = file.text_at(&["classifier"]).map(|name| format!("-{name}")).unwrap_or_default();
        entries.extend([build.to_owned(), format!("{build}{classifier}.{extension}")]);
    }
    Ok(entries)
}

/// Returns the files of all the variants in Gradle's `.module` file.
pub fn module_files(text: &str) -> Result<Vec<String>, Malformed> {
    #[derive(Deserialize)]
    struct Module {
        variants: Vec<Variant>,
    }
    #[derive(Deserialize)]
    struct Variant {
        #[serde(default)]
        files: Vec<File>,
    }
    #[derive(Deserialize)]
    struct File {
        url: String,
    }
    let module: Module = serde_json::from_str(text).map_err(|error| {
        Malformed(format!("it is not Gradle's module metadata, at line {}", error.line()))
    })?;
    Ok(module.variants.into_iter().flat_map(|variant| variant.files).map(|file| file.url).collect())
}

/// Returns the last name of each link on a directory's page.
pub fn directory_files(text: &str) -> Vec<String> {
    let links = text.split("href=\"").skip(1).filter_map(|rest| rest.split_once('"'));
    let names = links.filter_map(|(link, _)| link.trim_end_matches('/').rsplit('/').next());
    names.map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned()).collect()
}
