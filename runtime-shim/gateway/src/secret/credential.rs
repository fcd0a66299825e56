//! Finds the credentials in a request, refuses any but the placeholder, and puts the secret in its place.
//!
//! The placeholder anywhere else stays as it is, because a server might store or show a secret there.

use aee_settings::names_credential;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::placeholder::placeholder;
use crate::inspect::head::RequestHead;
use crate::refusal::Refusal;

/// Of the client's own choices, a rebuilt request keeps only these schemes, user names and headers.
const SCHEMES: [&str; 3] = ["", "Bearer ", "token "];
const TOKEN_USER_NAMES: [&str; 8] = [
    "x-access-token",
    "__token__",
    "aws",
    "gitlab-ci-token",
    "oauth2",
    "oauth2accesstoken",
    "token",
    "x-token-auth",
];
const KEY_HEADERS: [&str; 4] = ["private-token", "job-token", "deploy-token", "x-api-key"];
/// A longer word in a credential may be a token itself.
const MAX_WORD_BYTES: usize = 19;
const SHOWN_KEY_CHARS: usize = 40;

/// A secret as it is at the time of one request.
pub struct Credential<'a> {
    pub name: &'a str,
    pub placeholder: &'a str,
    pub value: String,
    /// These are the rule's further secrets, which go only where the request has their placeholders.
    pub others: Vec<Self>,
}

impl<'a> Credential<'a> {
    /// Stands for a secret that signs the request. Only the `others` are put into it.
    pub fn signing(name: &'a str, others: Vec<Self>) -> Self {
        Self { name, placeholder: "", value: String::new(), others }
    }

    pub fn signs(&self) -> bool {
        self.placeholder.is_empty()
    }

    fn all(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().filter(|_| !self.signs()).chain(&self.others)
    }

    /// Returns a credential's header with its secret in it, and the name of that secret.
    fn filled(&self, name: &HeaderName, value: &HeaderValue) -> Option<(HeaderValue, &str)> {
        self.all().find_map(|one| Some((one.substitute(name, value.to_str().ok()?)?, one.name)))
    }

    /// Returns the headers in which the request has the placeholder of a further secret, each with that secret.
    pub fn further_headers(&self, head: &RequestHead) -> HeaderMap {
        let filled = |(name, value): (&HeaderName, &HeaderValue)| {
            let (value, secret) = self.filled(name, value).filter(|_| names_credential(name.as_str()))?;
            (secret != self.name).then(|| (name.clone(), value))
        };
        head.headers.iter().filter_map(filled).collect()
    }

