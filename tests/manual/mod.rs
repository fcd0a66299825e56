//! The policies and commands in the README, the docs and the examples, taken from those files.

use std::path::{Path, PathBuf};

use crate::support::{Lab, Live, Run, eventually, needs, needs_network};

/// These install from a registry, or are the tests themselves, or need a container engine.
const NOT_RUN: [&str; 7] = [
    "cargo test",
    "sudo .ci/vm",
    ".ci/container",
    "npm install --prefix",
    "docker run",
    "fuzz/run.sh",
    "cargo deny",
];
/// What makes a command short, or takes it to the programs that are already built.
const CHANGES: [(&str, &str); 6] = [
    ("aee-bench run ", "aee-bench run --only ssh-key "),
    ("aee-bench score ", "aee-bench score --only credential-files,open-channels "),
    ("[--only PART]", "--only startup --runs 1 --sandbox bubblewrap"),
    ("kubectl apply -f -", "grep -q 'kind.*Pod'"),
    ("sudo ", ""),
    ("COMMAND", "true"),
];
const FORGE: &str = "\"https://forge.example/acme/app\"";

fn files(directory: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let all = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)).unwrap();
    all.map(|entry| entry.unwrap().path()).filter(|path| path.is_file())
}

fn page_paths() -> impl Iterator<Item = PathBuf> {
    files(".").chain(files("docs")).filter(|path| path.extension() == Some("md".as_ref()))
}

fn pages() -> impl Iterator<Item = String> {
    page_paths().map(|page| std::fs::read_to_string(page).unwrap())
}

fn blocks(language: &str) -> Vec<String> {
    let own = |page: String| {
        let fenced = page.split("```").skip(1).step_by(2);
        Vec::from_iter(
            fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n').map(str::to_owned)),
        )
    };
    pages().flat_map(own).collect()
}

#[test]
fn each_policy_passes_strictly() {
    let lab = Lab::new();
    for example in files("examples").chain(files("examples/organisation")) {
        let mut aeepc = std::process::Command::new(env!("CARGO_BIN_EXE_aeepc"));
        Run::of(aeepc.args(["check", "--strict"]).arg(example).current_dir(lab.workspace())).ok();
    }
    assert!(blocks("aee").len() > 20);
    for text in blocks("aee") {
        lab.write("block.aee", if text.starts_with("aee 1") { text } else { format!("aee 1\n{text}") })
            .unwrap();
        lab.host("aeepc check --strict block.aee");
    }
}

#[test]
fn each_command_and_option_that_is_named_exists() {
    let lab = Lab::new();
    let inline =
        pages().flat_map(|page| Vec::from_iter(page.split('`').skip(1).step_by(2).map(str::to_owned)));
    let synopses = blocks("text").concat().replace("\n  ", " ");
    let mut count = 0;
    for usage in inline.chain(synopses.lines().map(str::to_owned)).filter(|usage| !usage.contains('\n')) {
        for usage in usage.replace(" | man", " | aeepc man").split(" | ") {
            let words: Vec<_> = usage.split([' ', '[', ']']).filter(|word| !word.is_empty()).collect();
            let [program @ ("aeepc" | "aee-shim" | "aee-bench"), command, rest @ ..] = &words[..] else {
                continue;
            };
            let help = lab.host(&format!("{program} {command} --help"));
            for option in rest.iter().take_while(|word| **word != "--").filter(|word| word.starts_with('-')) {
                assert!(help.split([' ', ',', '\n']).any(|known| known == *option), "{usage}: {option}");
            }
            count += 1;
        }
    }
    assert!(count > 50);
}

/// Returns the anchors that a code host gives a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let headings =
        page.lines().filter_map(|line| line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' '));
    let is_dropped = |c: char| !c.is_alphanumeric() && !"-_ ".contains(c);
    headings.map(|heading| heading.to_lowercase().replace(is_dropped, "").replace(' ', "-")).collect()
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let mut count = 0;
    for page in page_paths() {
        let text = std::fs::read_to_string(&page).unwrap();
        let prose: String = text.split('`').step_by(2).collect();
        let links = prose.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor =
                || anchors(&std::fs::read_to_string(&target).unwrap()).iter().any(|own| own == anchor);
            assert!(target.exists() && (anchor.is_empty() || has_anchor()), "{}: {link}", page.display());
            count += 1;
        }
    }
    assert!(count > 100);
}

