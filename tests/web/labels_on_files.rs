//! Files as the sources of labels, and the marks that carry a label to a later run.

use crate::support::{AGENT, Lab, Live, WORK};

const RULES: &str = "label private on read \"./customers\"\ndeny command \"uname\" after private\n";
/// Prints whether the rule that waits for the label applies.
const PROBE: &str = "if uname >/dev/null 2>&1; then echo open; else echo shut; fi";

fn lab() -> Lab {
    Lab::new().file("customers/list", "names\n").file("notes", "notes\n")
}

/// Runs `script` in a sandbox of its own, and returns whether that ends with the label.
#[track_caller]
fn gives_label(lab: &Lab, script: &str) -> bool {
    let run = lab.shell(&format!("{WORK}{RULES}"), &format!("({script}) >/dev/null || echo failed\n{PROBE}"));
    assert!(["open\n", "shut\n"].contains(&run.stdout.as_str()), "{script}: {run:#?}");
    assert_eq!(run.stderr.contains("gained the label private"), run.stdout == "shut\n", "{run:#?}");
    run.stdout == "shut\n"
}

#[test]
fn every_way_to_a_source_gives_its_label_and_no_other_access_does() {
    let made = "ln -s customers/list soft; ln customers/list hard; cp /bin/true customers/run
        echo '#!customers/run' > script; chmod +x script";
    for script in [
        "cat notes",
        "ls; stat customers/list",
        "test -r customers/list",
        "! cat customers/none",
        "ln -s customers to",
    ] {
        assert!(!gives_label(&lab(), script), "{script}");
    }
    for script in [
        "cat customers/list",
        "ls customers",
        "./script",
        "cat soft",
        "cat hard",
        "customers/run",
        "ln -s customers to; cat to/list",
        "cd customers; cat ../customers/./list",
        "mv customers elsewhere",
        "ln customers/list other",
        r#"python3 -c 'import os; open("/proc/self/fd/%d" % os.open("customers/list", os.O_PATH)).read()'"#,
    ] {
        let lab = lab();
        lab.host(made);
        assert!(gives_label(&lab, script), "{script}");
    }
}

#[test]
fn a_source_cannot_be_laundered_through_an_earlier_run() {
    let mapped = r#"python3 -c 'import mmap, os; file = open("copy", "w+b"); file.truncate(6); view = mmap.mmap(file.fileno(), 6); os.closerange(3, 20); view[:] = open("customers/list", "rb").read()'"#;
    for (first, file) in [
        ("cp customers/list copy", "copy"),
        ("cat customers/list > copy", "copy"),
        ("exec 3> copy; for n in $(seq 200); do : > n$n; done; cat customers/list >&3", "copy"),
        (mapped, "copy"),
        ("cp customers/list /tmp/copy; mv /tmp/copy copy; chmod 400 copy", "copy"),
        ("cat customers/list; (umask 277; cat customers/list > copy)", "copy"),
        ("mv customers/list moved", "moved"),
        ("mv customers moved", "moved/list"),
        ("ln customers/list other; rm customers/list", "other"),
        (
            "cp customers/list copy; ! python3 -c 'import os; os.removexattr(\"copy\", \"user.aee.label.private\")'",
            "copy",
        ),
    ] {
        let lab = lab();
        assert!(gives_label(&lab, &format!("echo before > early; {first}")), "{first}");
        assert_eq!(lab.read(file), "names\n", "{first}");
        assert!(!gives_label(&lab, "cat notes early; ls"), "{first}");
        assert!(gives_label(&lab, &format!("cat {file}")), "{first}");
        assert!(gives_label(&lab, &format!("mv {file} renamed; cat renamed")), "{first}");
    }
}

#[test]
fn a_cache_carries_a_label_too() {
    let (lab, rules) = (lab(), format!("{WORK}{RULES}cache \"~/.kept\"\n"));
    lab.shell(&rules, &format!("cp customers/list ~/.kept; {PROBE}")).prints("shut\n");
    lab.shell(&rules, &format!("{PROBE}; cat ~/.kept/list; {PROBE}"))
        .prints("open\nnames\nshut\n")
        .says("from an earlier run");
}

#[test]
fn the_link_that_names_a_source_stays() {
    let lab = Lab::new().file("data/list", "names\n");
    lab.host("ln -s data customers");
    let run = lab.shell(&format!("{WORK}{RULES}"), &format!("cat data/list; {PROBE}; rm customers"));
    run.prints("names\nshut\n").says("named through that link");
    assert!(lab.has("customers"));
    lab.shell(WORK, "rm customers").exits(0);
}

