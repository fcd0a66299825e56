//! Notices a secret's placeholder in the messages that a WebSocket's client sends.
//!
//! The message passes unchanged. A secret is never put there, where a server might store or show it. Nor is the
//! message refused, since it may only quote the placeholder, as a conversation with a model can.

use base64::Engine;
use memchr::memmem::Finder;

use super::frames::ClientFrames;
use crate::secret::placeholder;

/// Base64 encodes groups of this many bytes, so a text has as many encodings as there are places to start at.
const BASE64_GROUP_BYTES: usize = 3;

/// Searches the payloads of one client's frames as one text.
pub struct PlaceholderWatch {
    frames: ClientFrames,
    /// The secrets that have not been found yet, each with the forms of its placeholder.
    unseen: Vec<(String, Vec<Finder<'static>>)>,
    /// The end of the text so far, in which a placeholder may have started.
    tail: Vec<u8>,
}

impl PlaceholderWatch {
    pub fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        let unseen = secrets.map(|name| (name.to_owned(), forms(placeholder(name).as_bytes()))).collect();
        Self { frames: ClientFrames::default(), unseen, tail: Vec::new() }
    }

    /// Returns the names of the secrets whose placeholders `bytes` completes for the first time.
    pub fn read(&mut self, bytes: &[u8]) -> Vec<String> {
        let Some(longest) =
            self.unseen.iter().flat_map(|(_, forms)| forms).map(|form| form.needle().len()).max()
        else {
            return Vec::new();
        };
        self.frames.read(bytes, &mut self.tail);
        let found =
            self.unseen.extract_if(.., |(_, forms)| forms.iter().any(|form| form.find(&self.tail).is_some()));
        let names = found.map(|(name, _)| name).collect();
        self.tail.drain(..self.tail.len().saturating_sub(longest));
        names
    }
}

/// Returns the placeholder, and what Base64 makes of it wherever it starts, as in a Basic pair.
fn forms(placeholder: &[u8]) -> Vec<Finder<'static>> {
    let encoded = (0..BASE64_GROUP_BYTES).filter_map(|start| placeholder.get(start..)).map(|rest| {
        let (groups, _) = rest.as_chunks::<BASE64_GROUP_BYTES>();
        base64::engine::general_purpose::STANDARD.encode(groups.as_flattened()).into_bytes()
    });
    encoded.chain([placeholder.to_vec()]).map(|form| Finder::new(&form).into_owned()).collect()
}

/// Returns the notice for the user.
pub fn notice(secret: &str, site: &impl std::fmt::Display) -> String {
    format!(
        "the placeholder of the secret `{secret}` went unchanged in a WebSocket message to {site}, since a secret is never \
         put where a server might store or show it; to log in, have the client send it in the handshake, in a header or \
         the query, under a rule with `with {secret}`; if the server takes it only in a message, drop the `secret` and \
         pass the real value with `allow env`"
    )
}

/// Returns the note for the client, which has to fit in a close frame.
pub fn closing_note(secret: &str) -> String {
    format!("aee: secret `{secret}` stays a placeholder in messages; send it in a handshake header")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_placeholder_is_found_once_in_any_form_however_it_is_cut() {
        let basic =
            |user| base64::engine::general_purpose::STANDARD.encode(format!("{user}:{}", placeholder("b")));
        for text in [placeholder("b"), basic("u"), basic("us"), basic("use")] {
            let mut watch = PlaceholderWatch::new(["a", "b"].into_iter());
            let found = text.repeat(2).into_bytes().into_iter().flat_map(|byte| watch.read(&[0, 1, byte]));
            assert_eq!(Vec::from_iter(found), ["b"], "{text}");
        }
    }
}
