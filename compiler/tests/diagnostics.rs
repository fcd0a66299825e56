//! Keeps one snapshot for each diagnostic code, with the source beside what a person is shown.

#![cfg(test)]

use aee_lang::{Code, File, Files, Places};
use aee_load::render::human;
use aee_load::{compile, widening_diagnostics};
use aee_plan::Architecture;
use aee_review::review;

/// The ceiling for an example that has no mistake of its own.
const OUTER: &str = r#"aee 1
allow read "."
deny read "./keys"
allow connect "*.example:5432" trusted
deny connect "10.0.0.0/8"
limit memory 4GiB"#;

/// Stands in for the disk, with the modules that the examples use.
struct FakeFiles;

impl Files for FakeFiles {
    fn read(&mut self, _: &str, _: &str, path: &str) -> std::io::Result<File> {
        match path {
            "./team.aee" => Ok(file("team.aee", b"aee 1\nuse \"./policy.aee\"\n")),
            "./plain.aee" => Ok(file("plain.aee", b"aee 1\nallow listen 1\n")),
            "./policy.aee" => Ok(file("policy.aee", b"")),
            _ => Err(std::io::Error::other("No such file or directory")),
        }
    }
}

fn file(name: &str, bytes: &[u8]) -> File {
    File { id: name.into(), name: name.into(), bytes: bytes.into() }
}

/// Checks a policy, and returns its diagnostics' codes and their rendered text.
fn check_and_render(bytes: &[u8]) -> (Vec<Code>, String) {
    let places = Places {
        programs: None,
        workspace: "/w".into(),
        home: "/h".into(),
        repository: vec!["/w/.git".into()],
        variables: Default::default(),
    };
    let mut compiled =
        review(compile(vec![file("policy.aee", bytes)], &mut FakeFiles, Architecture::X86_64), &places);
    if compiled.diagnostics.is_empty() && !compiled.policy.label_sources.is_empty() {
        compiled.diagnostics =
            aee_review::leaks(&compiled.policy, &["private".into()], &[], &places).unwrap();
    } else if compiled.diagnostics.is_empty() {
        let outer = aee_lang::load(vec![file("outer.aee", OUTER.as_bytes())], &mut FakeFiles).policy;
        compiled.diagnostics = widening_diagnostics(&outer, &compiled.policy, &places);
    }
    (
        compiled.diagnostics.iter().map(|found| found.code).collect(),
        human(&compiled.diagnostics, &compiled.policy.sources, false),
    )
}

