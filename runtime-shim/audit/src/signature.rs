//! Signs some of a run's records, and reads those signatures.
//!
//! A record names the hash of the one before it, so its signature covers the whole run up to there. The key and
//! the signature are the last two fields before the hash.

use std::time::{Duration, Instant};

use data_encoding::HEXLOWER;

use crate::key::{PublicKey, SigningKey};

/// What is signed starts with this, so that the signature is good for nothing but a record.
const CONTEXT: &[u8] = b"aee audit record 1\n";
const KEY_FIELD: &str = "key";
const KEY_DIGITS: usize = 64;
const SIGNATURE_FIELD: &str = "signature";
const SIGNATURE_DIGITS: usize = 128;
/// Among ordinary records, only the first after this long is signed, so that a busy run hardly pays for it.
const SIGN_EVERY: Duration = Duration::from_secs(1);

pub struct Signer {
    key: SigningKey,
    /// When the last signed record was written. With `None`, the next one is signed.
    last_signed: Option<Instant>,
    signs_every_record: bool,
}

impl Signer {
    pub fn new(key: SigningKey) -> Self {
        Self { key, last_signed: None, signs_every_record: false }
    }

    pub fn sign_next_record(&mut self) {
        self.last_signed = None;
    }

    pub fn sign_every_record(&mut self) {
        self.signs_every_record = true;
    }

    /// Adds the key and the signature to a record that lacks its closing braces, if they are due.
    pub fn sign_if_due(&mut self, record: &mut Vec<u8>, now: Instant) {
        if !self.signs_every_record && self.last_signed.is_some_and(|last| now - last < SIGN_EVERY) {
            return;
        }
        self.last_signed = Some(now);
        record.extend(format!(r#","{KEY_FIELD}":"{}""#, self.key.public).bytes());
        let signature = self.key.pair.sign(&[CONTEXT, record.trim_ascii_start()].concat());
        record.extend(format!(r#","{SIGNATURE_FIELD}":"{}""#, HEXLOWER.encode(signature.as_ref())).bytes());
    }
}

/// Returns the key that has signed a record, given the bytes that its hash covers. It is `None` if the record has
/// no signature, or a wrong one.
pub fn signer_of(record: &[u8]) -> Option<PublicKey> {
    let (signed, signature) = split_last_field(record, SIGNATURE_FIELD, SIGNATURE_DIGITS)?;
    let key = PublicKey::from_digits(split_last_field(signed, KEY_FIELD, KEY_DIGITS)?.1)?;
    key.has_signed(&[CONTEXT, signed].concat(), &HEXLOWER.decode(signature).ok()?).then_some(key)
}

/// Returns what is before a last field of this name and length, and the field's value.
fn split_last_field<'a>(record: &'a [u8], name: &str, length: usize) -> Option<(&'a [u8], &'a [u8])> {
    let rest = record.strip_suffix(b"\"")?;
    let (before, value) = rest.split_at_checked(rest.len().checked_sub(length)?)?;
    Some((before.strip_suffix(format!(r#","{name}":""#).as_bytes())?, value))
}

#[cfg(test)]
mod tests {
    use ring::rand::SystemRandom;
    use ring::signature::Ed25519KeyPair;

    use super::*;

    fn signer() -> Signer {
        let document = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).unwrap();
        Signer::new(SigningKey::from_pkcs8(document.as_ref()).unwrap())
    }

    #[test]
    fn a_change_to_any_byte_spoils_the_signature() {
        let (mut signer, mut record) = (signer(), br#"{"a":{"b":1"#.to_vec());
        signer.sign_if_due(&mut record, Instant::now());
        assert_eq!(signer_of(&record), Some(signer.key.public));
        for position in 0..record.len() {
            let mut changed = record.clone();
            *changed.get_mut(position).unwrap() ^= 1;
            assert_eq!(signer_of(&changed), None, "{position}");
        }
    }

    #[test]
    fn one_record_a_second_is_signed_unless_more_are_asked_for() {
        let (mut signer, start) = (signer(), Instant::now());
        let is_signed = |signer: &mut Signer, millis| {
            let mut record = Vec::new();
            signer.sign_if_due(&mut record, start + Duration::from_millis(millis));
            !record.is_empty()
        };
        assert_eq!([0, 999, 1000, 1001].map(|at| is_signed(&mut signer, at)), [true, false, true, false]);
        signer.sign_next_record();
        assert_eq!([1002, 1003].map(|at| is_signed(&mut signer, at)), [true, false]);
        signer.sign_every_record();
        assert_eq!([1004, 1005].map(|at| is_signed(&mut signer, at)), [true, true]);
    }
}
