//! Turns a policy's text into rules for the unit tests, without a look at the disk.
//!
//! The workspace is `/w`, its git directory `/w/.git`, and the home `/h`. None of them needs to exist.

use aee_lang::Policy;
use aee_plan::{Architecture, Effect, Files};

use crate::git::Repository;
use crate::places::Places;
use crate::rules::{Author, ResolvedGrants, Rules};

pub fn places() -> Places {
    let repository = Repository::without_config(vec!["/w/.git".into()]);
    Places { workspace: "/w".into(), as_typed: None, home: "/h".into(), repository }
}

pub fn policy(statements: &str) -> Policy {
    let checked = aee_lang::load_text(&format!("aee 1\n{statements}\n"));
    assert!(!checked.has_errors(), "{statements}\n{:?}", checked.diagnostics);
    checked.policy
}

pub fn files(statements: &str) -> Files {
    aee_backends::lower(&policy(statements), Architecture::X86_64).unwrap().files
}

pub fn rules(statements: &str) -> Rules {
    rules_at(statements, &places(), false)
}

pub fn rules_at(statements: &str, places: &Places, ignores_case: bool) -> Rules {
    let Files { rules, directories } = files(statements);
    let private = directories.iter().flat_map(|directory| places.literal(&directory.path, Effect::Allow));
    let granted = ResolvedGrants { through_links: Vec::new(), private_directories: private.collect() };
    let texts = rules.into_iter().map(|rule| (Author::Policy, rule)).collect();
    Rules::new(texts, places, &granted, ignores_case).unwrap()
}
