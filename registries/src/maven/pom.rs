//! Finds the other POMs that a client needs to read a POM: its parents, and the BOMs that they import.
//!
//! Gradle's lockfile lists none of these, so `locked` takes them from the pinned POMs themselves.

use std::collections::HashMap;

use super::xml::Element;
use super::{POM_ONLY, is_package, is_version};
use crate::index_page::IndexPage;
use crate::lock::Malformed;

/// A value is given up after this many properties have been replaced in it, or once it is this long.
const MAX_REPLACEMENTS: usize = 16;
const MAX_VALUE_BYTES: usize = 1024;
/// No more BOMs than this are pinned for one POM and its ancestors.
const MAX_IMPORTS: usize = 1000;

/// One release's POM.
#[derive(Clone, Debug, PartialEq)]
pub struct Coordinates {
    /// This is `GROUP:ARTIFACT`.
    pub name: String,
    pub version: String,
    /// This is the version in the file's name, which differs for a build of a snapshot.
    pub(super) file_version: String,
}

/// What a POM says of the other POMs that it needs.
#[derive(Debug)]
pub struct Pom {
    pub parent: Option<Coordinates>,
    properties: HashMap<String, String>,
    /// Each is `GROUP:ARTIFACT:VERSION`, and may hold properties.
    imports: Vec<String>,
    /// Each is `GROUP:ARTIFACT`, and may hold properties too.
    dependencies: Vec<String>,
}

impl Coordinates {
    /// Reads `GROUP:ARTIFACT:VERSION`.
    fn parse(text: &str) -> Option<Self> {
        let (name, version) =
            text.rsplit_once(':').filter(|(name, version)| is_package(name) && is_version(version))?;
        Some(Self { name: name.to_owned(), version: version.to_owned(), file_version: version.to_owned() })
    }

    /// Returns where the POM is, in the repository whose URL has the path `base`.
    pub fn page(&self, base: &[String]) -> IndexPage {
        let (group, artifact) = self.name.split_once(':').unwrap_or_default();
        let file = format!("{artifact}-{}.pom", self.file_version);
        IndexPage::under(
            base,
            &Vec::from_iter(group.split('.').chain([artifact, &self.version, &file])),
            "*/*",
        )
    }

    /// Returns the pin that admits this POM, and none of the release's code.
    pub fn pin(&self) -> String {
        format!("{}{POM_ONLY}", self.version)
    }
}

impl Pom {
    pub fn parse(text: &str) -> Result<Self, Malformed> {
        let project = Element::parse(text, "project")?;
        // A profile may be active by default or by the version of Java, so all of them count. The project's
        // own properties come last, and so win.
        let mut sections = project.all(&["profiles", "profile"]);
        sections.push(&project);
        let mut properties = HashMap::new();
        let (mut imports, mut dependencies) = (Vec::new(), Vec::new());
        for section in sections {
            for property in section.all(&["properties"]).into_iter().flat_map(|all| &all.children) {
                properties.insert(property.name.clone(), property.text().to_owned());
            }
            let managed = section.all(&["dependencyManagement", "dependencies", "dependency"]);
            let boms = managed.into_iter().filter(|one| one.text_at(&["scope"]) == Some("import"));
            imports.extend(boms.filter_map(written_coordinates));
            let is_passed_on = |one: &&Element| {
                matches!(one.text_at(&["scope"]), None | Some("compile" | "runtime"))
                    && one.text_at(&["optional"]) != Some("true")
            };
            let passed_on = section.all(&["dependencies", "dependency"]).into_iter().filter(is_passed_on);
            let moved = section.all(&["distributionManagement", "relocation"]);
            dependencies.extend(passed_on.chain(moved).map(|one| {
                let group = one.text_at(&["groupId"]).unwrap_or("${project.groupId}");
                format!("{group}:{}", one.text_at(&["artifactId"]).unwrap_or("${project.artifactId}"))
            }));
        }
        for field in ["groupId", "artifactId", "version"] {
            let inherited = project.text_at(&["parent", field]);
            let own = project.text_at(&[field]).or(inherited);
            let values =
                [("project.", own), ("pom.", own), ("project.parent.", inherited), ("parent.", inherited)];
            for (prefix, value) in values {
                properties.extend(value.map(|value| (format!("{prefix}{field}"), value.to_owned())));
            }
        }
        let parent = project.all(&["parent"]).into_iter().find_map(written_coordinates);
        Ok(Self { parent: parent.as_deref().and_then(Coordinates::parse), properties, imports, dependencies })
    }

    /// Returns the packages that a build which depends on this one takes too: its parent, BOMs and dependencies.
    pub(super) fn needed_packages(&self) -> Vec<String> {
        let boms = self.imports.iter().filter_map(|import| Some(import.rsplit_once(':')?.0));
        let written = boms.chain(self.dependencies.iter().map(String::as_str));
        let parent = self.parent.iter().map(|parent| parent.name.clone());
        parent.chain(written.filter_map(|name| interpolate(name, &[self]))).collect()
    }

    /// Returns the parents and BOMs that `chain` names, which is a POM followed by its ancestors. A child's
    /// property overrides its parent's, even in the parent's own imports.
    pub fn needs(chain: &[&Self]) -> Vec<Coordinates> {
        let imports = chain.iter().flat_map(|pom| &pom.imports).take(MAX_IMPORTS);
        let imports = imports.filter_map(|import| Coordinates::parse(&interpolate(import, chain)?));
        chain.iter().filter_map(|pom| pom.parent.clone()).chain(imports).collect()
    }
}

fn written_coordinates(element: &Element) -> Option<String> {
    let [group, artifact, version] =
        ["groupId", "artifactId", "version"].map(|name| element.text_at(&[name]));
    Some(format!("{}:{}:{}", group?, artifact?, version?))
}

/// Replaces each `${NAME}`. Returns `None` if a property is unknown, or refers to itself.
fn interpolate(text: &str, chain: &[&Pom]) -> Option<String> {
    let mut text = text.to_owned();
    for _ in 0..=MAX_REPLACEMENTS {
        let Some((before, rest)) = text.split_once("${") else { return Some(text) };
        let (name, after) = rest.split_once('}')?;
        let value = chain.iter().find_map(|pom| pom.properties.get(name))?;
        if text.len() + value.len() > MAX_VALUE_BYTES {
            break;
        }
        text = format!("{before}{value}{after}");
    }
    None
}
