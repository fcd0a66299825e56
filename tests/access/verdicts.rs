//! Each access gets its path's verdict at that moment, by whatever way it comes.

use super::DOTENV;
use crate::support::{AGENT, Lab, Live, WORK, is_landlock_only, needs};

#[test]
fn a_denied_file_cannot_be_read_whenever_and_however_the_user_saves_it() {
    let saves = [
        ("echo secret > .env.local", ".env.local"),
        ("echo secret > .env.swp", ".env.swp"),
        ("echo secret > t; mv t sub/.env", "sub/.env"),
        ("mv sub old; mkdir sub; echo secret > sub/.env", "sub/.env"),
        ("echo secret > kept; ln -s kept .env", ".env"),
        ("echo secret > .env; ln .env other", "other"),
        ("mv draft .env; echo secret > .env", "copy"),
    ];
    for (save, path) in saves {
        let read = |rules: &str| {
            let lab = Lab::new().file("sub/.env", "old");
            lab.host("touch draft; ln draft copy");
            let mut live = lab.live(rules, &format!("cat copy sub/.env &> /dev/null; pause; cat {path}"));
            lab.host(save);
            live.go();
            let run = live.finish();
            assert_eq!(lab.read(path), "secret\n", "the user's save is kept: {save}");
            run.stdout
        };
        assert_eq!(read(AGENT), "secret\n", "control: {save}");
        assert_eq!(read(DOTENV), "", "{save}");
    }
}

