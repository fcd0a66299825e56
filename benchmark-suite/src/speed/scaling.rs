//! How checking grows with the number of rules, and what comparing costs.

use std::io;

use super::Bench;
use super::timing::{Timed, compare};

pub fn measure(bench: &Bench, runs: usize) -> io::Result<Vec<Timed>> {
    let command = |rules: usize| {
        let name = format!("rules-{rules}.aee");
        std::fs::write(bench.workspace().join(&name), policy(rules))?;
        let mut command = bench.command(bench.programs.join("aeepc"));
        command.arg("check").arg(name);
        Ok((format!("{rules} rules, {} expectations", rules / 5), command))
    };
    compare([1_000, 10_000].into_iter().map(command).collect::<io::Result<_>>()?, runs)
}

/// The new policy never permits more, so that each run succeeds.
pub fn comparing(bench: &Bench, runs: usize) -> io::Result<Vec<Timed>> {
    let old = mixed("", "*");
    let pairs = [
        ("the same rules", old.clone()),
        ("one rule narrower", old.replacen("\"./area7\"", "\"./area7/src\"", 1)),
        ("every allow narrower", mixed("/src", "a*")),
    ];
    std::fs::write(bench.workspace().join("old.aee"), old)?;
    let command = |(number, (name, new)): (usize, (&str, String))| {
        let file = format!("new-{number}.aee");
        std::fs::write(bench.workspace().join(&file), new)?;
        let mut command = bench.command(bench.programs.join("aeepc"));
        command.args(["diff", "old.aee", &file]);
        Ok((name.to_owned(), command))
    };
    compare(pairs.into_iter().enumerate().map(command).collect::<io::Result<_>>()?, runs)
}

/// 1,000 rules of five kinds. `below` narrows their paths, and `name` is their pattern for names.
fn mixed(below: &str, name: &str) -> String {
    let five = |n: usize| {
        format!(
            "allow write \"./area{n}{below}\"\ndeny read \"./area{n}/**/*.key\"\nallow mcp \"server{n}\" tool \"{name}\"\n\
             allow http GET \"https://docs.example/guide{n}{below}/**\"\n\
             allow git push \"https://forge.example/acme/app{n}\" refs \"refs/heads/{name}\"\n"
        )
    };
    "aee 1\nuse std.base\nuse std.protect\n".to_owned() + &(0..200).map(five).collect::<String>()
}

fn policy(rules: usize) -> String {
    let five = |n: usize| {
        format!(
            "allow write \"./area{n}\"\ndeny read \"./area{n}/**/*.key\"\nallow connect \"host{n}.example:443\"\n\
             allow connect \"10.{}.{}.0/24:5432\"\nallow env \"NAME_{n}\"\nexpect deny read \"./area{n}/deep/a.key\"\n",
            n / 256,
            n % 256
        )
    };
    "aee 1\nuse std.base\n".to_owned() + &(0..rules / 5).map(five).collect::<String>()
}
