//! How checking grows with the number of rules.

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
