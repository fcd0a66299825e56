//! Puts the run's CA wherever tools look for one, beside the certificates that they already trust.
//!
//! The host's files are not changed. The sandbox is given its own copies of the bundles and of Java's trust
//! stores.

use std::cell::LazyCell;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use aee_files::Supplied;
use base64::Engine;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::Environment;

/// This file in the sandbox holds the run's CA and all the certificates that were already trusted.
const BUNDLE: &str = "/dev/aee/ca-bundle.pem";
/// This file holds only what the system's bundle lacks, for runtimes that add it to their own list.
const EXTRA: &str = "/dev/aee/ca.pem";
const VARIABLES: [(&str, &str); 9] = [
    ("SSL_CERT_FILE", BUNDLE),
    ("AWS_CA_BUNDLE", BUNDLE),
    ("CARGO_HTTP_CAINFO", BUNDLE),
    ("CURL_CA_BUNDLE", BUNDLE),
    ("GIT_SSL_CAINFO", BUNDLE),
    ("PIP_CERT", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("DENO_CERT", EXTRA),
    ("NODE_EXTRA_CA_CERTS", EXTRA),
];
/// These are the bundles of Debian and Arch, of Fedora, of SUSE, and of Alpine.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const JAVA_STORES: [&str; 3] =
    ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts", "/var/lib/ca-certificates/java-cacerts"];
/// At most this much is read of a file that a variable names, since it may lie in the workspace.
const MAX_GIVEN_BYTES: u64 = 4 << 20;
/// A line of PEM has 64 characters of Base64, which encode this many bytes.
const PEM_LINE_BYTES: usize = 48;
const JKS_MAGIC: u32 = 0xfeed_feed;
const JKS_VERSION: u32 = 2;
const JAVA_PASSWORD: &str = "changeit";

/// Adds the trust stores to `supplied`, and points the tools' variables at them. Returns the certificates that
/// the system's bundle lacks, the run's CA first.
///
/// `is_all_inspected` says that the gateway terminates every connection, so that no other root is ever
/// needed.
pub fn supply(
    authority: &CertificateDer<'static>,
    is_all_inspected: bool,
    environment: &mut Environment,
    supplied: &mut Vec<Supplied>,
) -> Vec<CertificateDer<'static>> {
    let bundles = existing_files(SYSTEM_BUNDLES.map(PathBuf::from));
    let system_text = bundles.first().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
    let system =
        LazyCell::new(|| Vec::from_iter(CertificateDer::pem_slice_iter(&system_text).map_while(Result::ok)));
    // Only certificates are copied, so a variable that names a key's file shows nothing of it.
    let given = VARIABLES.iter().filter_map(|(name, _)| environment.get(std::ffi::OsStr::new(name)).cloned());
    let given = existing_files(given.chain(std::env::var_os("SSL_CERT_FILE")).map(PathBuf::from));
    let given = given.iter().filter(|path| !bundles.contains(path)).flat_map(File::open);
    let given = given
        .flat_map(|file| CertificateDer::pem_reader_iter(file.take(MAX_GIVEN_BYTES)).map_while(Result::ok));
    let extra: Vec<_> =
        [authority.clone()].into_iter().chain(given.filter(|one| !system.contains(one))).collect();

    let stores = java_store_paths(environment);
    let store = LazyCell::new(|| java_store(&Vec::from_iter(extra.iter().chain(&*system))));
    let added = pem(&extra);
    let bundle = [&added[..], &system_text].concat();
    supplied.extend(stores.into_iter().map(|path| Supplied { path, bytes: store.clone(), stand_in: true }));
    supplied.extend(bundles.into_iter().map(|path| Supplied { path, bytes: bundle.clone(), stand_in: true }));
    supplied.extend([(BUNDLE, bundle), (EXTRA, added)].map(|(path, bytes)| Supplied {
        path: path.into(),
        bytes,
        stand_in: false,
    }));
    environment.extend(VARIABLES.map(|(name, path)| (name.into(), path.into())));
    // A `cafile` in npm's settings shuts out every other root, so it is overridden only where no other is
    // needed. The whole bundle there would slow each request.
    if is_all_inspected {
        environment.insert("npm_config_cafile".into(), EXTRA.into());
    }
    extra
}

/// Returns the trust stores of the `java` on the sandbox's `PATH`, of `JAVA_HOME`, and of the system.
fn java_store_paths(environment: &Environment) -> Vec<PathBuf> {
    let variable = |name: &str| environment.get(std::ffi::OsStr::new(name));
    let java = crate::programs::find("java".as_ref(), variable("PATH"));
    let home = java.and_then(|java| Some(java.canonicalize().ok()?.parent()?.parent()?.to_owned()));
    let homes = home.into_iter().chain(variable("JAVA_HOME").map(PathBuf::from));
    let stores = homes.flat_map(|home| ["lib", "jre/lib"].map(|lib| home.join(lib).join("security/cacerts")));
    existing_files(stores.chain(JAVA_STORES.map(PathBuf::from)))
}

/// Returns the regular files among `paths`, each once and with its links resolved.
pub fn existing_files(paths: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for real in paths.into_iter().filter_map(|path| path.canonicalize().ok()) {
        if real.is_file() && !found.contains(&real) {
            found.push(real);
        }
    }
    found
}

fn pem(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    let mut text = String::new();
    for certificate in certificates {
        text += "-----BEGIN CERTIFICATE-----\n";
        for line in certificate.chunks(PEM_LINE_BYTES) {
            base64::engine::general_purpose::STANDARD.encode_string(line, &mut text);
            text.push('\n');
        }
        text += "-----END CERTIFICATE-----\n";
    }
    text.into_bytes()
}

/// Returns a trust store in the JKS format, which every version of Java reads.
fn java_store(certificates: &[&CertificateDer<'_>]) -> Vec<u8> {
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [JKS_MAGIC, JKS_VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (number, certificate) in certificates.iter().enumerate() {
        let alias = text(&format!("aee-{number}"));
        let date = 0u64.to_be_bytes();
        let length = (certificate.len() as u32).to_be_bytes();
        store.extend(
            [&TRUSTED_CERTIFICATE.to_be_bytes()[..], &alias, &date, &text("X.509"), &length, certificate]
                .concat(),
        );
    }
    // The format's checksum covers the password in UTF-16, a fixed phrase, and the entries.
    let password: Vec<_> = JAVA_PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let mut checksum = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    for part in [&password[..], b"Mighty Aphrodite", &store] {
        checksum.update(part);
    }
    store.extend(checksum.finish().as_ref());
    store
}
