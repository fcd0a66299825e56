//! Handles a client that has several indexes of one kind: which of them a download belongs to, and whether
//! the client may go on to the next when one is denied.

use std::sync::Arc;

use aee_plan::{WebRule, quote};
use aee_registries::WantedKind;
use http::StatusCode;

use super::lookups::{self, LookupRuling};
use super::{NamedRegistry, Registries};
use crate::inspect::Connection;
use crate::inspect::dialect::{Dialect, ErrorFormat, RenderedError};
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{ParsedRequest, Sending};

/// Indexes may share a host for their files, and the first reading that is allowed is the one that is sent.
/// So this puts the reading whose index lists the file first. An index is asked only about a package that its
/// own rule allows, and with that rule's secret.
pub async fn prefer_listed(connection: &Connection, head: &RequestHead, readings: &mut Vec<ParsedRequest>) {
    if readings.len() < 2 {
        return;
    }
    let decide = |reading: &ParsedRequest| {
        reading.operations.first().map_or(LookupRuling::Denied, |one| lookups::decide(connection, head, one))
    };
    let rulings: Vec<_> = readings.iter().map(decide).collect();
    let may_pass =
        |ruling: &&LookupRuling<'_>| matches!(ruling, LookupRuling::Allowed(_) | LookupRuling::Held);
    if rulings.iter().filter(may_pass).count() < 2
        || rulings.iter().any(|ruling| matches!(ruling, LookupRuling::Denied))
    {
        return;
    }
    let mut unlisted = Vec::new();
    let mut is_found = false;
    for (reading, ruling) in std::mem::take(readings).into_iter().zip(rulings) {
        match (&reading.sending, ruling) {
            (Sending::Rebuilt(rebuilt), LookupRuling::Allowed(rules)) if !is_found => {
                let signature = lookups::signature(connection, head, &rules);
                let confirmed = rebuilt.hook.confirm(connection, head, signature.as_ref()).await;
                is_found = confirmed.is_ok();
                match confirmed {
                    Ok(Some(_)) => readings.insert(0, reading),
                    Ok(None) => readings.push(reading),
                    Err(_) => unlisted.push(reading),
                }
            }
            _ => readings.push(reading),
        }
    }
    readings.append(&mut unlisted);
}

impl Registries {
    /// Has the denial of a package's page sent as a 404, so that a client that gives up at a 403 tries an index
    /// that the rules allow.
    ///
    /// If this index has the package, the other's could be a stranger's of the same name. So the 403 stays,
    /// unless the other's rule names the package, or this index's list of all packages lacks it. The name itself
    /// is never sent here.
    pub(super) async fn let_client_go_on(
        &self,
        connection: &Connection,
        head: &RequestHead,
        registry: &NamedRegistry,
        reading: &mut ParsedRequest,
    ) -> Option<()> {
        let listing = &registry.listing;
        let is_another = |other: &&NamedRegistry| {
            other.listing.kind == listing.kind && !Arc::ptr_eq(&other.listing, listing)
        };
        self.all.iter().find(is_another)?;
        let WantedKind::Page(page) = registry.recognise(head)?.kind else { return None };
        let client = head.header("user-agent").split('/').next()?;
        let list = aee_registries::registry(listing.kind).package_list(client, &page)?;
        let operation = reading.operations.first()?;
        let name = operation.name.as_ref()?;
        match lookups::decide(connection, head, operation) {
            LookupRuling::Undecided if connection.connect_rule.is_none() => {}
            LookupRuling::Denied => {}
            _ => return None,
        }

        let allowing = |other: &NamedRegistry| {
            let there = Operation { target: other.listing.base.clone(), ..operation.clone() };
            match lookups::decide(connection, &lookups::head_at(head, there.target.clone()), &there) {
                LookupRuling::Allowed(rules) => Some(rules),
                _ => None,
            }
        };
        let others: Vec<_> = self.all.iter().filter(is_another).filter_map(allowing).flatten().collect();
        let origin = &others.first()?.origin;
        if !others.iter().any(|rule| names_package(rule, operation)) {
            let head = lookups::head_at(head, listing.base.at(&list.path));
            let whole_index = Operation::new(operation.service, listing.base.clone());
            let LookupRuling::Allowed(rules) = lookups::decide(connection, &head, &whole_index) else {
                return None;
            };
            let signature = lookups::signature(connection, &head, &rules);
            let why = match listing.has_package(connection, &head, signature.as_ref(), &list, name).await {
                Some(false) => None,
                Some(true) => Some("has it too"),
                None => Some("gives no list of its packages, and may have it too"),
            };
            if let Some(why) = why {
                connection.notice(format!(
                    "{client} will not look for {name} in another index, since {base} {why}; if the other's is the one that you want, add a rule like {origin} with packages {name}",
                    name = quote(name),
                    base = listing.base,
                ));
                return None;
            }
        }
        reading.dialect = Dialect::new(NotFound);
        Some(())
    }
}

/// Whether the rule's author chose this package for its index, by more than a `*`. A lockfile does not count,
/// since it pins the packages of all the indexes together.
fn names_package(rule: &WebRule, operation: &Operation) -> bool {
    let matches =
        |operation: &Operation, name| operation.match_name(name) == aee_plan::path_variants::Match::Surely;
    let nameless = Operation { name: Some(String::new()), ..operation.clone() };
    rule.names.iter().any(|name| matches(operation, name) && !matches(&nameless, name))
}

/// Gives a denial its usual text, and the status of a page that is not there.
struct NotFound;

impl ErrorFormat for NotFound {
    fn render(&self, _: StatusCode, message: &str) -> RenderedError {
        RenderedError {
            status: StatusCode::NOT_FOUND,
            media_type: "text/plain; charset=utf-8",
            body: format!("{message}\n").into(),
        }
    }
}
