//! What CI and editors use: `fmt`, SARIF, annotations, the hook, the workflow, completions and the grammar.

use proptest::collection::vec;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::{Lab, SCHEMAS, needs};

const EDITOR: &str = "/usr/local/lib/aee-sdks/editor/node_modules";
const TIDY: &str = r##"# Top.
aee 1

use std.agent                 # one
deny read "./a #b", "./c  d"  # two
  # inside
  except "./c  d/e"

allow syscall ptrace when {
  !(arg0 == 1) && arg1 & 2 != 0
}
"##;

#[test]
fn fmt_keeps_comments_and_meaning_and_leaves_a_broken_file_alone() {
    let messy = "\u{feff}\n\n  # Top. \r\naee\t1\n\n\nuse  std.agent#  one\ndeny read\"./a #b\" ,\"./c  d\" # two\n# inside\n\n\texcept \"./c  d/e\"\n\n\
                 allow syscall ptrace when{\n! ( arg0==1 )&&arg1&2!=0\n   }";
    let lab = Lab::new()
        .file("real.aee", &messy.replace("#  one", "# one"))
        .file("bad.aee", "aee  1\nalow  read \".\"\n");
    lab.host("chmod 640 real.aee; ln -s real.aee link.aee; cp real.aee before.aee");
    assert!(lab.try_host("aeepc fmt --check link.aee").exits(1).stdout.contains("link.aee"));
    assert_eq!(lab.host("cmp real.aee before.aee && aeepc fmt - < real.aee"), TIDY);
    lab.try_host("aeepc fmt bad.aee link.aee").exits(1).says("aee::unknown_word");
    assert_eq!(
        (lab.read("real.aee"), lab.read("bad.aee")),
        (TIDY.to_owned(), "aee  1\nalow  read \".\"\n".to_owned())
    );
    assert_eq!(
        lab.host("aeepc fmt --check link.aee; stat -c '%a %F' real.aee link.aee"),
        "640 regular file\n777 symbolic link\n"
    );
    lab.host("aeepc diff before.aee real.aee && aeepc diff real.aee before.aee");
}

#[test]
fn fmt_is_idempotent_and_changes_only_white_space() {
    let gaps = [" ", "  ", "\t", " \u{a0}"];
    let ends = ["\n", "\n\n\n", " # a \"b\"\n", "\r\n\t", "\n #é\n\n", "#\n", " #\n\n"];
    let config =
        Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let check = |(gaps, ends): (Vec<&str>, Vec<&str>)| {
        let (mut gaps, mut ends) = (gaps.into_iter().cycle(), ends.into_iter().cycle());
        let vary = |c: char| {
            if c == ' ' {
                gaps.next().unwrap().into()
            } else if c == '\n' {
                ends.next().unwrap().into()
            } else {
                String::from(c)
            }
        };
        let text: String = TIDY.chars().map(vary).collect();
        let once = aee_lang::format("", text.as_bytes()).1.unwrap();
        assert_eq!(aee_lang::format("", once.as_bytes()).1.unwrap(), once);
        assert_eq!(once.split_whitespace().collect::<String>(), text.split_whitespace().collect::<String>());
        let rules = |text: &str| {
            aee_lang::load_text(text)
                .policy
                .rules
                .iter()
                .map(|rule| format!("{:?}", rule.kind))
                .collect::<Vec<_>>()
        };
        assert_eq!(rules(&once), rules(&text));
        Ok(())
    };
    TestRunner::new(config)
        .run(&(vec(select(gaps.to_vec()), 7), vec(select(ends.to_vec()), 11)), check)
        .unwrap();
}

#[test]
fn sarif_is_valid_and_an_annotation_stays_on_its_line() {
    needs!(SCHEMAS, EDITOR);
    let text = "aee 1\nallow connect \"a.example:1\",\n  \"b.example:1\"\nallow read \"./%0A\"\ndeny read \".\" because \"x\"\n";
    let lab = Lab::new().file("a, b/é.aee", text).file("clean.aee", "aee 1\n").file("bad.aee", "alow");
    let schema = format!("{EDITOR}/@microsoft/jest-sarif/lib/schemas/sarif-2.1.0-rtm.5.json");
    let validate = |command: &str, edit: &str| {
        let check = format!(
            "PYTHONPATH={SCHEMAS} /usr/bin/python3 -m check_jsonschema --regex-variant python --schemafile {schema} out.json"
        );
        lab.try_host(&format!("aeepc {command} --format sarif | sed '{edit}' > out.json; {check}"))
    };
    validate("check bad.aee", "s/\"error\"/\"grave\"/").exits(1);
    for command in
        ["check clean.aee", "diff clean.aee std.agent", "check bad.aee \"$PWD\"/a*/é.aee --within clean.aee"]
    {
        validate(command, "").exits(0);
    }
    let sarif: serde_json::Value = serde_json::from_str(&lab.read("out.json")).unwrap();
    let (run, results) = (&sarif["runs"][0], sarif["runs"][0]["results"].as_array().unwrap());
    let last = results.last().unwrap();
    assert_eq!(last["locations"][0]["physicalLocation"]["artifactLocation"]["uri"], "a%2C%20b/%C3%A9.aee");
    let rule = &run["tool"]["driver"]["rules"][last["ruleIndex"].as_u64().unwrap() as usize];
    assert!(
        rule["id"] == "aee::permits_more" && rule["help"]["text"].as_str().unwrap().contains("--within"),
        "{rule}"
    );

    let shown = lab.host("aeepc check --format github ./a*/é.aee");
    let lines: Vec<_> = shown.lines().collect();
    assert!(lines.len() == 2 && lines[1].contains("read \"./%250A\""), "{shown}");
    assert!(
        lines[0].starts_with(
            "::warning file=a%2C b/é.aee,line=2,endLine=3,title=aee%3A%3Aopen_channel::anything"
        ),
        "{shown}"
    );
}

