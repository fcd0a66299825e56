//! Tests the comparison against the reference evaluator, over seeded random pairs of policies.
//!
//! Each family has a small world of requests. If the evaluator lets one of them through under the new policy
//! and not under the old, the comparison must report a widening. And each that it reports must be confirmed.

#![cfg(test)]

use aee_compare::{WideningKind, dead_rules, widenings};
use aee_lang::{Effect, Evaluator, FileAction, Places, Policy, Request, Source};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn places() -> Places {
    Places {
        programs: None,
        workspace: "/h/w".into(),
        home: "/h".into(),
        repository: vec!["/h/w/.git".into()],
        variables: [("SOCK".into(), "/a/b".into())].into(),
    }
}

/// Returns every text that the template's `<a|b>` choices can make.
fn expand(template: &str) -> Vec<String> {
    let Some((before, rest)) = template.split_once('<') else { return vec![template.to_owned()] };
    let (choices, after) = rest.split_once('>').unwrap();
    let ends = expand(after);
    choices
        .split('|')
        .flat_map(|choice| ends.iter().map(move |end| format!("{before}{choice}{end}")))
        .collect()
}

/// Generates one of those texts. `≺`, `≻` and `¦` stand for the marks themselves.
fn pick(template: &'static str) -> impl Strategy<Value = String> {
    vec(any::<Index>(), template.matches('<').count()).prop_map(move |picks| {
        let mut parts = template.split(['<', '>']);
        let mut text = parts.next().unwrap().to_owned();
        for pick in picks {
            text += *pick.get(&parts.next().unwrap().split('|').collect::<Vec<_>>());
            text += parts.next().unwrap();
        }
        text.replace('≺', "<").replace('≻', ">").replace('¦', "|")
    })
}

fn load(rules: &[String]) -> Option<Policy> {
    let checked = aee_lang::load_text(&format!("aee 1\n{}\n", rules.join("\n")));
    (!checked.has_errors()).then_some(checked.policy)
}

/// Checks one family. `is_exact` says that nothing in its rules leaves room for an unconfirmed widening.
fn agree(rules: &'static [&'static str], requests: &[&str], is_exact: bool) {
    let parse =
        |phrase: String| aee_lang::request(&Source::new("", &phrase)).unwrap_or_else(|_| panic!("{phrase}"));
    let requests: Vec<Request> =
        requests.iter().flat_map(|template| expand(template)).flat_map(parse).collect();
    let rule = || select(rules).prop_flat_map(pick);
    let cases = std::env::var("PROPTEST_CASES").map_or(100, |cases| cases.parse().unwrap());
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let widened = std::cell::Cell::new(0);
    let check = |(shared, old, new): (Vec<String>, Vec<String>, Vec<String>)| {
        let Some((old, new)) = load(&[&shared[..], &old].concat()).zip(load(&[shared, new].concat())) else {
            return Ok(());
        };
        let places = places();
        let (comparison, evaluators) = (
            [widenings(&old, &new, &places), widenings(&new, &old, &places)],
            [&old, &new].map(|one| Evaluator::new(one, places.clone())),
        );
        let dead = dead_rules(&new, &places);
        // A level is 0 for a denial, 1 for an `ask` and 2 for an allow. An answer that varies counts for
        // nothing.
        let levels = requests.iter().map(|request| {
            let decisions = evaluators.each_ref().map(|evaluator| evaluator.decide(request));
            let level = |at: usize| {
                u8::from(decisions[at].effect == Effect::Allow) + u8::from(decisions[at].verdict() == "allow")
            };
            if level(1) == 2
                && let [only] = decisions[1].rules[..]
            {
                let is_alone = !new.text(&only.origin).contains(',')
                    && !matches!(request, Request::Env(_) | Request::File(FileAction::Read, _));
                assert!(
                    !is_alone || !dead.iter().any(|one| std::ptr::eq(one.rule, only)),
                    "{request} shows a dead rule"
                );
            }
            (request, (!decisions[0].varies && !decisions[1].varies).then(|| level(1).cmp(&level(0))))
        });
        let levels: Vec<_> = levels.collect();
        for (found, order) in
            [(&comparison[0], std::cmp::Ordering::Greater), (&comparison[1], std::cmp::Ordering::Less)]
        {
            let shown = levels.iter().find(|(_, level)| *level == Some(order));
            let reported: Vec<_> = found.iter().filter(|one| one.kind != WideningKind::Resolved).collect();
            prop_assert!(shown.is_none() || !reported.is_empty(), "missed {} ({order:?})", shown.unwrap().0);
            let doubt = reported.iter().find(|one| {
                matches!(one.kind, WideningKind::Allowed | WideningKind::Unasked | WideningKind::TooComplex)
                    && !one.confirmed
            });
            prop_assert!(!is_exact || doubt.is_none(), "unconfirmed {} ({order:?})", doubt.unwrap().subject);
            widened.set(widened.get() + u32::from(shown.is_some()));
        }
        prop_assert!(widenings(&new, &new, &places).is_empty());
        Ok(())
    };
    TestRunner::new(config).run(&(vec(rule(), 0..5), vec(rule(), 0..3), vec(rule(), 0..3)), check).unwrap();
    assert!(widened.get() > cases / 8, "only {} of the cases had a widening", widened.get());
}

