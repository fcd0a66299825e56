//! Finds which endpoint of which model API a request's path is, and the URLs by which rules may name that API.

use aee_plan::{Effect, MODEL_API_VERSIONS, ModelApiKind, ModelEndpoint, Service};

use crate::inspect::Connection;
use crate::inspect::head::RequestHead;
use crate::location::Location;

/// One way to read a path as an API's base URL and one of its endpoints.
pub struct InferenceTarget {
    pub endpoint: &'static ModelEndpoint,
    pub base: Location,
    /// The model that the path names. In a URL that ends in a deployment, it is that deployment.
    pub model: Option<String>,
    /// Every server reads the path in this way, and not only a lenient one.
    pub is_exact: bool,
}

impl InferenceTarget {
    /// Returns each reading of the path. Only one to a deployment of Azure's has two, since a rule's URL may
    /// end before the deployment or after it.
    pub fn all_in(location: &Location) -> Vec<Self> {
        let mut found = ModelEndpoint::ALL.iter().filter_map(|endpoint| Self::find(endpoint, location));
        let Some(first) = found.next() else { return Vec::new() };
        let second = (first.endpoint.api == ModelApiKind::Azure).then(|| found.next()).flatten();
        let second = second.map(|second| Self { model: first.model.clone(), ..second });
        [first].into_iter().chain(second).collect()
    }

    fn find(endpoint: &'static ModelEndpoint, location: &Location) -> Option<Self> {
        let cut = |name: &String| name.split([';', '?', '#']).take(1).collect::<String>();
        let whole = location.trimmed().path;
        // Bedrock's models may be ARNs, whose slashes are encoded. So the path is first read with those kept.
        let (mut names, lenient) = [whole, location.ancestor(0).path].into_iter().find_map(|names| {
            let lenient = Vec::from_iter(names.iter().map(cut));
            endpoint.ends(&lenient, str::eq_ignore_ascii_case).then_some((names, lenient))
        })?;
        let model = endpoint.model_in(&lenient).map(str::to_owned);
        let is_plain = lenient == location.path && endpoint.ends(&lenient, |one, other| one == other);
        names.truncate(names.len() - endpoint.path.len());
        let slashed = names.iter().chain(model.iter().filter(|_| endpoint.api != ModelApiKind::Bedrock));
        let is_exact = is_plain && !slashed.into_iter().any(|name| name.contains('/'));
        Some(Self { endpoint, base: location.at(&names).ancestor(0), model, is_exact })
    }
}

/// Returns the readings of a POST or a WebSocket that some rule names, each with those of its
/// `base_variants`.
pub fn named_targets(
    connection: &Connection,
    head: &RequestHead,
) -> Vec<(InferenceTarget, Vec<(Location, bool)>)> {
    if head.verb() != "POST" && !head.websocket {
        return Vec::new();
    }
    let is_named = |(base, may_allow): &(Location, bool)| {
        let rules = connection.inspector.authorizer.rules_naming(Service::Model, base);
        rules.iter().any(|rule| *may_allow || rule.effect == Effect::Deny)
    };
    let with_bases = |target: InferenceTarget| {
        let bases = Vec::from_iter(base_variants(target.base.clone()).into_iter().filter(is_named));
        (!bases.is_empty()).then_some((target, bases))
    };
    InferenceTarget::all_in(&head.location).into_iter().filter_map(with_bases).collect()
}

/// Returns an API's base URL as it is, with no version and with each other one, and whether an `allow` counts
/// there. Servers serve one model under several of those.
pub fn base_variants(base: Location) -> Vec<(Location, bool)> {
    let is_versioned = |at: &Location| {
        let last = at.path.last();
        last.is_some_and(|last| MODEL_API_VERSIONS.iter().any(|version| last.eq_ignore_ascii_case(version)))
    };
    let bare = if is_versioned(&base) { base.ancestor(1) } else { base.clone() };
    let versioned = MODEL_API_VERSIONS.map(|version| (bare.join(&[version]), false));
    let counts = !is_versioned(&bare);
    let mut variants = Vec::from_iter([(bare, counts)].into_iter().chain(versioned));
    variants.retain(|(other, _)| *other != base);
    variants.insert(0, (base, true));
    variants
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::location::Site;

    fn readings(path: &str) -> Vec<String> {
        let location = Location::new(Site::default(), path).unwrap();
        let describe = |InferenceTarget { base, model, is_exact, .. }| {
            format!("{} {} {is_exact}", base.encoded_path(), model.as_deref().unwrap_or("-"))
        };
        InferenceTarget::all_in(&location).into_iter().map(describe).collect()
    }

    #[test]
    fn a_path_gives_its_base_and_its_model() {
        for (path, expected) in [
            ("/v1/chat/completions", &["/v1 - true"][..]),
            ("/v1beta/models/Pro:streamGenerateContent", &["/v1beta Pro true"]),
            ("/v1beta/models/pro%3AcountTokens", &["/v1beta pro true"]),
            ("/v1/projects/p/publishers/anthropic/models/c@1:rawPredict", &["/v1/projects/p c@1 true"]),
            ("/v1/publishers/anthropic/models/count-tokens:rawPredict", &["/v1 - true"]),
            ("/v1internal:generateContent", &[" - true"]),
            ("/model/arn:aws:profile%2Fus.c-v1:0/converse", &[" arn:aws:profile/us.c-v1:0 true"]),
            ("/openai/deployments/d/chat/completions", &["/openai d true", "/openai/deployments/d d true"]),
            ("/v1beta/models/pro:GENERATECONTENT", &["/v1beta pro false"]),
            ("/v1beta/models/pro:generateContent;x", &["/v1beta pro false"]),
            ("/v1beta/models%2Fpro:generateContent", &["/v1beta pro false"]),
            ("/v1beta/models/a%2Fpro:generateContent", &["/v1beta a/pro false"]),
            ("/a%2Fv1/messages", &["/a/v1 - false"]),
            ("/model/c/invoke/", &[" c false"]),
            ("/v1beta/models/:generateContent", &[]),
            ("/v1internal:loadCodeAssist", &[]),
        ] {
            assert_eq!(readings(path), expected, "{path}");
        }
    }
}
