//! Reads where the collector is, and the headers that it wants.

use std::fmt::{self, Display};
use std::str::FromStr;

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode;
use url::Url;

use crate::StartError;

/// The variables that hold the headers. The first that is set is used, as in OpenTelemetry's own exporters.
pub const HEADER_VARIABLES: [&str; 2] = ["OTEL_EXPORTER_OTLP_LOGS_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS"];
const LOGS_PATH: &str = "/v1/logs";

/// The URL that logs are posted to. It is shown without its path and query, which may hold a key.
#[derive(Clone)]
pub struct Collector(pub(crate) Url);

#[derive(Debug, thiserror::Error)]
pub enum UrlError {
    #[error("give an http or https URL, such as http://localhost:4318")]
    NotHttp,
    #[error("other programs can read a command line; put the login in OTEL_EXPORTER_OTLP_HEADERS")]
    HasLogin,
}

impl FromStr for Collector {
    type Err = UrlError;

    /// Takes the collector's base URL, or the whole URL for logs.
    fn from_str(text: &str) -> Result<Self, UrlError> {
        let parsed = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = parsed.ok_or(UrlError::NotHttp)?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(UrlError::HasLogin);
        }
        let path = url.path().trim_end_matches('/');
        let path = format!("{}{LOGS_PATH}", path.strip_suffix(LOGS_PATH).unwrap_or(path));
        url.set_path(&path);
        Ok(Self(url))
    }
}

impl Display for Collector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.origin().ascii_serialization())
    }
}

pub fn headers_from_environment() -> Result<HeaderMap, StartError> {
    let value_of = |name| Some((name, std::env::var_os(name).filter(|value| !value.is_empty())?));
    let set = HEADER_VARIABLES.into_iter().find_map(value_of);
    set.map_or_else(|| Ok(HeaderMap::new()), |(name, value)| parse_headers(name, value.as_encoded_bytes()))
}

/// Reads a list such as `a=1,b=two%20words`.
fn parse_headers(variable: &'static str, list: &[u8]) -> Result<HeaderMap, StartError> {
    let header = |entry: &[u8]| {
        let mut parts = entry.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
        let name = HeaderName::from_bytes(parts.next()?).ok()?;
        let mut value = HeaderValue::from_bytes(&Vec::from_iter(percent_decode(parts.next()?))).ok()?;
        value.set_sensitive(true);
        Some((name, value))
    };
    let entries =
        (1..).zip(list.split(|byte| *byte == b',')).filter(|(_, entry)| !entry.trim_ascii().is_empty());
    entries.map(|(number, entry)| header(entry).ok_or(StartError::Header(variable, number))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_for_logs_is_added_unless_it_is_there() {
        for (given, posted) in [
            ("http://c.test:4318", "http://c.test:4318/v1/logs"),
            ("https://c.test/otlp/?tenant=1", "https://c.test/otlp/v1/logs?tenant=1"),
            ("http://[::1]/v1/logs", "http://[::1]/v1/logs"),
        ] {
            assert_eq!(given.parse::<Collector>().unwrap().0.as_str(), posted);
        }
        for given in ["", "c.test:4318", "grpc://c.test", "http://", "http://ada:word@c.test"] {
            assert!(given.parse::<Collector>().is_err(), "{given}");
        }
    }

    #[test]
    fn headers_are_trimmed_and_decoded_and_a_bad_one_is_named_by_its_place() {
        let headers = parse_headers("V", b" Authorization = Basic%20YQ== ,,b=1+1,").unwrap();
        let values =
            Vec::from_iter(headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())));
        assert_eq!(values, [("authorization", "Basic YQ=="), ("b", "1+1")]);
        for list in ["a=1,word", "a=1,=word", "a=1,b c=word", "a=1,b=word%0d%0aHost: x"] {
            let message = parse_headers("V", list.as_bytes()).unwrap_err().to_string();
            assert!(message.starts_with("entry 2 of V") && !message.contains("word"), "{message}");
        }
    }
}