#[test]
fn files() {
    agree(
        &[
            r#"<allow|allow|deny> <read|write|exec|write, exec> "<.|.|~|/dev|/*></a|/b|/*|/**|/a*|/*b|></a|/*|/**/b|/*/*||>"<||| except "./a"| except "./**/b"| except "~/*/a*">"#,
            r#"allow <read|write> "</|/**/a|~|.>""#,
            r#"private "<~|./a|./a/b|~/a>""#,
            r#"<allow|deny> socket <env "SOCK"|"/a"|"/a/b"|repository>"#,
        ],
        &[r#"<read|write|exec|socket> "<.|~|/dev|/a></a|/b|/ab|/c|></a|/b|/c|></b|>""#, r#"env "SOCK""#],
        true,
    );
}

#[test]
fn connections() {
    agree(
        &[
            r#"<allow|allow|deny|ask> connect "<a.test|b.a.test|*.a.test|*.test|*|10.0.0.0/8|10.0.0.0/9|10.128.0.0/9|0.0.0.0/0|127.0.0.0/8|localhost|[::/0]>:<80|81|80-82|*>"<||| except "b.a.test"| except "10.0.0.1:80"| except "*:81"><|||| by "curl"| by "/bin/curl", "git">"#,
            r#"<allow|deny> connect udp "<a.test|*|10.0.0.0/8>:<80|*>""#,
            r#"<allow|deny> listen <80|81|80-82><|| except 81>"#,
        ],
        &[
            r#"connect "<a.test|b.a.test|c.a.test|c.test|other|10.0.0.1|10.0.0.2|10.200.0.1|11.0.0.1|127.0.0.1|127.0.0.2|localhost|[::1]|[::2]>:<80|81|82|83>" by "<curl|/opt/curl|git|sh>""#,
            r#"connect udp "<a.test|c.test|10.0.0.1>:<80|81>""#,
            "listen <80|81|82>",
        ],
        true,
    );
}

#[test]
fn urls() {
    agree(
        &[
            r#"<allow|allow|deny|ask> http <GET|POST|ANY|GET, POST|WEBSOCKET> "<https|https|https|http>://<a.test|a.test|*.test>:443</a|/A|/*|/**|/**|/a*|/a%2Fb></b|/*|/**|/|||>"<||| except "https://a.test/a"| except "https://a.test/**/b">"#,
            r#"<allow|deny> connect "a.test:443""#,
        ],
        &[
            r#"http <GET|POST|PUT|WEBSOCKET> "<https|http>://<a.test|b.test>:443</a|/A|/a;x|/c|/a%2Fb></b|/B|/|/c/b|>""#,
        ],
        true,
    );
}

#[test]
fn git() {
    agree(
        &[
            r#"<allow|allow|deny|ask> git <push|fetch, push> "https://a.test</o/r|/o/*|/**|/o/r.git|/O/r>"<|| refs "refs/heads/a"| refs "refs/heads/**"| refs "refs/*/a", "refs/tags/**"| refs "refs/**" except "refs/heads/a">"#,
            r#"<allow|deny> git fetch "https://a.test</o/r|/o/*|/**>"<|| except "https://a.test/o/s">"#,
            r#"<allow|deny> http <GET|POST|ANY> "https://a.test</**|/o/r/**|/o/r.git/**|/**/info/refs|/**/git-receive-pack>""#,
            r#"<allow|deny> connect "a.test:443""#,
        ],
        &[
            r#"git push "https://a.test</o/r|/o/r.git|/O/r|/o/s|/p>" refs "refs/<heads/a|heads/A|heads/b|heads/a/b|tags/a>""#,
            r#"git fetch "https://a.test</o/r|/o/r.git|/O/r|/o/s|/p>""#,
        ],
        true,
    );
}

#[test]
fn tools_and_agents() {
    agree(
        &[
            r#"<allow|allow|deny|ask> mcp <"s"|"t"|"s", "https://a.test"|"https://a.test/*"> <tool|prompt|tool, prompt> <"*"|"a*"|"*b"|"ab"|"a", "b"|"*" except "ab">"#,
            r#"<allow|deny> mcp "s" <resource "*"|resource "file:///a"|resource "file:///a/**"|resource "file://h/*"|sampling>"#,
            r#"deny mcp <"s"|"https://a.test">"#,
            r#"<allow|deny> a2a <send|read|send, webhook> "https://a.test<|/x>""#,
            r#"<allow|deny> graphql <query|mutation|query, mutation> "https://a.test/x"<| fields "a*"| fields "ab">"#,
            r#"<allow|deny> http POST "https://a.test</|/x|/**>""#,
        ],
        &[
            r#"mcp <"s"|"t"|"https://a.test"|"https://a.test/x"> <tool|prompt> "<a|b|ab|AB|c>""#,
            r#"mcp "s" <resource "file:///a"|resource "file:///a/b"|resource "file://h/a"|resource "x://y"|sampling>"#,
            r#"a2a <send|read|webhook> "https://a.test<|/x>""#,
            r#"graphql <query|mutation> "https://a.test/x" fields "<a|ab|c>""#,
        ],
        true,
    );
}

#[test]
fn registries_and_models() {
    agree(
        &[
            r#"<allow|allow|deny> <npm install|pip install> "https://a.test<|/r>"<| packages "a*"| packages "ab", "c"| packages "*" except "ab">"#,
            r#"<allow|allow|deny> model "https://<a|b>.test<|/v1>"<| models "a*"| models "ab">"#,
            r#"<allow|deny> connect "a.test:443""#,
        ],
        &[
            r#"<npm|pip> install "https://a.test<|/r>" packages "<a|ab|c|d>""#,
            r#"model "https://<a|b>.test<|/v1>" models "<a|ab|c>""#,
        ],
        true,
    );
}

#[test]
fn versions_of_a_model_api() {
    agree(
        &[
            r#"<allow|allow|deny> model "https://a.test<|/v1|/v1beta|/v1*|/**>"<|| except "https://a.test/v1beta"><| models "a*">"#,
        ],
        &[r#"model "https://a.test<|/v1|/v1beta|/v1beta1|/v1x|/r|/r/v1beta>" models "<a|c>""#],
        false,
    );
}

#[test]
fn registries_and_models_under_http() {
    agree(
        &[
            r#"<allow|deny> npm install "https://a.test/r"<| packages "a*"| packages "ab">"#,
            r#"<allow|allow|deny> model "https://<a|b>.test<|/v1>"<| models "a*"| models "ab">"#,
            r#"<allow|deny> http <ANY|GET|POST> "https://<a|b>.test</**|/r/**|/r/ab/**|/v1/responses|/v1/**>""#,
        ],
        &[
            r#"npm install "https://a.test/r" packages "<a|ab|c>""#,
            r#"model "https://<a|b>.test<|/v1>" models "<a|ab|c>""#,
        ],
        false,
    );
}

#[test]
fn routes() {
    agree(
        &[
            r#"<allow|allow|deny> model "https://<a|b>.test<|/v1>"<| models "a*"| models "ab"| models "c">"#,
            r#"route model "<a*|ab|c>" to "https://<a|b>.test/v1"<| as "c">"#,
            r#"deny <connect "b.test"|http POST "https://a.test/**">"#,
        ],
        &[r#"model "https://<a|b>.test<|/v1>" models "<a|ab|c>""#],
        false,
    );
}

#[test]
fn system_calls_variables_and_gpus() {
    agree(
        &[
            r#"<allow|allow|deny> syscall <ioctl|ioctl, socket|@network><| when { arg0 == 1 }| when { arg0 ≺ 3 && arg1 & 6 != 0 }| when { arg0 & 1 == 1 ¦¦ arg1 ≻= 4 }| when { !(arg1 == 2) }>"#,
            r#"<allow|deny> env "<A|AB|A*|*B|*>"<|| except "AB">"#,
            r#"<allow|deny> gpu <0|1|0, 1|all|all except 1>"#,
        ],
        &[
            "syscall <ioctl|socket|bind> when { arg0 == <0|1|2|3> && arg1 == <0|2|4|8> }",
            r#"env "<A|B|AB|AC|C>""#,
            "gpu <0|1|2>",
        ],
        true,
    );
}

#[test]
fn commands() {
    agree(
        &[
            r#"<deny|ask> command "<a|a|ab|a*|*>"<| "x"| "y"| "x*"| "*"><|| "x"| "y"| "*y"><||| except "a" "y"| except "*b"| except "a*" "xy" "x">"#,
        ],
        &[r#"command "<a|ab|c>"<| "x"| "y"| "xy"| "z"><| "x"| "y"| "xy"><| "x"| "y">"#],
        true,
    );
}

#[test]
fn conditions() {
    agree(
        &[
            r#"<allow|allow|deny> mcp "s" tool "*"<| when { args.n ≺ 3 }| when { args.n != 1 && args.t like "a*" }| when { args.t == "ab" ¦¦ args.n ≻ 1 }| when { !(args.t under "./a") }| when { args.t under "." }| when { args has n }>"#,
            r#"<allow|deny> http ANY "https://a.test/**" when { <method == "GET"|path like "/a*"|!(path == "/a/b") && size ≺ 2|host == "a.test"> }"#,
        ],
        &[
            r#"mcp "s" tool "x" when { args.n == <0|1|2|3|"1"> && args.t == <"a"|"ab"|"a/b"|"/c"|"~"|7> }"#,
            r#"http <GET|POST> "https://a.test</a|/a/b|/c>" when { size == <1|2> }"#,
        ],
        false,
    );
}

#[test]
fn lists_of_paths() {
    agree(
        &[
            r#"<allow|allow|deny> mcp "s" tool "*" when { <||!>(args.p under "<.|./a|./a/b|./c|./*/b>")<|| && !(args.p under "./a/b")| ¦¦ args.p under "./c"| ¦¦ !(args.p under "./a")> }"#,
        ],
        &[
            r#"mcp "s" tool "x" when { args.p == <"a"|"a/b"|"c"|"c/b"|"d"|"/e"><| && args.p == "a"| && args.p == "c"| && args.p == "/e"| && args.p == 7><| && args.p == "a/b"> }"#,
        ],
        false,
    );
}

#[test]
fn a_widening_that_only_a_list_shows_is_found_and_confirmed() {
    let policy = |tests: &[&str]| {
        load(&Vec::from_iter(
            tests.iter().map(|test| format!("allow mcp \"s\" tool \"t\" when {{ {test} }}")),
        ))
        .unwrap()
    };
    // Any two paths pass under one of these three rules, so it takes a list of three.
    let old = policy(&["!(args.p under \"./a\")", "!(args.p under \"./b\")", "!(args.p under \"./c\")"]);
    let new = policy(&["args.p under \".\""]);
    let places = places();
    let found = widenings(&old, &new, &places);
    assert!(matches!(&found[..], [one] if one.confirmed && one.subject.matches("args.p ==").count() == 3));
    assert!(
        widenings(&new, &policy(&["args.p under \"./a\" && !(args.p under \"./a/b\")"]), &places).is_empty()
    );
}
