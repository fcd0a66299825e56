//! Reads the files on a project's page with their dates, and writes the page again without some of them.
//!
//! An index may give dates only in JSON, so a client that takes only HTML gets a page that is written from that.

use std::collections::BTreeMap;
use std::fmt::Write;

use percent_encoding::percent_decode_str;
use quick_xml::escape::escape;
use serde_json::Value;
use url::Url;

use super::distribution::parse_distribution_name;
use super::html::{Anchor, HtmlPage};
use crate::release::{FilteredPage, Keep, Release, time};

const JSON_PAGE: &str = "application/vnd.pypi.simple.v1+json";
/// Each relative link becomes as long as the URL that it is relative to.
const MAX_BASE_BYTES: usize = 2048;
const UPLOAD_TIME: &str = "upload-time";

pub fn read(body: &[u8], is_json: bool) -> Option<Vec<Release>> {
    let anchors = if is_json {
        json_anchors(&serde_json::from_slice(body).ok()?)?
    } else {
        HtmlPage::read(&mut &*body)?.anchors
    };
    Some(anchors.iter().filter_map(release).collect())
}

/// Links come out absolute, since the page may have come from another URL than the client asked for.
pub fn filter(
    body: &[u8],
    is_json: bool,
    (url, accept): (&Url, &str),
    keep: Keep<'_>,
) -> Option<FilteredPage> {
    let is_kept = |anchor: &Anchor| release(anchor).is_some_and(|release| keep(&release));
    if !is_json {
        let HtmlPage { base, anchors } = HtmlPage::read(&mut &*body)?;
        let base = base.map_or(Ok(url.clone()), |base| url.join(&base)).ok();
        let base = base.filter(|base| base.as_str().len() <= MAX_BASE_BYTES)?;
        return html_page(anchors.into_iter().filter(is_kept), &base);
    }
    let mut page: Value = serde_json::from_slice(body).ok()?;
    if !accept.contains("simple.v1+json") {
        return html_page(json_anchors(&page)?.into_iter().filter(is_kept), url);
    }
    let files = page.get_mut("files")?.as_array_mut()?;
    files.retain(|file| json_anchor(file).is_some_and(|anchor| is_kept(&anchor)));
    let versions = files.iter().filter_map(|file| Some(release(&json_anchor(file)?)?.version));
    let versions = std::collections::BTreeSet::from_iter(versions);
    for link in files.iter_mut().filter_map(|file| file.get_mut("url")) {
        *link = url.join(link.as_str()?).ok()?.as_str().into();
    }
    if let Some(listed) = page.get_mut("versions") {
        *listed = Value::from_iter(versions);
    }
    Some(FilteredPage { media_type: JSON_PAGE, body: page.to_string().into() })
}

fn release(anchor: &Anchor) -> Option<Release> {
    let path = anchor.href.split(['?', '#']).next()?;
    let file = percent_decode_str(path.rsplit('/').next()?).decode_utf8_lossy().into_owned();
    Some(Release {
        version: parse_distribution_name(&file)?.1.to_owned(),
        published: anchor.data.get(UPLOAD_TIME).and_then(|text| time(text)),
        file: Some(file),
        needs: Vec::new(),
    })
}

fn json_anchors(page: &Value) -> Option<Vec<Anchor>> {
    Some(page.get("files")?.as_array()?.iter().filter_map(json_anchor).collect())
}

/// Returns the link that the page in HTML has for a file of the page in JSON.
fn json_anchor(file: &Value) -> Option<Anchor> {
    let hash = |hashes: &Value| Some(format!("sha256={}", hashes.get("sha256")?.as_str()?));
    let mut data = BTreeMap::new();
    for name in ["core-metadata", "dist-info-metadata", "requires-python", UPLOAD_TIME, "yanked"] {
        let value = match file.get(name) {
            Some(Value::String(text)) => text.clone(),
            Some(given @ (Value::Bool(true) | Value::Object(_))) => {
                hash(given).unwrap_or_else(|| "true".to_owned())
            }
            _ => continue,
        };
        data.insert(name.to_owned(), value);
    }
    let link = file.get("url")?.as_str()?;
    let fragment = file.get("hashes").and_then(hash).filter(|_| !link.contains('#'));
    Some(Anchor {
        href: fragment.map_or_else(|| link.to_owned(), |fragment| format!("{link}#{fragment}")),
        text: file.get("filename").and_then(Value::as_str).unwrap_or_default().to_owned(),
        data,
    })
}

fn html_page(anchors: impl Iterator<Item = Anchor>, base: &Url) -> Option<FilteredPage> {
    let mut html = "<!DOCTYPE html>\n<html><body>\n".to_owned();
    for Anchor { href, text, data } in anchors {
        write!(html, "<a href=\"{}\"", escape(base.join(&href).ok()?.as_str())).ok()?;
        for (name, value) in
            data.iter().filter(|(name, _)| name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-'))
        {
            write!(html, " data-{name}=\"{}\"", escape(value)).ok()?;
        }
        writeln!(html, ">{}</a><br>", escape(&text)).ok()?;
    }
    Some(FilteredPage { media_type: "text/html; charset=utf-8", body: (html + "</body></html>\n").into() })
}
