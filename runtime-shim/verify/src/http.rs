//! Turns an inspected request into the smallest HTTP/1.1 message that a real client would send for it.
//!
//! The reply is not parsed, because the probe's result comes from the audit log.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::sync::Arc;

use aee_lang::{Service, WebRequest};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::tcp::connect;

/// A git pkt-line starts with its length, which counts these four hex digits.
const PKT_LINE_PREFIX_BYTES: usize = 4;

/// An HTTP request, ready to send, and where to send it.
#[derive(Clone)]
pub struct HttpProbe {
    secure: bool,
    host: String,
    port: u16,
    text: String,
}

impl HttpProbe {
    /// Returns `None` for a request that specifies attributes, or that leaves out something that would have
    /// to be sent.
    pub fn new(request: &WebRequest) -> Option<Self> {
        let url = &request.url;
        let name = request.name.as_ref().map(|name| name.text());
        let origin = url.origin();
        let address = url.address();
        let path = address.strip_prefix(&origin).filter(|_| request.values.is_empty())?;
        let (method, rest, header, body) = match (request.service, request.verb) {
            (Service::Http, "ANY") | (Service::Graphql, "subscription") => return None,
            (Service::Http, "WEBSOCKET") => {
                let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                               Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";
                ("GET", String::new(), upgrade, String::new())
            }
            (Service::Http, method) => (method, String::new(), "", String::new()),
            (Service::GitFetch, _) => {
                ("GET", "/info/refs?service=git-upload-pack".to_owned(), "", String::new())
            }
            (Service::GitPush, _) => {
                let command = format!("{} {} {}\0 report-status", "1".repeat(40), "2".repeat(40), name?);
                let kind = "Content-Type: application/x-git-receive-pack-request\r\n";
                (
                    "POST",
                    "/git-receive-pack".to_owned(),
                    kind,
                    format!("{:04x}{command}0000", command.len() + PKT_LINE_PREFIX_BYTES),
                )
            }
            (Service::Graphql, operation) => (
                "POST",
                String::new(),
                "Content-Type: application/graphql\r\n",
                format!("{operation} {{ {} }}", name?),
            ),
            (Service::S3, verb) => {
                let name = name.filter(|name| {
                    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
                })?;
                let (bucket, key) = name.split_once('/').unwrap_or((&name, ""));
                let (method, rest) = match verb {
                    "list" if key.is_empty() => ("GET", format!("/{bucket}?delimiter=/")),
                    "list" => ("GET", format!("/{bucket}?delimiter=/&prefix={key}/")),
                    _ if key.is_empty() => return None,
                    "write" => ("PUT", format!("/{name}")),
                    "delete" => ("DELETE", format!("/{name}")),
                    _ => ("GET", format!("/{name}")),
                };
                (method, rest, "", String::new())
            }
            (Service::Registry(kind), _) => {
                let page = aee_registries::registry(kind).index_pages(&[], &name?).pop()?;
                let path = page.path.iter().map(|name| format!("/{}", name.replace('/', "%2f"))).collect();
                ("GET", path, "", String::new())
            }
            (Service::Mcp | Service::A2a | Service::Model, _) => {
                let (whole, body) = request.post("probe")?;
                ("POST", whole.strip_prefix(&address)?.to_owned(), "Content-Type: application/json\r\n", body)
            }
        };
        let target =
            Some(format!("{path}{rest}")).filter(|target| !target.is_empty()).unwrap_or("/".to_owned());
        let authority = origin.split_once("://")?.1;
        let length = body.len();
        Some(Self {
            secure: url.secure,
            host: url.endpoint.host.to_string().trim_matches(['[', ']']).to_owned(),
            port: url.endpoint.ports.first,
            text: format!(
                "{method} {target} HTTP/1.1\r\nHost: {authority}\r\n{header}Content-Length: {length}\r\n\r\n{body}"
            ),
        })
    }

    /// Sends the request, and returns once a reply has begun. It trusts the gateway through the sandbox's
    /// `SSL_CERT_FILE`, as a tool inside would.
    pub fn send(&self, environment: &BTreeMap<OsString, OsString>) -> io::Result<()> {
        fn exchange(mut stream: impl Read + Write, text: &str) -> io::Result<()> {
            stream.write_all(text.as_bytes()).and_then(|()| stream.read_exact(&mut [0]))
        }
        let stream = connect(&self.host, self.port)?;
        if !self.secure {
            return exchange(stream, &self.text);
        }
        let mut roots = RootCertStore::empty();
        let bundle = environment.get(OsStr::new("SSL_CERT_FILE"));
        roots.add_parsable_certificates(
            bundle.into_iter().flat_map(CertificateDer::pem_file_iter).flatten().flatten(),
        );
        #[expect(deprecated, reason = "the gateway offers what ring does")]
        let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        let config = Arc::new(builder.with_root_certificates(roots).with_no_client_auth());
        let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
        exchange(
            StreamOwned::new(ClientConnection::new(config, name).map_err(io::Error::other)?, stream),
            &self.text,
        )
    }
}
