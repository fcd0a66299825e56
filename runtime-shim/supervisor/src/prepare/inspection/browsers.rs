//! Makes browsers trust the run's CA. They read neither the system's bundle nor a variable that names one.
//!
//! Chromium reads managed policies and the NSS database in the home, and its headless shell only the latter.
//! Firefox has policies of its own. Nothing is made or changed in a directory of the host's.

use std::path::{Path, PathBuf};

use aee_files::{Controls, Supplied};
use base64::Engine;
use rustls::pki_types::CertificateDer;
use serde_json::json;

use super::{Environment, nss, trust};

/// These are for Chromium, Google Chrome, and Chrome for Testing, which Playwright and Puppeteer download.
const CHROMIUM_POLICIES: [&str; 3] = [
    "/etc/chromium/policies/managed/aee.json",
    "/etc/opt/chrome/policies/managed/aee.json",
    "/etc/opt/chrome_for_testing/policies/managed/aee.json",
];
/// The directory of the database that holds the run's CA.
const NSS_DATABASE: &str = "/dev/aee/nssdb";
/// The list of modules of the NSS database in the home. Chromium prefers this database if it exists.
const NSS_MODULES: &str = ".pki/nssdb/pkcs11.txt";
const NSS_MODULES_OTHERWISE: &str = ".local/share/pki/nssdb/pkcs11.txt";
const FIREFOX_POLICIES: &str = "/etc/firefox/policies/policies.json";
/// Playwright's Firefox reads policies only from the file that this variable names.
const PLAYWRIGHT_VARIABLE: &str = "PLAYWRIGHT_FIREFOX_POLICIES_JSON";
const PLAYWRIGHT_POLICIES: &str = "/dev/aee/firefox-policies.json";
/// Firefox installs one certificate from a file.
const AUTHORITY: &str = "/dev/aee/ca.der";

pub fn offer_chromium_policies(certificates: &[CertificateDer<'_>], controls: &mut Controls) {
    let encoded = certificates.iter().map(|one| base64::engine::general_purpose::STANDARD.encode(one));
    let policies = json!({ "CACertificates": Vec::from_iter(encoded) }).to_string();
    controls.offered.extend(CHROMIUM_POLICIES.map(|path| (path.into(), policies.clone().into())));
}

/// Adds a read-only database beside the one in the home, which stays the sandbox's or the user's own.
pub fn supply_nss_database(certificates: &[CertificateDer<'_>], home: &Path, controls: &mut Controls) {
    let home = aee_files::resolve(home).path;
    let modules = nss::modules(NSS_DATABASE).into_bytes();
    let on_host = trust::existing_files([NSS_MODULES, NSS_MODULES_OTHERWISE].map(|path| home.join(path)));
    // A sandbox may have left a link there, to have another file covered in the next run.
    let is_list = |path: &PathBuf| path.file_name() == Path::new(NSS_MODULES).file_name();
    controls.supplied.extend(on_host.into_iter().filter(is_list).map(|path| Supplied {
        path,
        bytes: modules.clone().into(),
        stand_in: true,
    }));
    controls.offered.push((home.join(NSS_MODULES), modules));
    supply(controls, Path::new(NSS_DATABASE).join(nss::DATABASE_FILE), nss::database(certificates));
}

pub fn supply_firefox_policies(
    authority: &CertificateDer<'_>,
    environment: &mut Environment,
    controls: &mut Controls,
) {
    let policies =
        json!({ "policies": { "Certificates": { "Install": [AUTHORITY] } } }).to_string().into_bytes();
    controls.offered.push((FIREFOX_POLICIES.into(), policies.clone()));
    supply(controls, PLAYWRIGHT_POLICIES.into(), policies);
    supply(controls, AUTHORITY.into(), authority.to_vec());
    environment.entry(PLAYWRIGHT_VARIABLE.into()).or_insert_with(|| PLAYWRIGHT_POLICIES.into());
}

fn supply(controls: &mut Controls, path: PathBuf, bytes: Vec<u8>) {
    controls.supplied.push(Supplied { path, bytes: bytes.into(), stand_in: false });
}
