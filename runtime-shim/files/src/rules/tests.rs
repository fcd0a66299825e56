//! Tests the file decision as the pure function that it is. Nothing here touches the disk or a clock.

use super::*;
use crate::testing::{self, places, rules, rules_at};

const NONE: Access = Access::empty();
const READ: Access = Access::READ;
const WRITE: Access = Access::WRITE;
const EXEC: Access = Access::EXEC;
const FILE: Access = Access::FILE;

/// Asserts which actions the rules take away at each path.
#[track_caller]
fn assert_taken(rules: &Rules, expected: &[(&str, Access)]) {
    for (path, access) in expected {
        assert_eq!(rules.taken(path.as_ref()), *access, "{path}");
    }
}

fn ids<'a>(rules: impl IntoIterator<Item = &'a Rule>) -> Vec<RuleId> {
    rules.into_iter().map(|rule| rule.id).collect()
}

#[track_caller]
fn only_denial<'a>(rules: &'a Rules, path: &str, access: Access) -> Denial<'a> {
    let mut denials = rules.denials(path.as_ref(), access);
    assert_eq!(denials.len(), 1, "{path}");
    denials.remove(0)
}

fn alias(name: &str, real: &str) -> Alias {
    Alias { name: name.into(), real: real.into() }
}

mod denies {
    use super::*;

    #[test]
    fn a_deny_inside_a_grant_covers_its_path_and_all_beneath() {
        assert_taken(
            &rules(
                r#"allow write "."
                deny write "./deploy""#,
            ),
            &[
                ("/w/deploy", WRITE),
                ("/w/deploy/a/b", WRITE),
                ("/w", NONE),
                ("/w/deployed", NONE),
                ("/w/a/deploy", NONE),
            ],
        );
    }

