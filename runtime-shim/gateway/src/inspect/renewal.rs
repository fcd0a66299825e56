//! Decides whether a request that is under way may go on under new rules.

use std::collections::HashSet;
use std::sync::Arc;

use aee_plan::{Dial, Effect, Meaning, Route, WebRule};

use super::admission::Approval;
use super::authorizer::{Authorizer, RequestFacts, Ruling};
use super::head::RequestHead;
use super::operation::Operation;
use super::{Connection, Inspector, applies_to_host};
use crate::in_force::{Lease, LoadedPolicy};

/// Takes the lease for an allowed request. Returns `None` if the rules have been reloaded since it was
/// decided, and no longer allow it.
pub fn lease(
    connection: &Connection,
    head: &Arc<RequestHead>,
    approval: &Approval<'_>,
) -> Option<Arc<Lease>> {
    let old = connection.context.policy.clone();
    let target = Arc::clone(&connection.target);
    let head = Arc::clone(head);
    let operations: Vec<_> = approval.operations.iter().map(|(operation, _)| operation.clone()).collect();
    let secret = approval.secret.map(str::to_owned);
    let also_with: Vec<_> = approval.also_with.iter().map(|name| (*name).to_owned()).collect();
    let was_approved = approval.question.is_some();
    // What an MCP server sends back is decided by the old rules, and so is where a model's request goes.
    let is_handled = approval.handler.is_some();
    let upstream = |site| connection.inspector.upstream(&old.rules, site);
    let route = approval.rewrite.route.as_ref().map(|to| upstream(&to.head.location.site).target());
    connection.context.lease(&connection.close_signal, move |new| {
        let Some(inspector) = &new.inspector else { return false };
        let dial = target.dial();
        let caller = target.caller.as_ref();
        let is_allowed = |operation: &Operation| {
            // The body is gone by now, so a condition on it counts against the request.
            let facts = RequestFacts { head: Some(&head), body: None, operation };
            let is_free = || {
                new.rules.ask_rule_for(dial).is_none()
                    && matches!(inspector.ask_authorizer.ask_rule(&facts, caller), Ok(None))
            };
            let is_covered = new.rules.connect_table.decide(dial).is_allowed();
            let Ruling::Allowed(allowing) = inspector.authorizer.decide(&facts, caller, is_covered) else {
                return false;
            };
            allowing.iter().find_map(|rule| rule.with.as_ref()) == secret.as_ref()
                && also_with.iter().all(|name| allowing.iter().any(|rule| rule.also_with.contains(name)))
                && (was_approved || is_free())
        };
        let route_is_open = route
            .as_ref()
            .is_none_or(|to| to.is_admitted(&new.rules) && takes_nothing_away(&old, new, to.dial()));
        let is_untouched =
            takes_nothing_away(&old, new, dial) && (!is_handled || routes(&old) == routes(new));
        target.is_admitted(&new.rules)
            && route_is_open
            && (is_untouched || (!is_handled && operations.iter().all(is_allowed)))
    })
}

/// Whether the new rules allow all on this host that the old ones did, and deny or hold nothing more.
fn takes_nothing_away(old: &LoadedPolicy, new: &LoadedPolicy, dial: Dial<'_>) -> bool {
    let [[old_allows, old_denies, old_asks], [new_allows, new_denies, new_asks]] = [old, new].map(|policy| {
        let of = |authorizer: fn(&Inspector) -> &Authorizer, effect| {
            let all_rules = policy.inspector.iter().flat_map(|inspector| authorizer(inspector).rules());
            all_rules
                .filter(|rule| rule.effect == effect && applies_to_host(rule, dial))
                .map(WebRule::meaning)
                .collect::<HashSet<_>>()
        };
        [
            of(|all| &all.authorizer, Effect::Allow),
            of(|all| &all.authorizer, Effect::Deny),
            of(|all| &all.ask_authorizer, Effect::Deny),
        ]
    });
    let [was_covered, is_covered] =
        [old, new].map(|policy| policy.rules.connect_table.decide(dial).is_allowed());
    let [was_held, is_held] = [old, new].map(|policy| policy.rules.ask_rule_for(dial).is_some());
    old_allows.is_subset(&new_allows)
        && new_denies.is_subset(&old_denies)
        && new_asks.is_subset(&old_asks)
        && was_covered <= is_covered
        && is_held <= was_held
}

fn routes(policy: &LoadedPolicy) -> Vec<Meaning<'_>> {
    policy.inspector.iter().flat_map(|inspector| &inspector.routes).map(Route::meaning).collect()
}
