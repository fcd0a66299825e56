//! Random policies, installed for real: the kernel must do what the reference evaluator says.

use aee_lang::{Effect, Source};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::{Lab, Run, checked, needs};

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    })
}

/// A `1` for each request that the reference evaluator allows, and a `0` for the others.
fn expected(lab: &Lab, rules: &str, requests: impl Iterator<Item = String>) -> String {
    let policy = checked(rules);
    let evaluator = lab.evaluator(&policy);
    let verdict =
        |phrase: String| evaluator.decide(&aee_lang::request(&Source::new("", &phrase)).unwrap()[0]).effect;
    requests.map(|phrase| if verdict(phrase) == Effect::Allow { '1' } else { '0' }).collect()
}

const FILES: [&str; 11] = [
    "./x",
    "./.y",
    "./a/x",
    "./a/ab",
    "./a/b/x",
    "./a/b/.y",
    "./a/b/a/x",
    "./b/x",
    "./b/a/.y",
    "~/x",
    "~/a/x",
];

fn path() -> impl Strategy<Value = String> {
    let segment = select(&["a", "a", "b", "b", "x", ".y", "*", "a*", "**", "**"][..]);
    (select(&[".", ".", ".", ".", "~"][..]), vec(segment, 0..4))
        .prop_map(|(anchor, names)| format!("\"{anchor}/{}\"", names.join("/")))
}

fn file_rule() -> impl Strategy<Value = String> {
    let head =
        (select(&["allow", "allow", "deny"][..]), select(&["read", "write", "exec", "write, exec"][..]));
    let rule = (head, vec(path(), 1..3), vec(path(), 0..2)).prop_map(|((effect, actions), paths, except)| {
        let except = except.iter().map(|path| format!(" except {path}")).collect::<String>();
        format!("{effect} {actions} {}{except}", paths.join(", "))
    });
    prop_oneof![12 => rule, 1 => select(&["private \"./a\"", "private \"./a/b\"", "private \"~/a\""][..]).prop_map(str::to_owned)]
}

#[test]
fn file_rules_do_what_the_evaluator_says() {
    let lab = FILES.iter().fold(Lab::new(), |lab, path| lab.file(&path.replace('~', ".."), "#!/bin/sh\n"));
    lab.host("find ~ -type f -exec chmod +x {} +");
    // `test -f` keeps the probe from creating a file of its own in a private directory.
    let probe = format!(
        "cd $PWD 2>/dev/null; try() {{ if (test -f $f && eval \"$1\") 2>/dev/null; then printf 1; else printf 0; fi; }}
         for f in {}; do try ': < $f'; try ': >> $f'; try 'exec $f'; done",
        FILES.join(" ")
    );
    let home = select(&["use std.base", "use std.base except \"~\", \"/tmp\""][..]);
    let agree = |(base, rules): (&str, Vec<String>)| {
        let rules = format!("{base}\n{}", rules.join("\n"));
        let requests = FILES
            .iter()
            .flat_map(|path| ["read", "write", "exec"].map(|action| format!("{action} \"{path}\"")));
        let run = lab.shell(&rules, &probe);
        prop_assert_eq!(&run.stdout, &expected(&lab, &rules, requests), "{}", run.stderr);
        Ok(())
    };
    runner(150).run(&(home, vec(file_rule(), 1..6)), agree).unwrap();
}

const VALUES: [u64; 8] = [0, 1, 5, 0xff, 0x8000_0000, 0xffff_ffff, 0x1_0000_0005, u64::MAX];

fn condition() -> impl Strategy<Value = String> {
    // Of fadvise64's arguments, 1 and 2 have 64 bits and 3 has 32.
    let operand = |arg: u8| select(&VALUES[..if arg == 3 { 6 } else { 8 }]);
    let test = (1..4u8).prop_flat_map(move |arg| {
        let parts = (
            proptest::option::of(operand(arg)),
            select(&["==", "!=", "<", "<=", ">", ">="][..]),
            operand(arg),
        );
        parts.prop_map(move |(mask, operator, value)| {
            format!("arg{arg}{} {operator} {value}", mask.map_or(String::new(), |mask| format!(" & {mask}")))
        })
    });
    test.prop_recursive(3, 8, 2, |inner| {
        (inner.clone(), select(&["&&", "||", "&& !", "|| !"][..]), inner)
            .prop_map(|(a, join, b)| format!("({a} {join} {b})"))
    })
}

#[test]
fn installed_filters_do_what_the_evaluator_says() {
    needs!("python3");
    let lab = Lab::new();
    let calls: Vec<_> =
        VALUES.iter().flat_map(|a| VALUES.iter().flat_map(move |b| VALUES.map(|c| [*a, *b, c]))).collect();
    // On a closed descriptor the call fails with EBADF if the filter lets it through.
    let probe = format!(
        "import ctypes as c, itertools\nlibc = c.CDLL(None, use_errno=True)\nfor args in itertools.product({VALUES:?}, repeat=3):\n \
         libc.syscall(*map(c.c_ulong, ({}, 999, *args))); print({{9: 1, 1: 0}}[c.get_errno()], end='')",
        syscalls::Sysno::fadvise64.id()
    );
    let rule = (select(&["allow", "allow", "deny"][..]), condition())
        .prop_map(|(effect, when)| format!("{effect} syscall fadvise64 when {{ {when} }}"));
    let agree = |rules: Vec<String>| {
        let rules = format!("use std.base except fadvise64\n{}", rules.join("\n"));
        let request = |[a, b, c]: &[u64; 3]| {
            format!("syscall fadvise64 when {{ arg1 == {a} && arg2 == {b} && arg3 == {} }}", *c as u32)
        };
        let run = Run::of(&mut lab.shim(&rules, &[], &["python3", "-c", &probe]));
        prop_assert_eq!(run.ok(), expected(&lab, &rules, calls.iter().map(request)));
        Ok(())
    };
    runner(40).run(&vec(rule, 1..4), agree).unwrap();
}
