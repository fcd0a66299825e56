//! Masks secrets in replies, in each encoding that an echo could give them and however the reply is cut up.
//!
//! A mask is as long as what it covers, so lengths and framing stay true. The search skips line breaks and
//! backslashes, which finds wrapped Base64 and JSON's escapes.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use http::header::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// The mask is valid in Base64 too, so that what is around it still decodes.
const MASK: u8 = b'x';
/// A shorter start of a secret is not held back for what follows: most pieces of a stream end in one by
/// chance.
const MIN_HELD: usize = 4;
/// The most bytes that are held back, with the line breaks and framing behind the start of a secret.
const MAX_HELD_BYTES: usize = 1 << 20;
/// A shorter derived form would match by chance.
const MIN_FORM_BYTES: usize = 7;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Every form of the secrets that replies are searched for.
pub struct Needles {
    forms: Vec<Vec<u8>>,
    automaton: AhoCorasick,
}

impl Needles {
    pub fn new(secrets: impl Iterator<Item = String>) -> Result<Self, BuildError> {
        let mut forms: Vec<_> = secrets
            .flat_map(|secret| forms(&secret))
            .map(|form| SearchText::strip(form.as_bytes()))
            .collect();
        forms.retain(|form| !form.is_empty());
        forms.sort();
        forms.dedup();
        Ok(Self {
            automaton: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&forms)?,
            forms,
        })
    }

    /// Masks text that is complete. Returns whether it held a secret.
    pub fn mask(&self, bytes: &mut [u8]) -> bool {
        let mut text = SearchText::default();
        text.add(bytes, 0);
        text.mask(self, bytes)
    }

    /// Masks the headers' values, and removes each header whose name holds a secret.
    pub fn mask_headers(&self, headers: &mut HeaderMap) {
        let named: Vec<_> =
            headers.keys().filter(|name| self.automaton.is_match(name.as_str())).cloned().collect();
        for name in named {
            headers.remove(name);
        }
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            if self.mask(&mut bytes) {
                *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
            }
        }
    }

    /// Returns the length of the longest suffix of `text` that could grow into a form of a secret.
    ///
    /// The sandbox can see what is held back. So only a form's first few bytes are compared, or a server that
    /// echoes would give up the secret one guessed character at a time.
    fn partial_match_len(&self, text: &[u8]) -> usize {
        let longest = |form: &Vec<u8>| {
            let tail = text.get(text.len().saturating_sub(form.len() - 1)..)?;
            let fits =
                |byte: &u8| byte.is_ascii_alphanumeric() || b"%+-./=_~".contains(byte) || form.contains(byte);
            let ends = memchr::memchr_iter(*form.first()?, tail).filter_map(|start| tail.get(start..));
            let opens = |end: &&[u8]| end.iter().zip(form).take(MIN_HELD).all(|(own, wanted)| own == wanted);
            ends.filter(opens).find(|end| end.iter().all(fits)).map(<[u8]>::len)
        };
        self.forms.iter().filter_map(longest).max().unwrap_or(0)
    }
}

/// Returns the secret, and the encodings in which a server might echo it.
fn forms(secret: &str) -> Vec<String> {
    let hex: String = secret.bytes().map(|byte| format!("{byte:02x}")).collect();
    let escaped = [RESERVED, NON_ALPHANUMERIC].map(|set| utf8_percent_encode(secret, set).to_string());
    let mut derived =
        vec![secret.to_ascii_lowercase(), secret.to_ascii_uppercase(), hex.to_ascii_uppercase(), hex];
    derived.extend(
        escaped.iter().flat_map(|form| [form.clone(), form.to_ascii_lowercase(), form.replace("%20", "+")]),
    );
    derived.extend(secret.split_once(':').map(|(_, password)| password.to_owned()));
    // Basic authentication is Base64 already, so its echo in Base64 is that twice.
    let encoded: Vec<_> = in_base64(secret).collect();
    derived.extend(
        encoded
            .iter()
            .flat_map(|form| in_base64(form))
            .chain(escaped.iter().flat_map(|form| in_base64(form)))
            .collect::<Vec<_>>(),
    );
    derived.extend(
        encoded.iter().map(|form| utf8_percent_encode(form, RESERVED).to_string()).collect::<Vec<_>>(),
    );
    derived
        .into_iter()
        .chain(encoded)
        .filter(|form| form.len() >= MIN_FORM_BYTES)
        .chain([secret.to_owned()])
        .collect()
}