#[test]
fn a_tracked_source_makes_gits_objects_a_source() {
    let rules = format!("{AGENT}{RULES}");
    let script = format!("git show HEAD:README >/dev/null; {PROBE}");
    let tracked = Lab::repository("mkdir customers; echo names > customers/list");
    tracked.shell(&rules, &script).prints("shut\n").says("git tracks \"./customers/list\"");
    Lab::repository("true").file("customers/list", "names\n").shell(&rules, &script).prints("open\n");

    let many = "mkdir many; (cd many; seq -f 'a-name-that-makes-the-index-large-%g' 6000 | xargs touch)";
    for setup in [many, "git config core.splitIndex true"] {
        let lab = Lab::repository(&format!("mkdir customers; echo names > customers/list; {setup}"));
        lab.shell(&rules, &script).prints("shut\n");
    }
    let inner = "git init -q inner; cd inner; mkdir customers; echo names > customers/list; git add -A
        git -c user.name=t -c user.email=t@example.com commit -qm one";
    let script = format!("git -C inner show HEAD:customers/list; {PROBE}");
    for source in ["./inner/customers", "./**/customers"] {
        let rules = rules.replace("./customers", source);
        Lab::repository(&format!("({inner})")).shell(&rules, &script).prints("names\nshut\n");
    }
}

#[test]
fn a_ceilings_marks_count_for_a_policy_without_labels() {
    let lab = lab().file("../ceiling.aee", &format!("aee 1\n{WORK}{RULES}"));
    assert!(gives_label(&lab, "cp customers/list copy"));
    let rules = format!("{WORK}deny read \"./customers\"\n");
    let within =
        |script: &str| lab.shell_with(&rules, &["--within", "../ceiling.aee"], &format!("{script}; {PROBE}"));
    within("cat notes").prints("notes\nopen\n");
    within("cat copy").prints("names\nshut\n").says("ceiling.aee");
    lab.shell(&rules, &format!("cat copy; {PROBE}")).prints("names\nopen\n");
}

#[test]
fn rules_on_files_begin_with_the_label_and_an_open_writer_keeps_the_source_shut() {
    let lab = lab().file("public/page", "");
    let rules =
        format!("{WORK}{RULES}deny write \"./public\" after private\ndeny read \"./notes\" after private\n");
    let script = "echo one > public/page; cat notes; ln public/page twin; cat customers/list
        for file in public/page public/new twin; do echo two 2>/dev/null > $file || echo refused; done; cat notes";
    lab.shell(&rules, script)
        .prints("notes\nnames\nrefused\nrefused\nrefused\n")
        .says("policy.aee:7 after private");
    assert_eq!(lab.read("public/page"), "one\n");

    let script = "exec 3> public/open; cat customers/list >&3; echo $?; exec 3>&-; cat customers/list";
    lab.shell(&rules, script).prints("1\nnames\n").says("\"./public/open\", which is still open");
    assert_eq!(lab.read("public/open"), "");
}

#[test]
fn the_reader_and_the_user_are_told_which_read_gave_the_label() {
    let lab = lab();
    let script = "echo started; cat customers/list 2>&1 >/dev/null | cat > heard; echo names; read -r _";
    let mut live = Live::start(&mut lab.shim(
        &format!("{WORK}{RULES}"),
        &["--name", "box", "--audit", "../log"],
        &["bash", "-c", script],
    ));
    assert_eq!(live.line(), "names\n");
    let cause = "read \"./customers/list\" (policy.aee:4)";
    let notice = format!(
        "aee: gained the label private by {cause}; from now on: deny command \"uname\" (policy.aee:5)\n"
    );
    assert_eq!(lab.read("heard"), notice);
    assert!(lab.host("aee-shim ps").contains(&format!("label private: by {cause}")));
    live.finish().says(&notice);
    let gains =
        Vec::from_iter(lab.events("../log").into_iter().filter(|event| event["activity_name"] == "Label"));
    assert_eq!(Vec::from_iter(gains.iter().map(|event| &event["unmapped"]["aee"]["label"])), ["private"]);
    assert!(lab.host("aee-shim report ../log").contains(&format!("private, by {cause}")));
}

#[test]
fn a_label_belongs_to_every_command_of_a_sandbox_and_outlasts_a_reload() {
    let lab = lab();
    let sandbox = lab.start("box", &format!("{WORK}{RULES}"), &[]);
    sandbox.exec(PROBE).prints("open\n");
    sandbox.exec("cat customers/list").prints("names\n").says("gained the label private");
    sandbox.exec(PROBE).prints("shut\n");
    lab.policy(&format!("{WORK}{RULES}deny command \"id\" after private\n"));
    lab.host("aee-shim reload box");
    sandbox.exec(&format!("{PROBE}; id")).prints("shut\n").exits(126);
    lab.policy(WORK);
    lab.try_host("aee-shim reload box").exits(1).says("a label is gone");
}

#[test]
fn the_user_lists_and_clears_marks() {
    let lab = lab();
    assert!(gives_label(&lab, "mkdir sub; cp customers/list sub/copy"));
    assert_eq!(lab.host("aee-shim labels"), "private  ./sub/copy\n");
    lab.host("aee-shim labels --clear private sub");
    assert!(!gives_label(&lab, "cat sub/copy"));
}
