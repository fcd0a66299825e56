//! A URL that stops requests covers what is beneath it, as a directory does, unless its path has a wildcard.
//!
//! The patterns are written out here, so that no backend has to know the rule.

use crate::policy::{Effect, Kind, Rule, Targets};
use crate::url::Url;
use crate::web::Service;

/// Extends the targets of a `deny` or an `ask`, and the exceptions of an `allow`.
pub fn extend(rule: &mut Rule) {
    let Kind::Web(web) = &mut rule.kind else { return };
    let (service, Targets { list, except }) = (web.service, &mut web.urls);
    if rule.effect == Effect::Allow {
        // An exception that would swallow a whole target can only mean the one page above it.
        let spares_every_target = |subtree: &Url| !list.iter().any(|target| subtree.covers(target));
        *except = except.iter().flat_map(|url| patterns(url, service, spares_every_target)).collect();
    }
    if rule.effect == Effect::Deny || rule.asks {
        *list = list.iter().flat_map(|url| patterns(url, service, |_| true)).collect();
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
