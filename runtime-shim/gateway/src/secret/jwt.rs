//! Reads the claims of a token that is a JWT. Nothing is verified, since the token is the user's own.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;

/// Returns when a token expires, if it is a JWT that says so.
pub fn expiry(token: &str) -> Option<Timestamp> {
    let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: serde_json::Value = serde_json::from_slice(&claims).ok()?;
    Timestamp::from_second(claims.get("exp")?.as_f64()? as i64).ok()
}

/// Returns a token that has the same claims and no valid signature, so that no server accepts it.
pub fn without_signature(token: &str) -> String {
    match token.split('.').collect::<Vec<_>>()[..] {
        [header, claims, _] => {
            format!("{header}.{claims}.{}", URL_SAFE_NO_PAD.encode(aee_settings::WITHHELD))
        }
        _ => aee_settings::WITHHELD.to_owned(),
    }
}