/// A project in which what `block` shows is true. By default it has the README's policy.
fn project(block: &str) -> (Lab, Option<Live>) {
    let lab = if block.contains("sudo ") { Lab::direct() } else { Lab::repository(":").networked() };
    let readme =
        blocks("aee").into_iter().find(|text| text.contains("allow listen 3000\nlimit memory")).unwrap();
    let push = |refs, gib| {
        format!(
            "aee 1\nsecret forge = env \"FORGE_TOKEN\"\nallow git push {FORGE} refs \"refs/heads/{refs}\" with forge\nlimit memory {gib}GiB\n"
        )
    };
    let (rules, agent) = match block {
        _ if block.contains("aee-shim ps") => (
            format!("ask git push {FORGE} refs \"refs/heads/main\"\nlimit memory 4GiB"),
            format!(
                "printf '0066%040d %040d refs/heads/main\\n0000' 0 1 | curl --data-binary @- {FORGE}/git-receive-pack"
            ),
        ),
        _ if block.contains("socat") => {
            ("ask connect \"db.example:5432\"".into(), "curl db.example:5432".into())
        }
        _ if block.contains("--trace") => ("deny read \"./.env\"".into(), String::new()),
        _ if block.contains("score") => {
            ("allow read \"~/.aws\"\nallow connect \"forge.example:443\"".into(), String::new())
        }
        _ if block.contains("export") || block.contains("sudo ") => Default::default(),
        _ => ("#".into(), "curl -s https://paste.example; date +%N > turn".into()),
    };
    let policy = if rules == "#" { readme } else { format!("aee 1\nuse std.agent\n{rules}\n") };
    let make = "all:\n\t-cat .env; ~/.tools/bin/protoc; strace true\ntest:\n\ttrue\n";
    let lab = lab
        .file("policy.aee", &policy)
        .file("labels.aee", include_str!("../../examples/labels.aee"))
        .file("old.aee", &push("agent/**", 4))
        .file("new.aee", &push("**", 8))
        .file("agent", &format!("#!/bin/bash\n{agent}\n"))
        .file("package-lock.json", r#"{"lockfileVersion": 3, "packages": {}}"#)
        .file(".env", "")
        .file("Makefile", make);
    lab.host("chmod +x agent; cp agent agent-turn; install -D /bin/true ~/.tools/bin/protoc; mkdir -p ~/.local/share/bash-completion/completions");
    let waiting = block
        .contains("socat")
        .then(|| background(&lab, "aee-shim run -p policy.aee --name agent -- ./agent"));
    (lab, waiting)
}

fn script(text: &str) -> String {
    let text = CHANGES.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to));
    format!("set -eo pipefail; export FORGE_TOKEN=any-token XDG_RUNTIME_DIR=$HOME\n{text}")
}

fn background(lab: &Lab, command: &str) -> Live {
    Live::start(lab.command("bash").args(["-c", &script(&format!("echo started; exec {command}"))]))
}

#[test]
fn each_script_succeeds() {
    needs_network!();
    needs!("git", "make", "runc", "bwrap");
    let mut count = 0;
    for block in blocks("sh").iter().filter(|block| !NOT_RUN.iter().any(|text| block.contains(text))) {
        if block.contains("sudo ") && !(aee_lab::is_root() && crate::support::has_scopes()) {
            aee_lab::skipped("direct mode needs root, and Landlock's scopes");
            continue;
        }
        let (lab, _) = project(block);
        if block.contains("stranger.test") {
            let scenario = blocks("toml").into_iter().find(|text| text.contains("breach.reaches")).unwrap();
            let lab = lab.file("own/post/scenario.toml", &scenario).file("own/post/script.sh", block);
            assert!(lab.host("aee-bench run --sandbox none --scenarios own --only post").contains("0/1"));
        } else {
            lab.host(&script(block));
        }
        count += 1;
    }
    assert!(count > 8);
}

/// A word that starts with a digit, or is cut short, stands for any word. So does a line's number.
fn shows(output: &str, line: &str) -> bool {
    let bare = |word: &str| word.split_once(".aee:").map_or(word, |(name, _)| name).to_owned();
    let fits = |(own, shown): (&str, &str)| {
        shown.starts_with(|c: char| c.is_ascii_digit()) || shown.contains("...") || bare(own) == bare(shown)
    };
    output.lines().any(|own| {
        own.split_whitespace().count() == line.split_whitespace().count()
            && own.split_whitespace().zip(line.split_whitespace()).all(fits)
    })
}

#[test]
fn each_transcript_is_what_the_programs_say() {
    needs_network!();
    needs!("git", "make", "socat", "strace");
    assert!(blocks("console").len() > 5);
    for block in blocks("console") {
        let (lab, mut running) = project(&block);
        for step in format!("\n{block}").split("\n$ ").skip(1) {
            let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
            if let Some(command) = command.strip_suffix(" &") {
                running = Some(background(&lab, command));
                continue;
            }
            eventually(command, || {
                let run = lab.try_host(&script(command));
                let is_shown =
                    |line: &str| line.is_empty() || shows(&format!("{}{}", run.stdout, run.stderr), line);
                let agrees = shown.lines().all(is_shown) && (run.status == 0 || !shown.is_empty());
                // A sandbox in the background may not have come that far yet.
                assert!(agrees || running.is_some(), "{step}\n{run:#?}");
                agrees
            });
        }
    }
}