/// Returns the Base64 characters that depend on `text` alone, at each of its three possible offsets.
fn in_base64(text: &str) -> impl Iterator<Item = String> {
    let shifted = move |(offset, engine): (usize, &base64::engine::GeneralPurpose)| {
        let encoded = engine.encode([&vec![0; offset], text.as_bytes()].concat());
        encoded.get((offset * 8).div_ceil(6)..(offset + text.len()) * 8 / 6).map(str::to_owned)
    };
    (0..3).flat_map(|offset| [(offset, &STANDARD_NO_PAD), (offset, &URL_SAFE_NO_PAD)]).filter_map(shifted)
}

/// Raw bytes without their line breaks and backslashes, with a map back to their raw positions.
#[derive(Default)]
struct SearchText {
    bytes: Vec<u8>,
    /// Where each unbroken run starts, in `bytes` and in the raw bytes. Anything before the first run has
    /// been released from the raw bytes.
    runs: Vec<(usize, usize)>,
    after_backslash: bool,
}

impl SearchText {
    fn strip(raw: &[u8]) -> Vec<u8> {
        let mut text = Self::default();
        text.add(raw, 0);
        text.bytes
    }

    /// Appends `raw`, which lies at `offset` in the raw bytes.
    fn add(&mut self, raw: &[u8], offset: usize) {
        let mut start = 0;
        for end in memchr::memchr3_iter(b'\n', b'\r', b'\\', raw).chain([raw.len()]) {
            let escaped = self.after_backslash && start < end && matches!(raw.get(start), Some(b'n' | b'r'));
            let from = start + usize::from(escaped);
            if from < end {
                self.runs.push((self.bytes.len(), offset + from));
                self.bytes.extend_from_slice(raw.get(from..end).unwrap_or_default());
            }
            self.after_backslash =
                raw.get(end).map_or(self.after_backslash && start == end, |mark| *mark == b'\\');
            start = end + 1;
        }
    }

    fn raw_position(&self, at: usize) -> Option<usize> {
        let (start, raw) =
            self.runs.get(self.runs.partition_point(|(start, _)| *start <= at).checked_sub(1)?)?;
        Some(raw + at - start)
    }

    fn mask(&self, needles: &Needles, raw: &mut [u8]) -> bool {
        let mut any = false;
        for at in needles.automaton.find_iter(&self.bytes).flat_map(|found| found.range()) {
            if let Some(byte) = self.raw_position(at).and_then(|position| raw.get_mut(position)) {
                *byte = MASK;
                any = true;
            }
        }
        any
    }
}

/// Masks a stream. It holds back only what may be the start of a secret.
pub struct Scrubber {
    needles: Arc<Needles>,
    raw: Vec<u8>,
    text: SearchText,
}

impl Scrubber {
    pub fn new(needles: Arc<Needles>) -> Self {
        Self { needles, raw: Vec::new(), text: SearchText::default() }
    }

    pub fn needles(&self) -> &Needles {
        &self.needles
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.text.add(bytes, self.raw.len());
        self.push_framing(bytes);
    }

    /// Adds bytes that pass in their place but are not searched, so that they do not interrupt a secret.
    pub fn push_framing(&mut self, bytes: &[u8]) {
        self.raw.extend_from_slice(bytes);
    }

