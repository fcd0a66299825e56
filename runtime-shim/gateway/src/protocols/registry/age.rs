//! Enforces `older`: a release that is too new, or has no date, is left off its package's page, and its files
//! are refused.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use aee_plan::{Origin, Pattern, WebRule};
use aee_registries::{FilteredPage, Release};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;

use super::listing::{Listing, Lookup, PageReply};
use super::lockfiles::Lockfiles;
use crate::refusal::{BadReply, Refusal};
use crate::remedy::spell_age;

/// Where each version has its date on a page of its own, a package may have this many versions.
const MAX_DATED_ONE_BY_ONE: usize = 5000;
const DATES_AT_ONCE: usize = 8;

/// The ages that the rules which allow one request ask for. A release must satisfy one of those rules.
#[derive(Clone)]
pub struct AgeLimit {
    /// Each rule's `older` in milliseconds, with its lockfiles.
    rules: Vec<(Option<u64>, Vec<Pattern>)>,
    lockfiles: Arc<Lockfiles>,
    /// This is the mildest `older`, which messages name.
    mildest: (u64, Origin),
}

impl AgeLimit {
    /// Returns `None` if the rules let a release of any age in.
    pub fn of(allowing: &[&WebRule], lockfiles: &Arc<Lockfiles>) -> Option<Self> {
        let ages = allowing.iter().filter_map(|rule| Some((rule.older_ms?, rule.origin.clone())));
        let mildest = ages.min_by_key(|(age, _)| *age)?;
        allowing.iter().all(|rule| rule.older_ms.is_some() || !rule.locked.is_empty()).then(|| Self {
            rules: allowing.iter().map(|rule| (rule.older_ms, rule.locked.clone())).collect(),
            lockfiles: Arc::clone(lockfiles),
            mildest,
        })
    }

    pub fn admits(&self, name: &str, release: &Release) -> bool {
        let age = release.published.map(|time| Timestamp::now().duration_since(time).as_millis());
        self.rules.iter().any(|(least, locked)| {
            let mut lockfiles = self.lockfiles.iter().filter(|file| locked.contains(&file.path));
            least.is_none_or(|least| age.is_some_and(|age| age >= least.into()))
                && (locked.is_empty() || lockfiles.any(|file| file.lock.holds(name, Some(&release.version))))
        })
    }

    /// Refuses a request for one version, or for its `file`, unless that is old enough.
    pub async fn check(
        &self,
        listing: &Listing,
        lookup: Lookup<'_>,
        (name, version): (&str, &str),
        file: Option<&str>,
    ) -> Result<(), Refusal> {
        let undated = Release { version: version.to_owned(), ..Release::default() };
        if self.admits(name, &undated) {
            return Ok(());
        }
        let dates = listing.dates(lookup, name, version, file).await;
        let dates = dates
            .map_err(|why| Refusal::forbidden(format!("{self}, and the registry gave no date: {why}")))?;
        if dates
            .iter()
            .any(|published| self.admits(name, &Release { published: *published, ..undated.clone() }))
        {
            return Ok(());
        }
        Err(Refusal::forbidden(match dates.into_iter().flatten().min() {
            Some(time) => {
                format!("{self}, and this one was published at {}", time.strftime("%Y-%m-%d %H:%M UTC"))
            }
            None => format!("{self}, and the registry gives this one no date"),
        }))
    }

    /// Returns a package's page with only the releases that are old enough.
    pub async fn filter(
        &self,
        listing: &Listing,
        lookup: Lookup<'_>,
        name: &str,
        reply: PageReply,
    ) -> Result<FilteredPage, BadReply> {
        let registry = aee_registries::registry(listing.kind);
        let page = Arc::new(listing.read_releases(name, reply).await?);
        let mut releases = page.releases.clone();
        if registry.release_page(&listing.base.path, name, "").is_some() {
            if releases.len() > MAX_DATED_ONE_BY_ONE {
                return Err(BadReply::new(format!(
                    "it has more than {MAX_DATED_ONE_BY_ONE} versions to date"
                )));
            }
            let date = |release: Release| async move {
                let dates = listing.dates(lookup, name, &release.version, None).await;
                Release { published: dates.ok().and_then(|dates| *dates.first()?), ..release }
            };
            releases = stream::iter(releases).map(date).buffered(DATES_AT_ONCE).collect().await;
        }
        let (kept, left_out): (Vec<_>, Vec<_>) =
            releases.into_iter().partition(|release| self.admits(name, release));
        if let Some(example) = left_out.iter().rfind(|release| release.version != aee_registries::LATEST) {
            let undated = if example.published.is_none() { ", which has no date" } else { "" };
            let example = format!("{name} {}{undated}", example.version);
            if kept.is_empty() {
                lookup
                    .connection
                    .notice(format!("{self}, so no version of {name} is listed, such as {example}"));
            } else if !listing.has_left_out.swap(true, Ordering::Relaxed) {
                lookup.connection.notice(format!("{self}, so newer ones are not listed, such as {example}"));
            }
        }
        let kept = std::collections::HashSet::<_>::from_iter(
            kept.into_iter().map(|release| (release.version, release.file)),
        );
        let accept = lookup.head.header("accept").to_owned();
        let filter = move || {
            page.filter(registry, &accept, &|release| {
                kept.contains(&(release.version.clone(), release.file.clone()))
            })
        };
        tokio::task::spawn_blocking(filter)
            .await
            .ok()
            .flatten()
            .ok_or_else(|| BadReply::new("its page cannot be read"))
    }
}

impl std::fmt::Display for AgeLimit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (age, origin) = &self.mildest;
        write!(f, "{origin} allows only versions older than {}", spell_age(*age))
    }
}
