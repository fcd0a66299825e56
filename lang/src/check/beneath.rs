//! Extends the URLs that stop requests to what is beneath them.
//!
//! Such a URL covers its subtree, as a directory does, unless its path has a wildcard. The extra patterns are
//! written into the rule here, so that no backend has to know of this.

use std::collections::{HashMap, HashSet};

use crate::policy::{Effect, Kind, Rule};
use crate::targets::Targets;
use crate::url::Url;
use crate::web::{Service, Web};

/// Extends the targets of a `deny` or an `ask`, and the exceptions of an `allow`.
pub fn extend(rule: &mut Rule) {
    let Kind::Web(web) = &mut rule.kind else { return };
    let Web { service, urls: Targets { list, except }, beneath, names, .. } = &mut **web;
    let service = *service;
    let stops = rule.effect == Effect::Deny || rule.asks;
    if let (Service::S3, Some(objects)) = (service, names) {
        let excepted = objects.except.iter_mut().filter(|_| rule.effect == Effect::Allow);
        for name in objects.list.iter_mut().filter(|_| stops).chain(excepted) {
            if name.0.iter().all(|segment| segment.literal().is_some()) {
                *name = super::s3::with_contents(name.clone());
            }
        }
    }
    // `URL except URL/*/**` means that one page alone. The exception is dropped where possible, because as a
    // pattern it would also spare the page when it is requested with a final slash.
    let mut pages = HashSet::new();
    if stops && !except.is_empty() {
        let inner: HashMap<_, _> = list.iter().map(|url| (url.descendants(), url)).collect();
        pages.extend(except.iter().filter_map(|url| inner.get(url).copied().cloned()));
        if pages.len() == list.len() && pages.iter().all(|page| page.subtree().is_some()) {
            except.retain(|url| !inner.contains_key(url));
        }
    }
    if rule.effect == Effect::Allow {
        // An exception whose subtree would cancel a target can only have been meant as that one page.
        let targets: HashSet<_> = list.iter().filter(|_| !except.is_empty()).collect();
        let is_meant =
            |subtree: &Url| !targets.contains(subtree) && !list.iter().all(|target| subtree.covers(target));
        *except = except.iter().flat_map(|url| patterns(url, service, is_meant)).collect();
    }
    if rule.asks && service != Service::Http {
        // There is nothing to grant beneath a repository or a server, and a `--within` ceiling would count
        // the subtree as a wider grant.
        *beneath = list.iter().filter(|url| !pages.contains(*url)).filter_map(Url::subtree).collect();
    } else if stops {
        *list = list.iter().flat_map(|url| patterns(url, service, |_| !pages.contains(url))).collect();
    }
}

/// Returns the patterns for `url` and what is beneath it, or `url` alone if `is_wanted` rejects its subtree.
pub fn patterns(url: &Url, service: Service, is_wanted: impl Fn(&Url) -> bool) -> Vec<Url> {
    match url.subtree().filter(is_wanted) {
        Some(subtree) if service == Service::Http => vec![subtree],
        // The other services learn where an API starts from the URL as it was written.
        subtree => [url.clone()].into_iter().chain(subtree).collect(),
    }
}
