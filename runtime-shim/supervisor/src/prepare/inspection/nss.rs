//! Writes a certificate database for NSS, and the list of modules that has NSS open it.
//!
//! The database is an SQLite table with a row for each PKCS #11 object, and a column for each attribute.

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;
use webpki::EndEntityCert;

use super::sqlite::{Field, Table};

pub const DATABASE_FILE: &str = "cert9.db";

// These are attributes, by their numbers in PKCS #11 and in NSS's extension of it.
const CKA_CLASS: u32 = 0x0;
const CKA_TOKEN: u32 = 0x1;
const CKA_PRIVATE: u32 = 0x2;
const CKA_LABEL: u32 = 0x3;
const CKA_VALUE: u32 = 0x11;
const CKA_CERTIFICATE_TYPE: u32 = 0x80;
const CKA_ISSUER: u32 = 0x81;
const CKA_SERIAL_NUMBER: u32 = 0x82;
const CKA_SUBJECT: u32 = 0x101;
const CKA_TRUST_SERVER_AUTH: u32 = 0xce53_6358;
const CKA_TRUST_CLIENT_AUTH: u32 = 0xce53_6359;
const CKA_TRUST_CODE_SIGNING: u32 = 0xce53_635a;
const CKA_TRUST_EMAIL_PROTECTION: u32 = 0xce53_635b;
const CKA_TRUST_STEP_UP_APPROVED: u32 = 0xce53_6360;
const CKA_CERT_SHA1_HASH: u32 = 0xce53_63b4;
const COLUMNS: [u32; 15] = [
    CKA_CLASS,
    CKA_TOKEN,
    CKA_PRIVATE,
    CKA_LABEL,
    CKA_VALUE,
    CKA_CERTIFICATE_TYPE,
    CKA_ISSUER,
    CKA_SERIAL_NUMBER,
    CKA_SUBJECT,
    CKA_TRUST_SERVER_AUTH,
    CKA_TRUST_CLIENT_AUTH,
    CKA_TRUST_CODE_SIGNING,
    CKA_TRUST_EMAIL_PROTECTION,
    CKA_TRUST_STEP_UP_APPROVED,
    CKA_CERT_SHA1_HASH,
];

// These are values of attributes, as the database stores them.
const CKO_CERTIFICATE: &[u8] = &1u32.to_be_bytes();
const CKO_NSS_TRUST: &[u8] = &0xce53_4353u32.to_be_bytes();
const CKC_X_509: &[u8] = &0u32.to_be_bytes();
const CKT_NSS_TRUSTED_DELEGATOR: &[u8] = &0xce53_4352u32.to_be_bytes();
const CKT_NSS_MUST_VERIFY_TRUST: &[u8] = &0xce53_4353u32.to_be_bytes();
const CK_TRUE: &[u8] = &[1];
const CK_FALSE: &[u8] = &[0];

const DER_INTEGER: u8 = 0x02;
const DER_SEQUENCE: u8 = 0x30;
const DER_LONG_LENGTH: u8 = 0x80;

/// Returns a `pkcs11.txt` that adds the database in `directory` as a read-only token. NSS supplies the entry for
/// the database that this file is in.
pub fn modules(directory: &str) -> String {
    format!(
        "library=libsoftokn3.so\nname=aee\nparameters=configdir='sql:{directory}' dbTokenDescription='aee' flags=readOnly,noKeyDB\n\n"
    )
}

/// Returns a database in which `certificates` may issue those of servers. It holds the first few dozen.
pub fn database(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    let columns = COLUMNS.map(|attribute| format!("a{attribute:x}"));
    let mut table = Table::new("nssPublic", &format!("id, {}", columns.join(", ")));
    for (number, certificate) in certificates.iter().enumerate() {
        let Ok(parsed) = EndEntityCert::try_from(certificate) else { continue };
        let issuer = der(DER_SEQUENCE, parsed.issuer());
        let subject = der(DER_SEQUENCE, parsed.subject());
        let serial = der(DER_INTEGER, parsed.serial());
        let label = format!("aee-{number}");
        let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, certificate);
        let shared = [
            (CKA_TOKEN, CK_TRUE),
            (CKA_PRIVATE, CK_FALSE),
            (CKA_LABEL, label.as_bytes()),
            (CKA_ISSUER, &issuer),
            (CKA_SERIAL_NUMBER, &serial),
        ];
        let own = [
            (CKA_CLASS, CKO_CERTIFICATE),
            (CKA_CERTIFICATE_TYPE, CKC_X_509),
            (CKA_SUBJECT, &subject),
            (CKA_VALUE, certificate),
        ];
        let trust = [
            (CKA_CLASS, CKO_NSS_TRUST),
            (CKA_CERT_SHA1_HASH, hash.as_ref()),
            (CKA_TRUST_SERVER_AUTH, CKT_NSS_TRUSTED_DELEGATOR),
            (CKA_TRUST_CLIENT_AUTH, CKT_NSS_MUST_VERIFY_TRUST),
            (CKA_TRUST_CODE_SIGNING, CKT_NSS_MUST_VERIFY_TRUST),
            (CKA_TRUST_EMAIL_PROTECTION, CKT_NSS_MUST_VERIFY_TRUST),
            (CKA_TRUST_STEP_UP_APPROVED, CK_FALSE),
        ];
        if !(add_object(&mut table, &[&shared[..], &own].concat())
            && add_object(&mut table, &[&shared[..], &trust].concat()))
        {
            break;
        }
    }
    table.into_file()
}

/// Returns false if the table is full.
fn add_object(table: &mut Table, attributes: &[(u32, &[u8])]) -> bool {
    let field = |column| {
        attributes.iter().find(|(own, _)| *own == column).map_or(Field::Null, |(_, value)| Field::Blob(value))
    };
    table.insert(&[&[Field::Integer(table.next_row_id())][..], &COLUMNS.map(field)].concat())
}

/// Puts the tag and the length before `contents` again.
fn der(tag: u8, contents: &[u8]) -> Vec<u8> {
    let length = Vec::from_iter(contents.len().to_be_bytes().into_iter().skip_while(|byte| *byte == 0));
    match u8::try_from(contents.len()) {
        Ok(short @ ..DER_LONG_LENGTH) => [&[tag, short], contents].concat(),
        _ => [&[tag, DER_LONG_LENGTH | length.len() as u8], &length[..], contents].concat(),
    }
}
