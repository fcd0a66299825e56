//! Puts the run's CA wherever tools look for one, beside the certificates that they already trust.
//!
//! The host's files are not changed. The sandbox is given its own copies of the bundles and of Java's trust
//! stores.

use std::cell::LazyCell;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use aee_files::Supplied;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::Environment;
use super::system_trust::{JAVA_STORES, SystemTrust};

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
/// At most this much is read of a file that a variable names, since it may lie in the workspace.
const MAX_GIVEN_BYTES: u64 = 4 << 20;
/// A line of PEM has 64 characters of Base64, which encode this many bytes.
const PEM_LINE_BYTES: usize = 48;

/// Adds the trust stores to `supplied`, and points the tools' variables at them. Returns the certificates that
/// the system's bundle lacks, the run's CA first.
///
/// `is_all_inspected` says that the gateway terminates every connection, so that no other root is ever
/// needed.
pub fn supply(
    mut system: SystemTrust,
    authority: &CertificateDer<'static>,
    is_all_inspected: bool,
    environment: &mut Environment,
    supplied: &mut Vec<Supplied>,
) -> Vec<CertificateDer<'static>> {
    // Only certificates are copied, so a variable that names a key's file shows nothing of it.
    let given = VARIABLES.iter().filter_map(|(name, _)| environment.get(std::ffi::OsStr::new(name)).cloned());
    let given = existing_files(given.chain(std::env::var_os("SSL_CERT_FILE")).map(PathBuf::from));
    let given = given.iter().filter(|path| !system.bundles.contains(path)).flat_map(File::open);
    let given = given
        .flat_map(|file| CertificateDer::pem_reader_iter(file.take(MAX_GIVEN_BYTES)).map_while(Result::ok));
    let known = LazyCell::new(|| Vec::from_iter(system.certificates().map(CertificateDer::from)));
    let extra: Vec<_> =
        [authority.clone()].into_iter().chain(given.filter(|one| !known.contains(one))).collect();
    drop(known);

    let stores = java_store_paths(environment);
    if !stores.is_empty() {
        let mut store = system.take_java_store();
        extra.iter().for_each(|certificate| store.add(certificate));
        let store = Arc::new(store.finish());
        supplied.extend(stores.into_iter().map(|path| Supplied {
            path,
            bytes: Arc::clone(&store),
            stand_in: true,
        }));
    }
    let added = Arc::new(pem(&extra));
    system.text.splice(..0, added.iter().copied());
    let bundle = Arc::new(system.text);
    supplied.extend(system.bundles.into_iter().map(|path| Supplied {
        path,
        bytes: Arc::clone(&bundle),
        stand_in: true,
    }));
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
            STANDARD.encode_string(line, &mut text);
            text.push('\n');
        }
        text += "-----END CERTIFICATE-----\n";
    }
    text.into_bytes()
}
