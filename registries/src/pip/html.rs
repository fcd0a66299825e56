//! Finds the links in the HTML form of the simple index, as a client's HTML parser does.

use std::collections::BTreeMap;
use std::io::Read;

use html5gum::{StartTag, Token, Tokenizer};

#[derive(Default)]
pub struct HtmlPage {
    /// The URL of the first `<base>`, which the links are relative to.
    pub base: Option<String>,
    pub anchors: Vec<Anchor>,
}

pub struct Anchor {
    pub href: String,
    /// This is the text up to the next tag.
    pub text: String,
    /// These are the attributes whose names start with `data-`, without that.
    pub data: BTreeMap<String, String>,
}

impl HtmlPage {
    /// Returns `None` if the body is cut off or is not UTF-8.
    pub fn read(body: &mut dyn Read) -> Option<Self> {
        let html = std::io::read_to_string(body).ok()?;
        let href = |tag: &StartTag<()>| {
            Some(String::from_utf8_lossy(tag.attributes.get(b"href".as_slice())?).trim().to_owned())
        };
        let mut page = Self::default();
        let mut is_in_anchor = false;
        for Ok(token) in Tokenizer::new(&html) {
            match token {
                Token::StartTag(tag) if tag.name.as_slice() == b"a" => {
                    let anchor = href(&tag).map(|href| Anchor {
                        href,
                        text: String::new(),
                        data: data_attributes(&tag),
                    });
                    is_in_anchor = anchor.is_some();
                    page.anchors.extend(anchor);
                }
                Token::StartTag(tag) if tag.name.as_slice() == b"base" && page.base.is_none() => {
                    page.base = href(&tag);
                }
                Token::String(text) if is_in_anchor && let Some(anchor) = page.anchors.last_mut() => {
                    anchor.text += &String::from_utf8_lossy(&text);
                }
                Token::Error(_) => {}
                _ => is_in_anchor = false,
            }
        }
        Some(page)
    }
}

fn data_attributes(tag: &StartTag<()>) -> BTreeMap<String, String> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    tag.attributes
        .iter()
        .filter_map(|(name, value)| Some((text(name.strip_prefix(b"data-")?), text(value))))
        .collect()
}
