//! Tests the searches over labels against the reference evaluator, which follows every sequence of requests in
//! a small world.

#![cfg(test)]

use std::collections::BTreeSet;

use aee_compare::{after_gaining, widenings};
use aee_lang::{LabelEvaluator, Labels, Places, Policy, Request, Source};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::{Config, RngSeed, TestRunner};

const GRANTS: &str =
    "aee 1\nallow read \".\"\nallow http GET, POST \"https://a.example/**\"\nallow mcp \"s\" tool \"*\"\n";
const SOURCES: [&str; 6] = [
    "read \"./a\"",
    "read \"./a/b\"",
    "http GET \"https://a.example/x\"",
    "http ANY \"https://a.example/**\"",
    "mcp \"s\" tool \"get\"",
    "read \"./c\"",
];
/// One request of each kind that the rules can tell apart.
const WORLD: [&str; 10] = [
    "read \"./a/z\"",
    "read \"./a/b\"",
    "read \"./c\"",
    "read \"./z\"",
    "http GET \"https://a.example/x\"",
    "http GET \"https://a.example/z\"",
    "http POST \"https://a.example/x\"",
    "http POST \"https://a.example/z\"",
    "mcp \"s\" tool \"get\"",
    "mcp \"s\" tool \"z\"",
];

fn places() -> Places {
    Places {
        programs: None,
        workspace: "/w".into(),
        home: "/h".into(),
        repository: Vec::new(),
        variables: Default::default(),
    }
}

fn runner() -> TestRunner {
    TestRunner::new(Config {
        cases: 120,
        rng_seed: RngSeed::Fixed(26),
        failure_persistence: None,
        ..Config::default()
    })
}

fn source(label: &'static str) -> impl Strategy<Value = String> {
    select(&SOURCES[..]).prop_map(move |phrase| format!("label {label} on {phrase}"))
}

fn rule() -> impl Strategy<Value = String> {
    (select(&SOURCES[..]), subsequence(vec!["p", "q"], 1..=2), any::<bool>()).prop_map(
        |(phrase, labels, asks)| {
            let verdict = if asks && phrase.starts_with("mcp") { "ask" } else { "deny" };
            format!("{verdict} {phrase} after {}", labels.join(", "))
        },
    )
}

fn statements() -> impl Strategy<Value = Vec<String>> {
    (source("p"), source("q"), vec(rule(), 1..4)).prop_map(|(p, q, rules)| [vec![p, q], rules].concat())
}

fn load(statements: &[String]) -> Policy {
    let checked = aee_lang::load_text(&format!("{GRANTS}{}\n", statements.join("\n")));
    assert!(!checked.has_errors(), "{:?}", checked.diagnostics);
    checked.policy
}

fn parse(phrase: &str) -> Request {
    aee_lang::request(&Source::new("", phrase)).unwrap().remove(0)
}

/// Returns how freely a request passes, from 0 for a denial to 2, and the labels after it.
fn step(evaluator: &LabelEvaluator<'_>, held: &Labels, phrase: &str) -> (usize, Labels) {
    let step = evaluator.holding(held)(&parse(phrase));
    let freedom = ["deny", "ask", "allow"].iter().position(|word| *word == step.decision.verdict()).unwrap();
    (freedom, held.iter().cloned().chain(step.gains.iter().map(|gain| gain.label.to_owned())).collect())
}

/// Returns every pair of sets of labels that the world's requests reach, going on wherever neither policy refuses
/// one outright.
fn reachable(evaluators: [&LabelEvaluator<'_>; 2]) -> BTreeSet<[Labels; 2]> {
    let mut seen = BTreeSet::new();
    let mut waiting = vec![<[Labels; 2]>::default()];
    while let Some(held) = waiting.pop() {
        if seen.insert(held.clone()) {
            for phrase in WORLD {
                let steps = [0, 1].map(|side| step(evaluators[side], &held[side], phrase));
                if steps.iter().zip(&held).all(|((freedom, after), before)| *freedom > 0 || after != before) {
                    waiting.push(steps.map(|(_, after)| after));
                }
            }
        }
    }
    seen
}

#[test]
fn a_sequence_that_only_the_new_policy_allows_is_found_with_its_steps() {
    let (widened, alike) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    let case = (statements(), statements(), any::<Index>());
    let result = runner().run(&case, |(old, other, changed)| {
        let mut new = old.clone();
        let at = changed.index(old.len().min(other.len()));
        new[at].clone_from(&other[at]);
        let (old, new, places) = (load(&old), load(&new), places());
        let evaluators = [&old, &new].map(|policy| LabelEvaluator::new(policy, places.clone()));
        let is_wider = |held: &[Labels; 2], phrase: &str| {
            step(&evaluators[0], &held[0], phrase).0 < step(&evaluators[1], &held[1], phrase).0
        };
        let expected = reachable(evaluators.each_ref())
            .iter()
            .any(|held| WORLD.iter().any(|phrase| is_wider(held, phrase)));
        let found = widenings(&old, &new, &places);
        prop_assert_eq!(
            !found.is_empty(),
            expected,
            "{:#?}",
            Vec::from_iter(found.iter().map(|one| (&one.steps, &one.subject)))
        );
        for widening in found.iter().filter(|widening| widening.confirmed) {
            let follow = |held: [Labels; 2], phrase: &String| {
                [0, 1].map(|side| step(&evaluators[side], &held[side], phrase).1)
            };
            let held = widening.steps.iter().fold(Default::default(), follow);
            prop_assert!(is_wider(&held, &widening.subject), "{:?} {}", widening.steps, widening.subject);
        }
        let count = if expected { &widened } else { &alike };
        count.set(count.get() + 1);
        Ok(())
    });
    result.unwrap();
    assert!(widened.get() > 10 && alike.get() > 10, "{widened:?} {alike:?}");
}

#[test]
fn a_way_out_after_a_label_is_found_exactly_if_some_sequence_reaches_one() {
    let closed = std::cell::Cell::new(0);
    let result = runner().run(&statements(), |statements| {
        let (policy, places) = (load(&statements), places());
        let evaluator = LabelEvaluator::new(&policy, places.clone());
        let states = reachable([&evaluator; 2]);
        let passes = |[held, _]: &[Labels; 2], phrase: &&str| {
            phrase.starts_with("http") && held.contains("p") && step(&evaluator, held, phrase).0 == 2
        };
        let expected = states.iter().any(|held| WORLD.iter().any(|phrase| passes(held, phrase)));
        let found = after_gaining(&policy, &Labels::from(["p".to_owned()]), &places).unwrap();
        let mut open = found.iter().flat_map(|state| &state.open);
        prop_assert_eq!(open.any(|grant| grant.example.starts_with("http") && !grant.asks), expected);
        closed.set(closed.get() + usize::from(!expected));
        Ok(())
    });
    result.unwrap();
    assert!((5..100).contains(&closed.get()), "{closed:?}");
}
