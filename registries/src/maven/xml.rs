//! Reads an XML document into a tree of names and texts, which is all that Maven's files need.
//!
//! Attributes and namespaces are dropped, and no entity but XML's own is expanded. An error never quotes the
//! document.

use quick_xml::events::Event;

use crate::lock::Malformed;

const MAX_DEPTH: usize = 64;
const MAX_ELEMENTS: usize = 1 << 18;

/// An element, with the elements inside it.
#[derive(Debug, Default)]
pub struct Element {
    pub name: String,
    text: String,
    pub children: Vec<Element>,
}

impl Element {
    /// Reads a document whose outermost element is called `root`.
    pub fn parse(text: &str, root: &str) -> Result<Self, Malformed> {
        let mut reader = quick_xml::Reader::from_str(text);
        reader.config_mut().expand_empty_elements = true;
        let mut open = Vec::<Self>::new();
        let mut count = 0;
        loop {
            let event = reader.read_event();
            let event = event
                .map_err(|_| Malformed(format!("it is not XML, at byte {}", reader.error_position())))?;
            let mut add_text = |text: &str| {
                if let Some(element) = open.last_mut() {
                    element.text += text;
                }
            };
            match event {
                Event::Text(text) => add_text(&text),
                Event::CData(text) => add_text(&text),
                Event::GeneralRef(name) => {
                    add_text(&quick_xml::escape::unescape(&format!("&{};", &*name)).unwrap_or_default());
                }
                Event::Start(start) => {
                    let name = start.local_name().into_inner().to_owned();
                    count += 1;
                    if open.is_empty() && name != root {
                        break;
                    } else if open.len() == MAX_DEPTH || count > MAX_ELEMENTS {
                        return Err(Malformed(
                            "it has too many elements, or they nest too deeply".to_owned(),
                        ));
                    }
                    open.push(Self { name, ..Self::default() });
                }
                Event::End(_) => match (open.pop(), open.last_mut()) {
                    (Some(element), Some(parent)) => parent.children.push(element),
                    (Some(element), None) => return Ok(element),
                    (None, _) => break,
                },
                Event::Eof if open.is_empty() => break,
                Event::Eof => return Err(Malformed("it is cut short".to_owned())),
                Event::Empty(_) | Event::Comment(_) | Event::Decl(_) | Event::PI(_) | Event::DocType(_) => {}
            }
        }
        Err(Malformed(format!("it is not XML that starts with <{root}>")))
    }

    pub fn text(&self) -> &str {
        self.text.trim()
    }

    /// Returns the text with the white space around it.
    pub fn whole_text(&self) -> &str {
        &self.text
    }

    /// Returns the elements at the end of a path of names.
    pub fn all(&self, path: &[&str]) -> Vec<&Self> {
        path.iter().fold(vec![self], |found, name| {
            found.into_iter().flat_map(|one| &one.children).filter(|child| child.name == *name).collect()
        })
    }

    /// Returns the text of the first element at the end of a path, unless it is empty.
    pub fn text_at(&self, path: &[&str]) -> Option<&str> {
        self.all(path).first().map(|element| element.text()).filter(|text| !text.is_empty())
    }
}
