//! Reads AWS's `config` and `credentials` files.
//!
//! They are INI files in which an indented line belongs to the setting above it. Such nested settings are
//! returned as `OUTER.INNER`.

use std::collections::BTreeMap;

/// The settings of one section, by their names in lower case.
pub type AwsSection = BTreeMap<String, String>;

/// A line that AWS's tools would refuse too.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("line {0} is neither a [section] nor NAME = VALUE in one")]
pub struct BadAwsLine(usize);

/// Returns the sections by their titles. In a title such as `profile "my work"`, the quotes are dropped.
pub fn aws_sections(text: &str) -> Result<BTreeMap<String, AwsSection>, BadAwsLine> {
    let mut sections = BTreeMap::<String, AwsSection>::new();
    let mut title = None;
    // This is the last setting that was not nested, with its indentation.
    let mut outer = None::<(String, usize)>;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (number, whole) in (1..).zip(text.split(['\n', '\r'])) {
        let line = whole.trim();
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        } else if let Some((inside, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let words = Vec::from_iter(inside.split_whitespace()).join(" ").replace(['"', '\''], "");
            sections.entry(words.clone()).or_default();
            (title, outer) = (Some(words), None);
            continue;
        }
        let section = title.as_ref().and_then(|title| sections.get_mut(title)).ok_or(BadAwsLine(number))?;
        let indentation = whole.len() - whole.trim_start().len();
        let setting =
            line.split_once(['=', ':']).map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim()));
        match (setting, outer.as_ref().filter(|(_, above)| indentation > *above)) {
            (Some((name, value)), Some((outer, _))) => {
                _ = section.insert(format!("{outer}.{name}"), value.to_owned())
            }
            (Some((name, value)), None) => {
                section.insert(name.clone(), value.to_owned());
                outer = Some((name, indentation));
            }
            // Such a line goes on with the value above, which is never one that we use.
            (None, Some(_)) => {}
            (None, None) => return Err(BadAwsLine(number)),
        }
    }
    Ok(sections)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = "[profile my work]\nregion = eu-west-1\ns3 =\n  addressing_style = path\naws_session_token = a:b==\n";
        let sections = aws_sections(clean).unwrap();
        let work = &sections["profile my work"];
        assert_eq!([&work["s3.addressing_style"], &work["aws_session_token"]], ["path", "a:b=="]);
        let saved = "\u{feff}; mine\r\n[ profile  'my work' ] # x\r\n\tRegion: eu-west-1 \r\n\ts3=\r\n\t\taddressing_style=path\r\n\r\n\tAWS_SESSION_TOKEN=a:b==";
        assert_eq!(aws_sections(saved).unwrap(), sections);
        assert_eq!(aws_sections("\n[a]\nsecret"), Err(BadAwsLine(3)));
        assert_eq!(aws_sections("[a]\nnote = one\n  two").unwrap()["a"].len(), 1);
        assert_eq!(aws_sections("a = b"), Err(BadAwsLine(1)));
    }
}