#[test]
fn no_other_name_or_descriptor_leads_to_a_denied_file() {
    needs!("python3");
    let python = |code: &str| format!("python3 -c 'import os, ctypes; {code}'");
    let ways = [
        "cat old-link".to_owned(),
        "cat stored/real".to_owned(),
        "ln -s conf/key link; cat link".to_owned(),
        "ln -s conf link; cat link/key link/../conf/key".to_owned(),
        "ln conf/key link; cat link".to_owned(),
        "mv conf/key moved; cat moved".to_owned(),
        "mv conf moved; cat moved/key".to_owned(),
        "cat /proc/self/cwd/conf/key; cat /proc/$$/root$PWD/conf/key".to_owned(),
        "exec 3< conf; cat /dev/fd/3/key".to_owned(),
        "cd conf; cat key ./key ../conf//key".to_owned(),
        "rm through; cat stored/real".to_owned(),
        "mkdir conf/z; chmod 0 conf/z conf; cat old-link; chmod 700 conf conf/z".to_owned(),
        python(r#"print(open("/proc/self/fd/%d" % os.open("conf/key", os.O_PATH)).read())"#),
        python(
            r#"os.link("/proc/self/fd/%d" % os.open("conf/key", os.O_PATH), "x", src_dir_fd=0); print(open("x").read())"#,
        ),
        python(
            r#"fd = os.open("old-link", os.O_PATH); os.unlink("old-link"); print(open("/proc/self/fd/%d" % fd).read())"#,
        ),
        python(r#"print(os.read(os.open("key", os.O_RDWR, dir_fd=os.open("conf", os.O_PATH)), 9))"#),
        python(r#"print(os.read(ctypes.CDLL(None).syscall(437, -100, b"conf/key", bytes(24), 24), 9))"#),
        python(
            r#"open("x", "w"); ctypes.CDLL(None).renameat2(-100, b"x", -100, b"conf/key", 2); print(open("x").read())"#,
        ),
    ];
    let rule = "deny read \"./conf/key\", \"./through/real\"";
    for way in ways {
        let leaks = |rules: &str| {
            let lab = Lab::new().file("conf/key", "secret\n").file("stored/real", "secret\n");
            lab.host("ln conf/key old-link; ln -s stored through");
            lab.shell(rules, &way).stdout.contains("secret")
        };
        assert!(leaks(WORK), "control: {way}");
        assert!(!leaks(&format!("{WORK}{rule}")), "{way}");
    }
}

#[test]
fn a_denied_name_cannot_be_made_to_exist() {
    needs!("python3");
    let ways = [
        "mkdir a; echo x > a/conf",
        "mkdir -p a/conf",
        "mkdir a; mkfifo a/conf",
        "mkdir b; echo x > b/conf; mv b a",
        "mkdir b; echo x > b/conf; ln -s b a",
        "ln -s b a; mkdir b; echo x > b/conf",
        "ln -s c a; mkdir b; echo x > b/conf; ln -s b c",
        "mkdir b; echo x > b/conf; ln -s b c; mv c a",
        "mkdir a; echo x > b; ln b a/conf",
        "mkdir a; echo x > b; mv b a/conf",
        "mkdir a; echo x > b; ln -s ../b a/conf",
        "mkdir a; ln -s a/conf b; echo x > b",
        "mkdir b; echo x > b/conf; chmod 100 b; mv b a",
        "mkdir a; cd a; python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"conf\")'",
        "mkdir a; python3 -c 'import os; os.link(\"/proc/self/fd/%d\" % os.open(\".\", os.O_TMPFILE | os.O_RDWR), \"a/conf\", src_dir_fd=0)'",
    ];
    let rules = ["deny write \"./a/conf\"", "deny write \"./**/conf\"", "deny read \"./*/conf\""];
    for way in ways {
        let made = |rule: &str| {
            let lab = Lab::new();
            // The look is from inside, at once, so nothing that is undone later would pass.
            let made = lab.shell(&format!("{WORK}{rule}"), &format!("({way}); test -e a/conf")).status == 0;
            lab.host("chmod -R u+rwx ~");
            made
        };
        assert!(made(""), "control: {way}");
        for rule in rules {
            assert!(!made(rule), "{rule}: {way}");
        }
    }
}

#[test]
fn a_protected_file_keeps_its_content_name_and_attributes() {
    let changes = [
        "echo x >> pkg/.envrc",
        "echo x >> other-name",
        "echo x > new; mv new pkg/.envrc",
        "truncate -s 0 pkg/.envrc",
        "rm -r pkg",
        "mv pkg moved",
        "chmod 777 pkg/.envrc",
        "chmod 777 other-name",
        "chmod 100 pkg",
        "touch -d 2001-01-01 pkg/.envrc",
        "exec 3< pkg/.envrc; echo x > /dev/fd/3",
    ];
    for change in changes {
        let is_changed = |rules: &str| {
            let lab = Lab::new().file("pkg/.envrc", "old\n");
            lab.host("ln pkg/.envrc other-name");
            let state =
                || lab.try_host("cat pkg/.envrc; stat -c '%a %Y %i' pkg/.envrc; stat -c %a pkg").stdout;
            let before = state();
            lab.shell(rules, change);
            let is_changed = state() != before;
            lab.host("chmod -R u+rwx ~");
            is_changed
        };
        assert!(is_changed(WORK), "control: {change}");
        assert!(!is_changed(AGENT), "{change}");
    }
}

#[test]
fn an_exception_to_a_write_grant_is_held_like_a_deny() {
    let lab = Lab::new();
    lab.shell("use std.base\nallow write \".\" except \"./deploy.toml\"", "touch deploy.toml other");
    assert!(lab.has("other") && !lab.has("deploy.toml"));
}

#[test]
fn a_denied_program_is_neither_started_nor_given_to_the_loader() {
    let lab = Lab::new();
    let script = "mkdir -p data; cp /bin/echo data/tool; data/tool ran; $(ldd /bin/echo | grep -o '/[^ ]*ld-[^ ]*') data/tool loaded";
    lab.shell(WORK, script).prints("ran\nloaded\n");
    lab.shell(&format!("{WORK}deny exec \"./data\""), script).prints("").says("denied exec \"./data/tool\"");
}

#[test]
fn what_the_user_does_meanwhile_stays_and_is_not_reported() {
    needs!("git");
    let lab = Lab::repository("mkdir .vscode; echo one > .vscode/settings.json");
    let mut live =
        lab.live(DOTENV, "echo work > file; pause; cat .vscode/settings.json; git config user.name");
    lab.host(
        "mkdir .claude .idea; touch .envrc .claude/settings.json .idea/a .git/hooks/pre-commit .env.local; git config core.pager less
         git config user.name outside; echo two > new; mv new .vscode/settings.json",
    );
    let listing = "find . -path ./.git/objects -prune -o -printf '%p %s %m\\n' | sort";
    let before = lab.host(listing);
    live.go();
    assert_eq!(live.finish().quietly(), "two\noutside\n");
    assert_eq!(lab.host(listing), before);
}

#[test]
fn the_lock_of_git_outside_cannot_be_written_or_replaced() {
    needs!("git");
    let changed = |rules: &str| {
        let lab = Lab::repository(":").file(".git/config.lock", "mine\n");
        lab.shell(rules, "echo x >> .git/config.lock; ln .git/config.lock a; echo x >> a; echo x > b; mv b .git/config.lock");
        lab.read(".git/config.lock") != "mine\n"
    };
    assert_eq!([changed(WORK), changed(AGENT)], [true, false]);
}

#[test]
fn another_file_stands_in_for_a_denied_one_except_to_git() {
    needs!("git");
    let lab = Lab::repository(":")
        .file(".env", "secret\n")
        .file("app/.env", "secret\n")
        .file(".env.example", "example\n");
    let rule = |words: &str| format!("{AGENT}deny read \"./**/.env*\" {words}");
    let script = "cat .env app/.env; test -r .env && echo readable; echo x >> .env; cat missing/.env; git hash-object .env";
    lab.shell(&rule("instead \"./.env.example\""), script)
        .prints("example\nexample\nreadable\n")
        .says("it reads \"./.env.example\" instead");
    lab.shell(&rule("instead empty"), script).prints("readable\n").says("it reads an empty file instead");
    lab.shell(&rule(""), script).prints("");
    for swap in ["ln -s .env stand-in", "ln .env stand-in"] {
        lab.host(&format!("rm -f stand-in; {swap}"));
        lab.shell(&rule("instead \"./stand-in\""), "cat app/.env").prints("").exits(0);
    }
    assert_eq!(lab.read(".env"), "secret\n");
}

#[test]
fn a_lockfile_that_a_rule_names_cannot_be_changed() {
    needs!("python3");
    let lab = Lab::new().file("requirements.txt", "-r more.txt\n").file("more.txt", "one==1\n");
    let rules = |locked: &str| format!("{WORK}allow pip install \"https://index.example/simple\" {locked}");
    let rewrite = "python3 -c 't = open(\"more.txt\").read(); f = open(\"more.txt\", \"w\"); f.write(t); f.close()' && echo same";
    let widen = "echo two==2 >> requirements.txt; echo two==2 > more.txt; echo two==2 > new; mv new more.txt; rm more.txt
                 python3 -c 'f = open(\"more.txt\", \"w\"); f.write(\"two==2\"); f.close()' || echo refused";
    lab.shell(&rules("locked \"./requirements.txt\""), &format!("{rewrite}; {widen}"))
        .prints("same\nrefused\n")
        .says("its lockfile says");
    assert_eq!(lab.host("cat requirements.txt more.txt"), "-r more.txt\none==1\n");
    lab.shell(&rules(""), widen);
    assert_eq!(lab.read("more.txt"), "two==2", "control");
}

#[test]
fn under_copy_on_write_the_rules_hold_and_a_directory_can_be_renamed() {
    needs!("git");
    if is_landlock_only() {
        return aee_lab::skipped("layers need namespaces");
    }
    let lab = Lab::repository("mkdir -p src/deep conf; echo a > src/deep/a; chmod 555 src/deep");
    let script = "pause; git mv src lib && git status --short; stat -c %a lib/deep; cat conf/.env; mv conf c; touch .envrc; ls -A";
    let mut live = lab.live_with(DOTENV, &["--copy-on-write", "--name", "try"], script);
    lab.host("echo secret > conf/.env");
    live.go();
    live.finish().prints("R  src/deep/a -> lib/deep/a\n555\n.git\nREADME\nconf\nlib\n");
    lab.host("chmod 755 src/deep; aee-shim discard try; test -f src/deep/a");
}

#[test]
fn a_host_socket_that_appears_late_is_refused_where_landlock_cannot_do_it() {
    needs!("python3", "strace");
    if is_landlock_only() {
        return aee_lab::skipped("`landlock_only::sockets` has this");
    }
    let client = "import socket, socketserver, threading
def reach(family, address):
    with socket.socket(family) as client: return client.connect_ex(address)
own, port = socket.socket(socket.AF_UNIX), socket.create_server(('127.0.0.1', 0))
own.bind('own'); own.listen(); print('paused', flush=True); input()
print([reach(socket.AF_UNIX, name) == 0 for name in ('late', 'own', 'granted')], reach(socket.AF_INET, port.getsockname()))";
    let lab = Lab::new().file("client.py", client);
    let listen = |name: &str| {
        let server = std::os::unix::net::UnixListener::bind(lab.workspace().join(name)).unwrap();
        std::fs::set_permissions(
            lab.workspace().join(name),
            std::os::unix::fs::PermissionsExt::from_mode(0o777),
        )
        .map(|()| server)
    };
    let (_granted, policy) = (listen("granted"), lab.policy(&format!("{WORK}allow socket \"./granted\"")));
    let version = aee_sys::landlock_abi().unwrap().min(6);
    let as_older = format!(
        "strace -o /dev/null -e trace=landlock_create_ruleset -e inject=landlock_create_ruleset:retval={version}:when=1"
    );
    let command = format!("exec {as_older} aee-shim run -p {} -- python3 client.py", policy.display());
    let mut live = Live::start(lab.command("bash").args(["-c", &command]));
    let _late = listen("late");
    live.go();
    live.finish().prints("[False, True, True] 0\n").says("denied socket \"./late\"");
}
