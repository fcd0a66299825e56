//! Measures how long `aeepc diff` takes on two policies of 1,000 rules.
//!
//! The new policy never permits more than the old one, so that every run exits with success.

use std::io;

use super::Bench;
use super::tables::Tables;
use super::timing::time_commands;

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let old = policy("", "*");
    let pairs = [
        ("the same rules", old.clone()),
        ("one rule narrower", old.replacen("\"./area7\"", "\"./area7/src\"", 1)),
        ("every allow narrower", policy("/src", "a*")),
    ];
    bench.lab.write("old.aee", old)?;
    let command = |(number, (name, new)): (usize, (&'static str, String))| {
        let file = format!("new-{number}.aee");
        let mut command = bench.command("aeepc");
        command.args(["diff", "old.aee", &file]);
        bench.lab.write(file, new).map(|()| (name, command))
    };
    let commands = pairs.into_iter().enumerate().map(command).collect::<io::Result<Vec<_>>>()?;
    tables.add("comparing", "aeepc diff, 1000 rules each", time_commands(commands, bench.runs.div_ceil(15))?)
}

/// Returns a policy with 1,000 rules of five kinds. `path_suffix` narrows their paths, and `name` is their
/// pattern for tools and branches.
fn policy(path_suffix: &str, name: &str) -> String {
    let five_rules = |n: usize| {
        format!(
            "allow write \"./area{n}{path_suffix}\"\ndeny read \"./area{n}/**/*.key\"\nallow mcp \"server{n}\" tool \"{name}\"\n\
             allow http GET \"https://docs.example/guide{n}{path_suffix}/**\"\n\
             allow git push \"https://forge.example/acme/app{n}\" refs \"refs/heads/{name}\"\n"
        )
    };
    "aee 1\nuse std.base\nuse std.protect\n".to_owned() + &(0..200).map(five_rules).collect::<String>()
}