    #[test]
    fn only_deny_read_takes_more_than_its_own_action() {
        for (action, taken) in [("read", FILE), ("write", WRITE), ("exec", EXEC), ("socket", Access::SOCKET)]
        {
            assert_taken(&rules(&format!(r#"deny {action} "./a""#)), &[("/w/a", taken)]);
        }
    }

    #[test]
    fn a_deny_beats_a_narrower_allow_in_either_order() {
        let (deny, allow) = (r#"deny write "./a""#, r#"allow write "./a/b""#);
        for policy in [format!("{deny}\n{allow}"), format!("{allow}\n{deny}")] {
            assert_taken(&rules(&policy), &[("/w/a/b", WRITE)]);
        }
    }

    #[test]
    fn each_rule_against_the_access_is_named_with_its_depth() {
        let rules = rules(
            r#"deny write "./a"
            deny exec "./a"
            deny read "./a/b""#,
        );
        let denials = rules.denials("/w/a/b/c".as_ref(), WRITE);
        assert_eq!(
            Vec::from_iter(denials.iter().map(|denial| (denial.rule.id, denial.below))),
            [(0, 2), (2, 1)]
        );
    }
}

mod patterns {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn a_star_matches_within_one_name() {
        assert_taken(
            &rules(r#"deny read "./*.pem", "./keys/id_*_*""#),
            &[
                ("/w/a.pem", FILE),
                ("/w/.pem", FILE),
                ("/w/a.pem/inside", FILE),
                ("/w/a.pem.txt", NONE),
                ("/w/sub/a.pem", NONE),
                ("/w/keys/id_rsa_old", FILE),
                ("/w/keys/id_rsa", NONE),
            ],
        );
    }

    #[test]
    fn a_double_star_matches_any_number_of_names_or_none() {
        assert_taken(
            &rules(r#"deny read "./**/a/**/b""#),
            &[
                ("/w/a/b", FILE),
                ("/w/.x/y/a/z/z/b", FILE),
                ("/w/a/a/b/c", FILE),
                ("/w/b/a", NONE),
                ("/w/a", NONE),
                ("/h/a/b", NONE),
            ],
        );
    }

    #[test]
    fn a_name_that_is_not_utf8_is_matched_too() {
        let rules = rules(r#"deny read "./**/*.pem""#);
        assert_eq!(rules.taken(OsStr::from_bytes(b"/w/\xff/\xfe.pem").as_ref()), FILE);
    }

    #[test]
    fn case_is_ignored_only_where_the_file_system_ignores_it() {
        for (ignores_case, taken) in [(true, FILE), (false, NONE)] {
            assert_taken(
                &rules_at(r#"deny read "./Secrets", "./*.pem""#, &places(), ignores_case),
                &[
                    ("/w/Secrets", FILE),
                    ("/w/SECRETS", taken),
                    ("/w/\u{17f}ecrets", taken),
                    ("/w/a.PEM", taken),
                ],
            );
        }
    }

    #[test]
    fn each_anchor_starts_at_its_own_place() {
        let targets = [
            (r#""./x""#, "/w/x"),
            (r#""~/x""#, "/h/x"),
            (r#""/x""#, "/x"),
            (r#"repository "x""#, "/w/.git/x"),
        ];
        for (target, meant) in targets {
            let expected = targets.map(|(_, path)| (path, if path == meant { WRITE } else { NONE }));
            assert_taken(&rules(&format!("deny write {target}")), &expected);
        }
    }

    #[test]
    fn what_an_anchor_stands_for_is_no_pattern() {
        let places = Places { workspace: "/**/w*".into(), ..places() };
        assert_taken(
            &rules_at(r#"deny read "./x""#, &places, false),
            &[("/**/w*/x", FILE), ("/a/work/x", NONE)],
        );
    }

    #[test]
    fn a_rule_on_the_repository_covers_both_directories_of_a_linked_worktree() {
        let directories = vec!["/m/.git/worktrees/w".into(), "/m/.git".into()];
        let places = Places { repository: crate::git::Repository::without_config(directories), ..places() };
        assert_taken(
            &rules_at(r#"deny write repository "x""#, &places, false),
            &[("/m/.git/worktrees/w/x", WRITE), ("/m/.git/x", WRITE), ("/w/.git/x", NONE)],
        );
    }
}

mod exceptions {
    use super::*;

    #[test]
    fn an_exception_frees_its_path_and_all_beneath() {
        assert_taken(
            &rules(r#"deny read "./**/.env*" except "./**/.env.example", "./fixtures""#),
            &[
                ("/w/a/.env", FILE),
                ("/w/a/.env.example", NONE),
                ("/w/.env.example2", FILE),
                ("/w/fixtures/a/.env", NONE),
            ],
        );
    }

    #[test]
    fn an_exception_lifts_only_its_own_rule() {
        assert_taken(
            &rules(
                r#"deny read "./a" except "./a/b"
                deny write "./a""#,
            ),
            &[("/w/a/b", WRITE), ("/w/a/c", FILE)],
        );
    }

    #[test]
    fn an_allows_exception_takes_only_what_no_other_allow_gives() {
        assert_taken(
            &rules(
                r#"allow write "." except "./a"
                allow read "./a/read"
                allow write "./a/write""#,
            ),
            &[("/w/b", NONE), ("/w/a", READ | WRITE), ("/w/a/read/x", WRITE), ("/w/a/write/x", NONE)],
        );
    }

    #[test]
    fn a_grant_above_a_private_directory_makes_up_for_no_exception_in_it() {
        let allows = r#"allow read "~"
            allow write "~/p/in" except "~/p/in/x""#;
        assert_taken(&rules(allows), &[("/h/p/in/x", WRITE)]);
        assert_taken(&rules(&format!("{allows}\nprivate \"~/p\"")), &[("/h/p/in/x", READ | WRITE)]);
    }

    #[test]
    fn a_directory_on_the_way_to_an_exception_is_known() {
        let rules = rules(r#"deny write "./a" except "./a/b/c", "./**/free""#);
        let is_on_the_way =
            |path: &str| rules.has_exception_within(&rules.position(path.as_ref()), &rules.all()[0]);
        assert_eq!(["/w/a", "/w/a/b", "/w/a/other"].map(is_on_the_way), [true, true, false]);
    }
}

mod modifiers {
    use super::*;

    #[test]
    fn unless_still_denies_and_says_what_it_spares() {
        let rules = rules(r#"deny write "./a" unless new, committed"#);
        let rule = only_denial(&rules, "/w/a", WRITE).rule;
        assert_eq!(
            [Unless::New, Unless::Harmless, Unless::Committed].map(|kind| rule.spares(kind)),
            [true, false, true]
        );
        assert!(!rule.is_absolute() && !rule.judges_git_files());
        assert_taken(&rules, &[("/w/a", WRITE)]);
    }

    #[test]
    fn if_harmful_asks_for_a_judgement_and_takes_nothing() {
        let rules = rules(r#"deny write repository "index" if harmful"#);
        let denial = only_denial(&rules, "/w/.git/index", WRITE);
        assert_eq!((denial.git_file(), denial.rule.is_absolute()), (Some(GitFile::Index), false));
        assert_taken(&rules, &[("/w/.git/index", NONE)]);
    }

    #[test]
    fn only_the_file_that_a_judging_rule_matches_is_taken_for_one_of_gits() {
        let judging = rules(r#"deny write repository "config", repository "hooks" unless harmless"#);
        assert_eq!(only_denial(&judging, "/w/.git/config", WRITE).git_file(), Some(GitFile::Config));
        assert_eq!(only_denial(&judging, "/w/.git/hooks/config", WRITE).git_file(), None);
        let absolute = rules(r#"deny write repository "config""#);
        assert_eq!(only_denial(&absolute, "/w/.git/config", WRITE).git_file(), None);
    }

    #[test]
    fn instead_is_still_a_denial_and_names_its_stand_in() {
        for (instead, stand_in) in [(r#""./example""#, Some("/w/example")), ("empty", None)] {
            let rules = rules(&format!("allow read \".\"\ndeny read \"./.env\" instead {instead}"));
            assert_eq!(only_denial(&rules, "/w/.env", READ).rule.stand_in, stand_in.map(PathBuf::from));
            assert_taken(&rules, &[("/w/.env", FILE), ("/w/example", NONE)]);
        }
    }

    #[test]
    fn a_repository_is_protected_only_if_all_that_can_run_a_command_is() {
        let is_protected = |policy: &str| rules(policy).protects_repository("/w/.git".as_ref());
        let all = r#"deny write "./.git/config", "./.git/commondir", "./.git/hooks""#;
        assert!(is_protected(all) && is_protected(&format!("{all} unless harmless")));
        assert!(!is_protected(&format!("{all} if harmful")));
        assert!(!is_protected(r#"deny write "./.git/config", "./.git/hooks""#));
    }
}

mod aliases {
    use super::*;

    #[test]
    fn a_rule_follows_an_alias_and_reports_the_name_that_it_matched() {
        let before = rules(r#"deny read "./link/key""#);
        let mut after = before.clone();
        after.add_aliases([alias("/w/link", "/h/real"), alias("/w/link", "/h/real")]);
        assert_taken(&before, &[("/h/real/key", NONE)]);
        assert_taken(&after, &[("/h/real/key", FILE), ("/h/real/other", NONE), ("/w/link/key", FILE)]);
        let denial = only_denial(&after, "/h/real/key/part", READ);
        assert_eq!((denial.name, denial.below), ("/w/link/key/part".into(), 1));
    }

    #[test]
    fn an_exception_under_one_name_does_not_lift_a_deny_under_another() {
        let mut rules = rules(r#"deny read "./.env*" except "./.env.example""#);
        assert_taken(&rules, &[("/w/.env.example", NONE)]);
        rules.add_aliases([alias("/w/.env", "/w/.env.example")]);
        assert_taken(&rules, &[("/w/.env.example", FILE)]);
    }

    #[test]
    fn a_link_matters_at_a_name_or_a_star_but_not_at_a_double_star() {
        let rules = rules(
            r#"deny read "./a/key"
            deny read "./b*/key"
            deny read "./**/key""#,
        );
        let aimed = |path: &str| ids(rules.aimed(&rules.position(path.as_ref())));
        assert_eq!(["/w/a", "/w/box", "/w/c"].map(aimed), [vec![0], vec![1], vec![]]);
    }
}

/// The broker looks through a directory before a rename only if a rule reaches beneath either of its names.
mod renames {
    use super::*;

    fn reaches(rules: &Rules, directory: &str) -> bool {
        rules.reaches_beneath(&rules.position(directory.as_ref()))
    }

    #[test]
    fn a_plain_rule_reaches_the_directories_above_and_beneath_its_path() {
        let rules = rules(r#"deny write "./a/b""#);
        for (directory, expected) in
            [("/w", true), ("/w/a", true), ("/w/a/b/c", true), ("/w/a/c", false), ("/h", false)]
        {
            assert_eq!(reaches(&rules, directory), expected, "{directory}");
        }
    }

    #[test]
    fn a_double_star_reaches_every_directory_but_the_excepted() {
        let rules = rules(r#"deny read "./**/.env" except "./vendor""#);
        for (directory, expected) in
            [("/w/a/b/c", true), ("/w/vendor", false), ("/w/vendor/a", false), ("/h/a", false)]
        {
            assert_eq!(reaches(&rules, directory), expected, "{directory}");
        }
    }

    #[test]
    fn the_rules_ahead_are_listed_once_each() {
        let rules = rules(
            r#"deny read "./**/.env", "./a/*.pem"
            deny write "./b/x"
            deny write "./a/x""#,
        );
        assert_eq!(ids(rules.ahead(&rules.position("/w/a".as_ref()))), [0, 2]);
    }

    #[test]
    fn an_alias_reaches_the_directories_above_its_target() {
        let mut rules = rules(r#"deny read "./.env""#);
        assert!(!reaches(&rules, "/w/config"));
        rules.add_aliases([alias("/w/.env", "/w/config/local/env")]);
        assert!(reaches(&rules, "/w/config") && !reaches(&rules, "/w/config/other"));
        assert_eq!(rules.an_alias_beneath("/w/config".as_ref()), Some("/w/config/local/env".into()));
        assert_eq!(rules.an_alias_beneath("/w/src".as_ref()), None);
    }
}

mod regions_and_scope {
    use std::collections::BTreeMap;

    use rustix::fs::FileType;

    use super::*;
    use crate::layout::{Layout, LayoutBuilder, PathNeeds};

    /// Lays out a policy whose grants have no wildcard, as if each were a directory that exists.
    fn laid_out(policy: &str) -> (Rules, Regions) {
        let (rules, places) = (rules(policy), places());
        let directory = || PathNeeds { kind: Some(FileType::Directory), ..PathNeeds::default() };
        let mut needs = BTreeMap::new();
        for rule in rules.all().iter().filter(|rule| rule.text.effect == Effect::Allow) {
            for path in rule.text.paths.iter().flat_map(|path| places.literal(path, Effect::Allow)) {
                needs.entry(path).or_insert_with(directory).grants.push(rule.id);
            }
        }
        for private in testing::files(policy).directories {
            for path in places.literal(&private.path, Effect::Allow) {
                needs.entry(path).or_insert_with(directory).private = Some(None);
            }
        }
        let layout =
            LayoutBuilder { rules: &rules, landlock_abi: 9, layout: Layout::default() }.build(&needs);
        let regions = Regions::of_mounts(&layout.steps, &layout.access);
        (rules, regions)
    }

    fn scope(policy: &str) -> Scope {
        let (rules, regions) = laid_out(policy);
        rules.scope(&regions)
    }

    fn scope_in_workspace(statement: &str) -> Scope {
        scope(&format!("allow write, exec \".\"\n{statement}"))
    }

    #[test]
    fn a_path_is_in_the_innermost_region() {
        let (_, regions) = laid_out(
            r#"allow read "."
            allow write "./out"
            private "./tmp"
            allow read "./tmp/shared""#,
        );
        for (path, region) in [
            ("/w/a", Region::Host(READ)),
            ("/w/out/a", Region::Host(READ | WRITE)),
            ("/w/tmp/a", Region::Own),
            ("/w/tmp/shared/a", Region::Host(READ)),
            ("/work", Region::Outside),
        ] {
            assert_eq!(regions.at(path.as_ref()), region, "{path}");
        }
        assert_eq!(
            Vec::from_iter(regions.below("/w/tmp".as_ref())),
            [&("/w/tmp/shared".into(), Region::Host(READ))]
        );
    }

    #[test]
    fn the_kernel_holds_a_deny_of_a_whole_grant_and_the_broker_any_other() {
        for (modifier, kernel, brokered) in [("", READ, vec![]), ("unless new", READ | WRITE, vec![1])] {
            let (rules, regions) = laid_out(&format!("allow write \"./a\"\ndeny write \"./a\" {modifier}"));
            assert_eq!(regions.at("/w/a".as_ref()), Region::Host(kernel), "{modifier}");
            assert_eq!(ids(rules.narrowing(&regions)), brokered, "{modifier}");
        }
    }

    #[test]
    fn a_deny_that_takes_nothing_from_a_grant_needs_no_broker() {
        assert_eq!(scope_in_workspace(""), Scope::default());
        assert_eq!(scope_in_workspace(r#"deny read "~/.ssh""#), Scope::default());
        assert_eq!(scope("allow read \".\"\ndeny write, exec \"./a\""), Scope::default());
    }

    #[test]
    fn each_action_brings_in_its_own_calls() {
        let writes = Scope { writes: true, ..Scope::default() };
        for (statement, expected) in [
            (r#"deny write "./a/b""#, writes),
            (r#"deny exec "./a""#, Scope { execs: true, mappings: true, ..writes }),
            (r#"deny read "./a""#, Scope { reads: true, execs: true, ..writes }),
            (r#"deny write "./a" unless committed"#, Scope { history: true, ..writes }),
            (r#"deny write "./*.lock""#, Scope { by_wildcard: WRITE, ..writes }),
            (r#"deny write "/**/x""#, Scope { by_wildcard: WRITE, ..writes }),
            (r#"private "./a/tmp""#, writes),
        ] {
            assert_eq!(scope_in_workspace(statement), expected, "{statement}");
        }
    }

    #[test]
    fn an_allows_exception_narrows_its_grant() {
        let expected = Scope { writes: true, reads: true, ..Scope::default() };
        assert_eq!(scope(r#"allow read "." except "./a""#), expected);
    }

    #[test]
    fn an_alias_brings_a_rule_into_a_grant() {
        let (mut rules, regions) = laid_out("allow write \".\"\ndeny write \"~/.profile\"");
        assert!(rules.narrowing(&regions).is_empty());
        rules.add_aliases([alias("/h/.profile", "/w/dotfiles/profile")]);
        assert_eq!(ids(rules.narrowing(&regions)), [1]);
    }
}

/// Seeded random policies, put to both the rules and the language's reference evaluator.
mod agreement {
    use aee_lang::{Evaluator, FileAction, PathPattern, Policy, Request};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const NAMES: [&str; 3] = ["a", "b", "ab"];
    const ACTIONS: [(FileAction, Access); 3] =
        [(FileAction::Read, READ), (FileAction::Write, WRITE), (FileAction::Exec, EXEC)];

    fn pattern() -> impl Strategy<Value = String> {
        let start = select(&[".", ".", ".", "~", "/w", "/*", "/**"][..]);
        let segments = vec(select(&["a", "a", "b", "ab", "*", "a*", "*b", "**"][..]), 0..4);
        (start, segments)
            .prop_map(|(start, segments)| format!("\"{}\"", [vec![start], segments].concat().join("/")))
    }

    /// A statement, and what it grants before anything narrows that.
    fn statement() -> impl Strategy<Value = (String, String)> {
        let rule = (
            any::<bool>(),
            select(&["read", "write", "exec", "write, exec"][..]),
            vec(pattern(), 1..3),
            vec(pattern(), 0..3),
        );
        let rule = rule.prop_map(|(is_allow, actions, paths, excepts)| {
            let rule = format!("{} {actions} {}", if is_allow { "allow" } else { "deny" }, paths.join(", "));
            let except =
                if excepts.is_empty() { String::new() } else { format!(" except {}", excepts.join(", ")) };
            (format!("{rule}{except}"), if is_allow { rule } else { String::new() })
        });
        let fixed = select(&[r#"private "./a""#, r#"private "./b/a""#, r#"allow write, exec ".""#][..]);
        let modified = (pattern(), select(&["unless new", "if harmful"][..]));
        prop_oneof![
            6 => rule,
            2 => fixed.prop_map(|line| (line.to_owned(), line.to_owned())),
            1 => modified.prop_map(|(path, modifier)| (format!("deny write {path} {modifier}"), String::new())),
        ]
    }

    /// A policy, and the same with only its grants and private directories.
    fn policies() -> impl Strategy<Value = (String, String)> {
        vec(statement(), 1..6).prop_map(|statements| {
            let (whole, grants): (Vec<_>, Vec<_>) = statements.into_iter().unzip();
            (whole.join("\n"), grants.join("\n"))
        })
    }

    /// Every path of up to three of `NAMES` in the workspace or the home.
    fn paths() -> Vec<PathBuf> {
        let mut paths = vec![PathBuf::from("/w"), PathBuf::from("/h")];
        let mut level = paths.clone();
        for _ in 0..3 {
            level = level.iter().flat_map(|above| NAMES.map(|name| above.join(name))).collect();
            paths.extend(level.iter().cloned());
        }
        paths
    }

    fn reference(policy: &Policy) -> impl Fn(FileAction, &Path) -> bool {
        let places = aee_lang::Places {
            programs: None,
            workspace: "/w".into(),
            home: "/h".into(),
            repository: Vec::new(),
            variables: Default::default(),
        };
        let evaluator = Evaluator::new(policy, places);
        move |action, path| {
            let name = |name: &OsStr| {
                aee_lang::Segment::Name(aee_lang::Glob(vec![name.to_str().unwrap().to_owned()]))
            };
            let path = PathPattern {
                anchor: aee_lang::Anchor::Root,
                segments: path.iter().skip(1).map(name).collect(),
            };
            evaluator.decide(&Request::File(action, path)).effect == aee_lang::Effect::Allow
        }
    }

    proptest! {
        #![proptest_config(Config {
            cases: 400,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn the_grants_less_what_is_taken_are_what_the_evaluator_allows((whole, grants) in policies()) {
            let rules = rules(&whole);
            let (whole, grants) = (testing::policy(&whole), testing::policy(&grants));
            let (is_allowed, is_granted) = (reference(&whole), reference(&grants));
            for path in paths() {
                for (action, access) in ACTIONS {
                    let passes = is_granted(action, &path) && !rules.taken(&path).contains(access);
                    prop_assert_eq!(passes, is_allowed(action, &path), "{:?} {:?}", action, path);
                }
            }
        }

        #[test]
        fn a_denial_is_reached_from_every_directory_above_it((whole, _) in policies()) {
            let rules = rules(&whole);
            for path in paths().iter().filter(|path| !rules.denials(path, FILE).is_empty()) {
                for above in path.ancestors().skip(1) {
                    prop_assert!(rules.reaches_beneath(&rules.position(above)), "{:?} {:?}", above, path);
                }
            }
        }
    }
}
