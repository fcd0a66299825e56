//! The run's own certificate authority. Its key is never written anywhere.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::cache::Cache;

const DAY: Duration = Duration::from_secs(86_400);
/// Browsers refuse a leaf certificate that is valid for much longer.
const LEAF_DAYS: u32 = 365;
/// The authority lasts as long as the longest `limit time`.
const AUTHORITY_DAYS: u32 = 3650;

#[derive(Debug, thiserror::Error)]
enum IssueError {
    #[error("{0}")]
    Certificate(#[from] rcgen::Error),
    #[error("{0}")]
    Tls(#[from] rustls::Error),
}

/// Issues the certificates with which the gateway ends TLS for inspected hosts.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
    leaves: Cache<String, Arc<ServerConfig>>,
}

impl Authority {
    pub fn new() -> io::Result<Self> {
        Self::starting_at(SystemTime::now())
    }

    pub(crate) fn starting_at(now: SystemTime) -> io::Result<Self> {
        let mut params = params("aee sandbox CA", now, AUTHORITY_DAYS);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = new_key().map_err(io::Error::other)?;
        let certificate = params.self_signed(&key).map_err(io::Error::other)?.der().clone();
        Ok(Self { issuer: Issuer::new(params, key), certificate, leaves: Cache::default() })
    }

    /// Returns the certificate that the sandbox must trust.
    pub fn certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }

    /// Returns the TLS configuration for serving as `host`, which is a name or an address.
    pub(crate) fn server_config(&self, host: &str) -> io::Result<Arc<ServerConfig>> {
        match self.leaves.get(host) {
            Some(config) => Ok(config),
            None => {
                Ok(self.leaves.insert(host.to_owned(), Arc::new(self.issue(host).map_err(io::Error::other)?)))
            }
        }
    }

    fn issue(&self, host: &str) -> Result<ServerConfig, IssueError> {
        let mut params = params("aee gateway", SystemTime::now(), LEAF_DAYS);
        params.subject_alt_names = CertificateParams::new([host.to_owned()])?.subject_alt_names;
        // Strict verifiers, such as Python's from 3.13, want all of these extensions.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = new_key()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        Ok(config)
    }
}

/// Returns the cryptography for both sides of TLS, with X25519 as the preferred key exchange.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds in seconds and starts at once"
)]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    Arc::new(provider)
}

/// Generates a P-256 key. For keys and for key exchange the libraries would choose P-384, which takes
/// milliseconds where P-256 and X25519 take microseconds.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

fn params(name: &str, now: SystemTime, days: u32) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = (now - DAY).into();
    params.not_after = (now + DAY * days).into();
    params
}