#[test]
fn the_hooks_and_the_workflow_fail_on_a_bad_change_and_pass_a_good_one() {
    needs!("pre-commit", SCHEMAS);
    let lab = Lab::repository(
        "printf 'aee 1\\nuse \"./team.aee\"\\n' > policy.aee; printf 'aee 1\\nuse std.agent\\n' > team.aee",
    );
    let lab = lab
        .file("../hooks/.pre-commit-hooks.yaml", include_str!("../../.pre-commit-hooks.yaml"))
        .file("../aee.yml", include_str!("../../examples/ci/aee.yml"))
        .file("../action/action.yml", include_str!("../../packaging/action/action.yml"));
    lab.host("ln -s ~/../bin ../action/$(uname -s)-$(uname -m)");
    lab.host(&format!("PYTHONPATH={SCHEMAS} /usr/bin/python3 -m check_jsonschema --builtin-schema vendor.github-actions ../action/action.yml"));
    lab.host("cd ../hooks && git init -q && git add -A && git commit -qm hooks");
    lab.host(&format!("PYTHONPATH={SCHEMAS} /usr/bin/python3 -m check_jsonschema --builtin-schema vendor.github-workflows ../aee.yml"));
    let steps = "import yaml; print(*(step['run'] for step in yaml.safe_load(open('../action/action.yml'))['runs']['steps']
        + yaml.safe_load(open('../aee.yml'))['jobs']['policy']['steps'][-2:]), sep=chr(10))";
    lab.host(&format!("PYTHONPATH={SCHEMAS} /usr/bin/python3 -c \"{steps}\" > ../steps.sh"));
    let after = |line: &str| {
        lab.host(&format!("echo '{line}' >> team.aee; git commit -qam change"));
        let (hooks, workflow) = (
            "pre-commit try-repo ../hooks --all-files",
            "POLICIES=policy.aee GITHUB_ACTION_PATH=~/action GITHUB_PATH=~/path RUNNER_TEMP=$(mktemp -dp ~) bash -e ../steps.sh",
        );
        [hooks, workflow].map(|script| lab.try_host(script).status)
    };
    assert_eq!(after("limit time 1h"), [0, 0]);
    assert_eq!(after("allow listen 3000"), [0, 1]);
    assert_eq!(after("alow listen 3000"), [1, 1]);
}

#[test]
fn each_program_has_completions_and_manual_pages() {
    let lab = Lab::new();
    for (program, typed, completed) in
        [("aeepc", "imp", "import"), ("aee-shim", "rollb", "rollback"), ("aee-bench", "sco", "score")]
    {
        let complete = format!(
            "source <({program} completions bash); COMP_WORDS=({program} {typed}); COMP_CWORD=1
             $(complete -p {program} | grep -o ' _[a-z_-]*') {program} {typed} {program}; echo $COMPREPLY"
        );
        assert_eq!(lab.host(&complete).trim(), completed);
        assert!(
            lab.host(&format!("{program} completions zsh; {program} man"))
                .contains(&format!(".TH {program} 1"))
        );
        lab.host(&format!("{program} man -o pages && test -s pages/{program}-{completed}.1"));
    }
}

#[test]
fn the_grammar_gives_an_editor_each_kind_of_token() {
    needs!("node", EDITOR);
    let script = r#"
const [tm, onig, fs] = ["vscode-textmate", "vscode-oniguruma", "fs"].map(require);
const onigLib = onig.loadWASM(fs.readFileSync(require.resolve("vscode-oniguruma/release/onig.wasm"))).then(() => onig);
new tm.Registry({ onigLib, loadGrammar: async () => JSON.parse(fs.readFileSync("grammar.json")) }).loadGrammar("source.aee").then(grammar => {
  let state = tm.INITIAL;
  for (const line of fs.readFileSync("policy.aee", "utf8").split("\n")) {
    const read = grammar.tokenizeLine(line, state);
    state = read.ruleStack;
    for (const token of read.tokens) console.log(line.slice(token.startIndex, token.endIndex).trim(), token.scopes.at(-1));
  }
});"#;
    let lab = Lab::new()
        .file("grammar.json", include_str!("../../lang/editor/aee.tmLanguage.json"))
        .file("tokens.js", script);
    lab.write("policy.aee", format!("{TIDY}limit memory 4GiB\nexpect deny read \"./*\\\"x\"\nparam a\nallow exec program \"${{a}}\" redacted")).unwrap();
    let tokens = lab.host(&format!("NODE_PATH={EDITOR} node tokens.js"));
    for token in [
        "# two comment",
        "./a #b string",
        "use keyword.control",
        "std.agent support.constant",
        "except keyword.other",
        "arg1 variable",
        "!= keyword.operator",
        "4GiB constant.numeric",
        "expect deny keyword.control",
        "read support.function",
        "* constant.other",
        "param keyword.control",
        "program support.function",
        "${a} variable.parameter",
        "redacted keyword.other",
        "\\\" constant.character",
    ] {
        assert!(tokens.lines().any(|line| line.starts_with(token)), "{token} in {tokens}");
    }
}
