//! Says how the user's own settings and logins appear inside a sandbox.
//!
//! `Path` is a path as the language or the plan holds it. A field is a list of names with dots between them.

use serde::{Deserialize, Serialize};

/// In a field, this name stands for the workspace's absolute path.
pub const WORKSPACE_FIELD: &str = "<workspace>";

/// What `redacted`, `keep`, `setting` and `into` ask of the files that an `allow` grants.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Presentation<Path> {
    /// The sandbox reads a copy in which credentials are withheld.
    pub redacted: bool,
    /// Unless this is empty, the copy holds only these fields.
    pub keep: Vec<String>,
    /// The copy holds these values, whatever the user's file says.
    pub settings: Vec<(String, SettingValue)>,
    /// Each file also appears in this directory of a cache: as a writable copy if it is redacted, and else as
    /// a link.
    pub into: Option<Path>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum SettingValue {
    Switch(bool),
    Text(String),
}

/// What a secret's source says of a file in which an agent keeps its login.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login<Path> {
    /// A file of the same name, with placeholders for the tokens, is put in this directory of a cache.
    pub into: Path,
    /// That file also holds these fields, which are no secret.
    pub keep: Vec<String>,
    pub refresh: Option<Refresh<Path>>,
}

/// How an agent renews its OAuth tokens, and where it saves them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refresh<Path> {
    /// The URL of the token endpoint.
    pub url: String,
    /// The field of the refresh token.
    pub token: String,
    /// The field of the time at which the access token expires, in milliseconds since 1970.
    pub expires: Option<String>,
    /// The field of the OpenID token.
    pub identity: Option<String>,
    /// The field of the time of the last refresh, as in RFC 3339.
    pub renewed: Option<String>,
    /// The agent takes these, in order, when it runs outside a sandbox.
    pub locks: Vec<(LockKind, Path)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LockKind {
    /// The holder has an exclusive `flock` on the file.
    File,
    /// The holder has made the directory, and removes it when it is done.
    Directory,
}

impl<Path> Presentation<Path> {
    pub fn map<Other>(&self, convert: impl Fn(&Path) -> Other) -> Presentation<Other> {
        let Self { redacted, keep, settings, into } = self;
        Presentation {
            redacted: *redacted,
            keep: keep.clone(),
            settings: settings.clone(),
            into: into.as_ref().map(convert),
        }
    }
}

impl<Path> Default for Presentation<Path> {
    fn default() -> Self {
        Self { redacted: false, keep: Vec::new(), settings: Vec::new(), into: None }
    }
}

impl<Path> Login<Path> {
    pub fn map<Other>(&self, convert: impl Fn(&Path) -> Other) -> Login<Other> {
        let refresh = self.refresh.as_ref().map(|refresh| Refresh {
            url: refresh.url.clone(),
            token: refresh.token.clone(),
            expires: refresh.expires.clone(),
            identity: refresh.identity.clone(),
            renewed: refresh.renewed.clone(),
            locks: refresh.locks.iter().map(|(kind, path)| (*kind, convert(path))).collect(),
        });
        Login { into: convert(&self.into), keep: self.keep.clone(), refresh }
    }
}

/// AWS's tools keep profiles, keys and sessions here. Under an `aws` secret, it is hidden from the sandbox.
pub const AWS_DIRECTORY: &str = "~/.aws";
/// These variables hold AWS keys or lead to them. Under an `aws` secret, the sandbox gets none of their values.
pub const AWS_VARIABLES: &[&str] = &[
    "AWS_ACCESS_KEY_ID",
    "AWS_CONFIG_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AWS_CREDENTIAL_EXPIRATION",
    "AWS_DEFAULT_PROFILE",
    "AWS_PROFILE",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SECURITY_TOKEN",
    "AWS_SESSION_TOKEN",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
];
