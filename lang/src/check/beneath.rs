//! A URL that stops requests covers what is beneath it, as a directory does, unless its path has a wildcard.
//!
//! The patterns are written out here, so that no backend has to know the rule.

use std::collections::{HashMap, HashSet};

use crate::policy::{Effect, Kind, Rule};
use crate::targets::Targets;
use crate::url::Url;
use crate::web::{Service, Web};

/// Extends the targets of a `deny` or an `ask`, and the exceptions of an `allow`.
pub fn extend(rule: &mut Rule) {
    let Kind::Web(web) = &mut rule.kind else { return };
    let Web { service, urls: Targets { list, except }, beneath, .. } = &mut **web;
    let service = *service;
    let stops = rule.effect == Effect::Deny || rule.asks;
    // `URL except URL/*/**` is the page alone. As a pattern, that exception would also spare it with a final slash.
    let mut pages = HashSet::new();
    if stops && !except.is_empty() {
        let inner: HashMap<_, _> = list.iter().map(|url| (url.descendants(), url)).collect();
        pages.extend(except.iter().filter_map(|url| inner.get(url).copied().cloned()));
        if pages.len() == list.len() && pages.iter().all(|page| page.subtree().is_some()) {
            except.retain(|url| !inner.contains_key(url));
        }
    }
    if rule.effect == Effect::Allow {
        // An exception that would leave nothing of what it stands above can only mean that one page.
        let targets: HashSet<_> = list.iter().filter(|_| !except.is_empty()).collect();
        let is_meant =
            |subtree: &Url| !targets.contains(subtree) && !list.iter().all(|target| subtree.covers(target));
        *except = except.iter().flat_map(|url| patterns(url, service, is_meant)).collect();
    }
    if rule.asks && service != Service::Http {
        // There is nothing to grant beneath a repository or a server, and a ceiling would count it as more.
        *beneath = list.iter().filter(|url| !pages.contains(*url)).filter_map(Url::subtree).collect();
    } else if stops {
        *list = list.iter().flat_map(|url| patterns(url, service, |_| !pages.contains(url))).collect();
    }
}

/// The patterns for `url` and what is beneath it, or `url` alone where its subtree is not wanted.
pub fn patterns(url: &Url, service: Service, is_wanted: impl Fn(&Url) -> bool) -> Vec<Url> {
    match url.subtree().filter(is_wanted) {
        Some(subtree) if service == Service::Http => vec![subtree],
        // The other services learn where an API starts from the URL as it was written.
        subtree => [url.clone()].into_iter().chain(subtree).collect(),
    }
}