    /// Returns the bytes that may be passed on, and whether anything was masked. With `last`, none are held
    /// back.
    pub fn release(&mut self, last: bool) -> (Vec<u8>, bool) {
        let Self { needles, raw, text } = self;
        let found = text.mask(needles, raw);
        let partial_match_len = if last { 0 } else { needles.partial_match_len(&text.bytes) };
        let start = text.bytes.len() - partial_match_len;
        let positions: Vec<_> = (start..text.bytes.len()).map(|at| text.raw_position(at)).collect();
        let waits = |held: &usize| partial_match_len >= MIN_HELD && raw.len() - held <= MAX_HELD_BYTES;
        let held = positions.iter().flatten().next().copied().filter(waits).unwrap_or(raw.len());
        text.bytes.drain(..start);
        text.runs = positions
            .into_iter()
            .enumerate()
            .filter_map(|(at, position)| Some((at, position?.checked_sub(held)?)))
            .collect();
        let kept = raw.split_off(held);
        (std::mem::replace(raw, kept), found)
    }
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::STANDARD;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const SECRET: &str = "ghp_Zq7/Kd+2mW9xT4vB8nL1cR6";
    static NEEDLES: std::sync::LazyLock<Arc<Needles>> =
        std::sync::LazyLock::new(|| Arc::new(Needles::new([SECRET.to_owned()].into_iter()).unwrap()));

    fn scrub(reply: &str, cuts: &[usize]) -> String {
        let mut scrubber = Scrubber::new(Arc::clone(&NEEDLES));
        let mut rest = reply.as_bytes();
        let mut out = Vec::new();
        for cut in cuts.iter().cycle().take(reply.len()) {
            let (piece, after) = rest.split_at(rest.len().min(*cut));
            scrubber.push(piece);
            out.extend(scrubber.release(false).0);
            rest = after;
        }
        out.extend(scrubber.release(true).0);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_right_guess_is_held_back_like_a_wrong_one() {
        let released = |guess: &str| {
            let mut scrubber = Scrubber::new(Arc::clone(&NEEDLES));
            scrubber.push(format!("a {guess}").as_bytes());
            let first = scrubber.release(false).0.len();
            scrubber.push(&[b'\n'; 2 * MAX_HELD_BYTES]);
            (first, scrubber.release(false).0.starts_with(guess.as_bytes()))
        };
        assert_eq!(["ghp_Zq7", "ghp_Zq8", "ghp_Aq7"].map(released), [(2, true); 3]);
    }

    proptest! {
        #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_secret_is_masked_in_every_form_however_the_reply_is_cut(
            before in "[a-z ]{0,7}", cuts in proptest::collection::vec(1..40usize, 1..5), width in 5..30usize,
        ) {
            let reply = format!("{before}{SECRET} after");
            let masked = scrub(&reply, &cuts);
            prop_assert!(masked.starts_with(&before) && masked.ends_with(&format!("{} after", "x".repeat(SECRET.len() - 3))), "{masked}");
            prop_assert!(!scrub(&reply.replace('/', "\\/"), &cuts).contains("mW9x"));

            let twice = STANDARD.encode(STANDARD.encode(&reply));
            for (encoded, layers, line_end) in [(STANDARD.encode(&reply), 1, "\r\n"), (twice, 2, "\\n")] {
                let lines: Vec<_> = encoded.as_bytes().chunks(width).map(|line| String::from_utf8_lossy(line)).collect();
                let masked = scrub(&lines.join(line_end), &cuts).replace(line_end, "");
                prop_assert_eq!(masked.len(), encoded.len());
                prop_assert!(masked.contains(&"x".repeat((SECRET.len() - 6) * 4 * layers / (2 + layers))), "{masked}");
            }
        }

        #[test]
        fn other_text_passes_unchanged(reply in "[ghp_Zq7\\\\nr\n\r]{0,80}", cuts in proptest::collection::vec(1..9usize, 1..5)) {
            prop_assert_eq!(scrub(&reply, &cuts), reply);
        }
    }
}