    /// Refuses a request whose headers or query hold a credential other than the placeholders. `declared` are
    /// the names of all the run's secrets.
    pub fn refuse_others<'name>(
        &self,
        head: &RequestHead,
        mut declared: impl Iterator<Item = &'name str>,
    ) -> Result<(), Refusal> {
        let foreign = |(name, value): &(&HeaderName, &HeaderValue)| {
            names_credential(name.as_str()) && !value.is_empty() && self.filled(name, value).is_none()
        };
        let query = head
            .query
            .iter()
            .flat_map(|query| query.split(';'))
            .flat_map(|query| form_urlencoded::parse(query.as_bytes()));
        let mut query = query.filter(|(key, value)| {
            is_credential_key(key) && !value.is_empty() && self.all().all(|one| value != one.placeholder)
        });
        let place = match head.headers.iter().find(foreign) {
            Some((header, value))
                if let Some(second) = declared.find(|name| {
                    let is_presented = value.to_str().is_ok_and(|value| value.contains(&placeholder(name)));
                    is_presented && self.all().all(|one| one.name != *name)
                }) =>
            {
                let bound =
                    Vec::from_iter([self].into_iter().chain(&self.others).map(|one| one.name)).join(", ");
                return Err(Refusal::forbidden(format!(
                    "its {header} header has the secret `{second}`, which its rule does not send; to send it too, write `with {bound}, {second}` there"
                )));
            }
            Some((name, _)) => format!("its {name} header"),
            None if let Some((key, _)) = query.next() => {
                format!(
                    "its query's {}",
                    aee_plan::quote(&key.chars().take(SHOWN_KEY_CHARS).collect::<String>())
                )
            }
            None => return Ok(()),
        };
        Err(Refusal::forbidden(format!(
            "it carries another credential in {place}; leave that out, and the secret `{}` is sent",
            self.name
        )))
    }

    /// Puts the secret where the placeholder stands as a credential, or else adds an `Authorization` header.
    /// Call this after `refuse_others`.
    pub fn insert(&self, headers: &mut HeaderMap, query: &mut Option<String>, takes_basic: bool) {
        let mut placed = false;
        for (name, value) in headers.iter_mut().filter(|(name, _)| names_credential(name.as_str())) {
            if let Some((filled, secret)) = self.filled(name, value) {
                *value = filled;
                placed |= secret == self.name;
            }
        }
        if let Some(query) = query {
            let substitute =
                |pair: &str| match form_urlencoded::parse(pair.as_bytes()).next().zip(pair.split_once('=')) {
                    Some(((key, value), (written, _)))
                        if is_credential_key(&key)
                            && let Some(one) = self.all().find(|one| value == one.placeholder) =>
                    {
                        placed |= one.name == self.name;
                        format!(
                            "{written}={}",
                            utf8_percent_encode(&one.value, NON_ALPHANUMERIC)
                                .to_string()
                                .replace("%2D", "-")
                                .replace("%5F", "_")
                        )
                    }
                    _ => pair.to_owned(),
                };
            *query = query.split('&').map(substitute).collect::<Vec<_>>().join("&");
        }
        let is_taken = headers.get_all(header::AUTHORIZATION).iter().any(|value| !value.is_empty());
        if !placed
            && !is_taken
            && !self.signs()
            && let Some(value) = self.default_authorization(takes_basic)
        {
            // Any header of that name that is left is empty, and a server might read it in place of ours.
            headers.insert(header::AUTHORIZATION, value);
        }
    }

    /// Returns the header that carries the secret on a rebuilt request, and whether the client presented the
    /// placeholder. If it did, the header has the client's form, but none of its text.
    pub fn sign(&self, head: &RequestHead, takes_basic: bool) -> (HeaderMap, bool) {
        let given = head.header("authorization");
        let scheme = SCHEMES
            .iter()
            .find(|scheme| given.eq_ignore_ascii_case(&format!("{scheme}{}", self.placeholder)));
        let named = KEY_HEADERS
            .into_iter()
            .find(|name| head.header(name) == self.placeholder)
            .map(HeaderName::from_static);
        let presented = match (scheme, parse_basic(given), named) {
            (Some(scheme), ..) => Some((header::AUTHORIZATION, format!("{scheme}{}", self.value))),
            (_, Some((user, _)), _) if user == self.placeholder => {
                Some((header::AUTHORIZATION, self.basic_header(&self.value, "")))
            }
            (_, Some((user, password)), _) if password == self.placeholder => Some((
                header::AUTHORIZATION,
                self.basic_header(
                    TOKEN_USER_NAMES.into_iter().find(|known| *known == user).unwrap_or(TOKEN_USER_NAMES[0]),
                    &self.value,
                ),
            )),
            (.., named) => named.map(|name| (name, self.value.clone())),
        };
        let header = presented.as_ref().and_then(|(name, value)| Some((name.clone(), sensitive(value)?)));
        (
            header
                .or_else(|| Some((header::AUTHORIZATION, self.default_authorization(takes_basic)?)))
                .into_iter()
                .collect(),
            presented.is_some(),
        )
    }

    fn default_authorization(&self, takes_basic: bool) -> Option<HeaderValue> {
        sensitive(&if takes_basic {
            self.basic_header(TOKEN_USER_NAMES[0], &self.value)
        } else {
            format!("Bearer {}", self.value)
        })
    }

    /// Returns the value for Basic authentication. A secret of the form `USER:PASSWORD` is the whole pair.
    fn basic_header(&self, user: &str, password: &str) -> String {
        format!(
            "Basic {}",
            STANDARD.encode(if self.value.contains(':') {
                self.value.clone()
            } else {
                format!("{user}:{password}")
            })
        )
    }

    /// Returns a header's value with the secret in place of the placeholder. It is `None` if the value holds
    /// anything that could be another credential.
    fn substitute(&self, name: &HeaderName, value: &str) -> Option<HeaderValue> {
        if name == header::PROXY_AUTHORIZATION {
            return None;
        }
        let filled = match parse_basic(value) {
            Some((user, password))
                if password == self.placeholder && (user.len() <= MAX_WORD_BYTES || user.contains('@')) =>
            {
                self.basic_header(&user, &self.value)
            }
            Some((user, password))
                if user == self.placeholder
                    && (password.len() <= 1
                        || ["x-oauth-basic", "api_token"].contains(&password.as_str())) =>
            {
                self.basic_header(&self.value, &password)
            }
            Some(_) => return None,
            None => {
                // The value is `SCHEME VALUE`, `SCHEME key="VALUE"` or a cookie's `name=VALUE`.
                let before =
                    value.trim_end_matches('"').strip_suffix(self.placeholder)?.trim_end_matches('"');
                let (scheme, key) = before.rsplit_once(' ').unwrap_or(("", before));
                let plain = |word: &str, marks: &str| {
                    word.chars().all(|c| c.is_ascii_alphabetic() || marks.contains(c))
                };
                let key_fits =
                    key.is_empty() || key.strip_suffix('=').is_some_and(|key| plain(key, "-_.0123456789"));
                (scheme.len() <= MAX_WORD_BYTES && plain(scheme.trim_end(), "-2") && key_fits)
                    .then(|| value.replacen(self.placeholder, &self.value, 1))?
            }
        };
        sensitive(&filled)
    }
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn parse_basic(value: &str) -> Option<(String, String)> {
    let (_, encoded) = value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    let pair = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = pair.split_once(':').unwrap_or((&pair, ""));
    Some((user.to_owned(), password.to_owned()))
}

/// Whether a query parameter carries a credential. In a header, a session's ID usually names a conversation,
/// but in a query it stands in for a cookie.
fn is_credential_key(key: &str) -> bool {
    names_credential(key)
        || ["session", "sessionid", "session_id", "sid"].contains(&key.to_ascii_lowercase().as_str())
}