/// Returns a policy that gives only `code`. There is no wildcard arm, so a new code does not compile until it
/// has an example.
fn example(code: Code) -> Vec<u8> {
    let rules: &str = match code {
        Code::Encoding => return b"aee 1\n# caf\xe9\n".into(),
        Code::MissingVersion => return b"use std.base\n".into(),
        Code::UnknownVersion => return b"aee 2\npermit everything\n".into(),
        Code::TooLarge => "allow listen 1000-9000",
        Code::TooDeep => &format!("allow syscall read when {{ {}arg0 == 1 }}", "!".repeat(65)),
        Code::BadCharacter => "allow read \"./a\";\n# fine\u{202e}\ndeny read \"./\x1b[2Jb\"",
        Code::BadQuotes => "allow read “./src”\nallow read './src'\nallow read \"./src",
        Code::BadEscape => r#"allow read ".\src""#,
        Code::Syntax => {
            "allow read ./src\nallow read \"./a\" \"./b\"\ndeny read\nallow syscall read when { arg0 == 1\nset env \"CI\" \"1\"\n\
             allow mcp \"a\" tool read\nallow mcp \"a\" tool \"b\", prompt \"c\"\nroute model \"a\""
        }
        Code::UnknownWord => {
            "alow read \".\"\ndeny conect \"a.example:1\"\nallow read \".\" optinal\npermit read \".\""
        }
        Code::Unsupported => {
            "ask read \"./notes\"\nallow connect udp \"a.example:1\" by \"dig\"\ndeny read \"./${STAGE}/keys\""
        }
        Code::BadModifier => "allow read \".\" optional optional\ndeny connect \"a.example\" trusted",
        Code::BadPath => {
            "deny read \"**/.env\", \"./a/../b\", \"./**.key\", \"$HOME/.ssh\"\ncache \"~/.cache/*\"\ndeny exec \"terraform\""
        }
        Code::BadHost => {
            "allow connect \"https://api.example/v1\", \"api.*.example:443\", \"10.0.0.1/8:22\", \"::1:80\", \"127.1:80\""
        }
        Code::BadUrl => {
            r#"allow git fetch "git@forge.example:acme/app"
allow http GET "https://a.example/b?c=d", "https://me:pw@a.example/", "https://a.example/b/%2e%2e/c", "https://a.example/b**"
allow npm install "https://*.example"
allow model "large", "https://models.example/v1/chat/completions"
secret a = file "~/a.json" field "a" into "~/.a" refresh "http://login.example/token" field "r""#
        }
        Code::BadName => {
            r#"deny git push "https://forge.example/acme/app" refs "main"
allow pip install "https://packages.example" packages "requests==2.0"
allow mcp "my files" tool "*"
deny mcp "files" resource "/srv/keys", "file:///srv/../keys", "notes://a?b""#
        }
        Code::BadParameter => {
            "param a\nparam b = \"x\"\nparam b\nuse std.base tmp \"x\"\nuse std.base exept \"/tmp\""
        }
        Code::UnknownSecret => r#"allow git fetch "https://forge.example/acme/app" with forge"#,
        Code::Shadowed => {
            r#"allow connect "forge.example:443" trusted
allow git fetch "https://forge.example/acme/app"
allow http GET "https://packages.example/**" trusted
allow npm install "https://packages.example" packages "left-pad"
allow http POST "https://models.example/v1/responses" trusted
allow model "https://models.example/v1" models "small" trusted"#
        }
        Code::OpenChannel => {
            r#"allow connect "forge.example:443"
allow http POST "https://chat.example/api/post"
allow http GET "https://*.pages.example/guide/**"
allow graphql mutation "https://api.example/graphql" fields "addComment"
allow a2a send, webhook "https://agent.example"
allow model "https://models.example/v1""#
        }
        Code::BroadGrant => {
            r#"allow read "~"
allow write "/"
allow read "~/.config"
allow env "*"
allow env "AWS_*"
allow socket "/var/run/docker.sock"
allow socket "/run/user/1001"
allow syscall @kernel"#
        }
        Code::NeverApplies => {
            r#"use std.agent
allow write "./src", "./.vscode"
allow git fetch "https://forge.example/acme/*"
deny connect "*.example"
deny read "./a" except "./*"
allow syscall ptrace when { arg0 == 1 && arg0 == 2 }"#
        }
        Code::PermitsMore => "allow read \"./src\", \"./keys/old\"\nlimit memory 8GiB",
        Code::MayPermitMore => "allow connect \"db.example:5432\" trusted\nlimit memory 1GiB",
        Code::BadPort => "allow connect \"db.example\"\nallow listen 70000",
        Code::BadVariable => "allow env \"CI=1\"",
        Code::BadDuration => "limit time 30",
        Code::BadQuantity => {
            "limit memory 4G\nlimit memory 4 GiB\nlimit gpu memory 512\nlimit cpu 500m\nlimit cpu 0\nlimit processes 1.5\nlimit gpu compute 0.5\nlimit tokens 2M"
        }
        Code::BadGpu => "allow gpu first, \"GPU-5a1b\"",
        Code::UnknownSyscall => "allow syscall ptarce, @everything",
        Code::BadCondition => {
            "allow syscall ioctl when { request == 1 }\nallow syscall ioctl when { arg1 == 0x100000000 }"
        }
        Code::UnknownLabel => {
            "label private on read \"./a\"\ndeny listen 1 after privat\nexpect deny listen 1 after secret"
        }
        Code::PrivateLeak => {
            "allow read \".\"\nlabel private on read \"./a\"\nallow http GET \"https://docs.example/v1/**\""
        }
        Code::BadRequest => "expect deny read \"./**/.env\"",
        Code::UnknownModule => "use std.protekt\nuse team.aee",
        Code::UnreadableModule => "use \"./absent.aee\"",
        Code::UseCycle => "use \"./team.aee\"",
        Code::Conflict => "set env \"CI\" = \"1\"\nset env \"CI\" = \"0\"\ncache \"~/.ci\" as \"CI\"",
        Code::FilterTooLarge => {
            &format!("allow syscall @files when {{ {} }}", ["arg0 == 1"; 40].join(" || "))
        }
        Code::ExpectFailed => {
            "allow write \".\"\nexpect deny read \"./.env\"\nexpect allow connect \"db.example:5432\""
        }
        Code::NoEffect => {
            "use std.agent except \"EDITOR\"\nuse \"./plain.aee\"\nuse \"./plain.aee\" except 1\ndeny read \"./*.{pem,key}\"\n\
             limit tokens 5\nallow mcp \"files\" tool \"*\"\ndeny mcp \"file\" tool \"write\"\n\
             deny read \"./$STAGE/keys\"\ndeny http ANY \"https://a.example/repos/{owner}\"\nset env \"A\" = \"${B}\""
        }
    };
    format!("aee 1\n{rules}\n").into()
}

#[test]
fn each_code_has_a_snapshot_and_a_place_in_the_docs() {
    let docs =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/diagnostics.md")).unwrap();
    for &code in Code::ALL {
        let source = example(code);
        let (codes, rendered) = check_and_render(&source);
        assert!(!codes.is_empty() && codes.iter().all(|found| *found == code), "{rendered}");
        assert!(!rendered.contains(['\x1b', '\u{202e}']));
        assert!(docs.contains(&format!("`{}`", code.name())), "{} is not documented", code.name());
        let source: Vec<_> = String::from_utf8_lossy(&source).lines().map(aee_plan::printable).collect();
        insta::assert_snapshot!(
            code.name().trim_start_matches("aee::"),
            format!("{}\n\n{rendered}", source.join("\n"))
        );
    }
}

#[test]
fn a_clash_of_two_modules_and_a_refresh_without_a_rule_say_what_to_write() {
    let text = r#"aee 1
use std.codex
use std.opencode
cache "~/.a"
secret a = file "~/a.json" field "a" into "~/.a" refresh "https://login.example/token" field "r"
"#;
    let (codes, rendered) = check_and_render(text.as_bytes());
    assert_eq!(codes, [Code::Conflict, Code::BadUrl], "{rendered}");
    insta::assert_snapshot!("logins", format!("{text}\n{rendered}"));
}

#[test]
fn every_mistake_is_reported_in_one_pass() {
    let text = "alow read \".\"\nallow read “.”\nallow read \"a\", \"./fine\", \"b\"\nallow syscall read when { arg0 ==\nallow listen 1,\nuse \"./absent.aee\"";
    let expected = [
        Code::MissingVersion,
        Code::UnknownWord,
        Code::BadQuotes,
        Code::BadPath,
        Code::BadPath,
        Code::Syntax,
        Code::Syntax,
        Code::UnreadableModule,
    ];
    assert_eq!(check_and_render(text.as_bytes()).0, expected);
}
