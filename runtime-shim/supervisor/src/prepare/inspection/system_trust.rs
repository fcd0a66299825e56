//! Reads the certificates that the system trusts. That needs no policy, so it can be done while one is compiled.

use std::io::Read;
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use memchr::memmem;

use super::java_store::JavaStore;
use super::trust::existing_files;

/// These are the bundles of Debian and Arch, of Fedora, of SUSE, and of Alpine.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub const JAVA_STORES: [&str; 3] =
    ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts", "/var/lib/ca-certificates/java-cacerts"];

/// The buffers have this much room to spare, so that the run's CA fits without a copy.
const SPARE_BYTES: usize = 4096;

pub struct SystemTrust {
    /// The system's bundles. `text` is what the first one holds.
    pub(super) bundles: Vec<PathBuf>,
    pub(super) text: Vec<u8>,
    /// This is made ahead if the system has a store for Java.
    java_store: Option<JavaStore>,
}

impl SystemTrust {
    pub fn read() -> Self {
        let bundles = existing_files(SYSTEM_BUNDLES.map(PathBuf::from));
        let read = |path: &PathBuf| {
            let mut file = std::fs::File::open(path)?;
            let mut text = Vec::with_capacity(file.metadata()?.len() as usize + SPARE_BYTES);
            file.read_to_end(&mut text).map(|_| text)
        };
        let text = bundles.first().and_then(|path| read(path).ok()).unwrap_or_default();
        let mut trust = Self { bundles, text, java_store: None };
        if JAVA_STORES.iter().any(|path| std::path::Path::new(path).is_file()) {
            trust.java_store = Some(trust.take_java_store());
        }
        trust
    }

    pub(super) fn certificates(&self) -> impl Iterator<Item = Vec<u8>> {
        certificates_in(&self.text)
    }

    pub(super) fn take_java_store(&mut self) -> JavaStore {
        self.java_store.take().unwrap_or_else(|| {
            let mut store = JavaStore::with_capacity(self.text.len() + SPARE_BYTES);
            self.certificates().for_each(|certificate| store.add(&certificate));
            store
        })
    }
}

/// Returns the certificates of a bundle that holds no secret. The reader of `rustls` takes care not to leak a key by its
/// timing, which makes it several times slower.
fn certificates_in(bundle: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    memmem::find_iter(bundle, BEGIN).filter_map(|start| {
        let rest = bundle.get(start + BEGIN.len()..)?;
        let body = rest.get(..memchr::memchr(b'-', rest)?)?;
        let mut digits = Vec::with_capacity(body.len());
        let mut line_start = 0;
        for line_end in memchr::memchr_iter(b'\n', body).chain([body.len()]) {
            digits.extend_from_slice(body.get(line_start..line_end)?.trim_ascii());
            line_start = line_end;
        }
        STANDARD.decode(digits).ok()
    })
}
