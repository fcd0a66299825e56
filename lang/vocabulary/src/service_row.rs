//! The row type of the table of services.
//!
//! `services` defines the rows of the fixed services, and `registries` derives one for each package registry.

/// The facts about a service that are the same wherever it is used.
pub struct ServiceRow {
    /// The service's name in `plan.json`.
    pub key: &'static str,
    /// The words that follow `allow`, which are also the name of its Cedar action.
    pub action: &'static str,
    /// The methods or operations that a rule lists between the action and the URLs.
    pub verbs: &'static [&'static str],
    /// The modifier that narrows a rule by name, such as `refs` or `packages`.
    pub names: Option<&'static str>,
    /// Such a name is a path, in which `*` stays within one component.
    pub has_name_components: bool,
    /// The attributes that a `when` can test. One that ends in a dot takes a name after it, as in
    /// `query.page`.
    pub attributes: &'static [&'static str],
    /// A rule's URL is the base at which the service starts, so a final slash makes no difference.
    pub has_base: bool,
    /// A request with no verb is a handshake, which every rule on that server allows.
    pub opens_without_verb: bool,
    /// The service only downloads. The gateway rebuilds its requests, so the sandbox chooses no body.
    pub is_download: bool,
    /// The protocol fixes the keys at the top of a body, so none of them is a credential or a method
    /// override.
    pub has_fixed_keys: bool,
    /// Under a rule with no `with`, a rebuilt request keeps the sandbox's own credential.
    pub keeps_own_credential: bool,
}

impl ServiceRow {
    pub(crate) const fn new(
        key: &'static str,
        action: &'static str,
        attributes: &'static [&'static str],
    ) -> Self {
        Self {
            key,
            action,
            verbs: &[],
            names: None,
            has_name_components: false,
            attributes,
            has_base: true,
            opens_without_verb: false,
            is_download: false,
            has_fixed_keys: false,
            keeps_own_credential: false,
        }
    }

    pub(crate) const fn of_registry(key: &'static str, action: &'static str) -> Self {
        Self { names: Some("packages"), is_download: true, ..Self::new(key, action, &["host", "package"]) }
    }
}
