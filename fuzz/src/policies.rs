//! Fuzzes the readers of policies, built plans and other tools' settings.

use std::path::Path;

use aee_compiler::{Tool, convert};
use aee_lang::{File, Files, Places};
use aee_load::render::human;
use aee_load::{compile, compile_text, load_for_launch, widening_diagnostics};
use aee_plan::{Architecture, Dial, Maps, Plan, Protocol, Table, is_hidden};
use aee_review::review;

use crate::{split_label, with_temporary_file};

/// The number of `socket` on x86-64, a call whose arguments filters test.
const SYS_SOCKET: u32 = 41;

struct NoFiles;

impl Files for NoFiles {
    fn read(&mut self, _: &str, _: &str, _: &str) -> std::io::Result<File> {
        Err(std::io::ErrorKind::NotFound.into())
    }
}

pub fn places() -> Places {
    Places {
        programs: None,
        workspace: "/home/u/w".to_owned(),
        home: "/home/u".to_owned(),
        repository: Vec::new(),
        variables: Default::default(),
    }
}

/// Checks that diagnostics are printable, that a plan survives JSON, and that formatting keeps the meaning.
pub fn language(input: &[u8]) {
    let root = File { id: String::new(), name: "policy.aee".to_owned(), bytes: input.to_vec() };
    let compiled = review(compile(vec![root], &mut NoFiles, Architecture::X86_64), &places());
    let shown = human(&compiled.diagnostics, &compiled.policy.sources, false);
    assert!(!shown.contains(|c| c != '\n' && is_hidden(c)), "a diagnostic can steer the terminal");
    let Some(plan) = compiled.plan else { return };
    let stored = serde_json::to_vec(&plan).unwrap();
    assert_eq!(serde_json::from_slice::<Plan>(&stored).unwrap(), plan);
    use_plan(&plan);

    let format =
        |bytes: &[u8]| aee_lang::format("policy.aee", bytes).1.expect("a valid policy can be formatted");
    let formatted = format(input);
    assert_eq!(format(formatted.as_bytes()), formatted);
    let again = compile_text(&formatted, Architecture::X86_64);
    assert_eq!(again.plan.expect("formatting keeps it valid").seccomp.program, plan.seccomp.program);
    for (outer, inner) in [(&compiled.policy, &again.policy), (&again.policy, &compiled.policy)] {
        let wider = widening_diagnostics(outer, inner, &places());
        assert!(wider.iter().all(|found| found.code != aee_lang::Code::PermitsMore), "{wider:?}");
    }
}

/// Checks that any plan which loads can be used and joined without a panic.
pub fn plan(input: &[u8]) {
    let Ok(launch) =
        with_temporary_file("plan.json", input, |path| load_for_launch(&[path.to_owned()], false))
    else {
        return;
    };
    use_plan(&launch.plan);
    if let Ok(joined) = aee_backends::join(launch.plan.clone(), launch.plan) {
        use_plan(&joined);
    }
}

/// Uses a plan in the ways that `aeepc build` and the shim do.
fn use_plan(plan: &Plan) {
    aee_backends::outputs(plan).unwrap();
    let network = &plan.network;
    let architecture = plan.architecture.audit_number();
    let table = Table::new(network.connect.iter().cloned().chain(network.gates()).collect());
    table.decide(Dial {
        protocol: Protocol::Tcp,
        port: 443,
        name: Some("a.example"),
        address: None,
        caller: None,
    });
    if let Ok(maps) = Maps::new(plan) {
        drop(maps.gateway_ports());
    }
    drop((network.listening(), network.host_loopback(), plan.env.apply([("A".into(), "b".into())])));
    for limit in &plan.limits {
        drop(limit.parts().0.to_string());
    }
    aee_plan::verdict(&plan.seccomp.program, architecture, SYS_SOCKET, [u64::MAX; 6]);
}

/// Checks that an import gives a formatted and printable policy, or an error with a line.
pub fn import(input: &[u8]) {
    let Some((label, settings)) = split_label(input) else { return };
    let tool = match label.split('.').next() {
        Some("openshell") => Tool::Openshell,
        Some("opensandbox") => Tool::Opensandbox,
        Some("srt") => Tool::Srt,
        Some("seccomp") => Tool::Seccomp,
        Some("claude") => Tool::Claude,
        Some("codex") => Tool::Codex,
        _ => Tool::Agentbound,
    };
    match convert(tool, Path::new(label), settings, Architecture::X86_64) {
        Ok((policy, _)) => {
            assert_eq!(aee_lang::format("", policy.as_bytes()).1.ok().as_ref(), Some(&policy));
            assert!(!policy.contains(|c| !"\n\t".contains(c) && is_hidden(c)), "{policy:?}");
        }
        Err(malformed) => assert!(malformed.line > 0, "{}", malformed.message),
    }
}

/// Checks that any text in a file of Codex's rules imports to a printable policy, and that only text does.
pub fn codex_rules(input: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("rules")).unwrap();
    std::fs::write(folder.path().join("rules/default.rules"), input).unwrap();
    match convert(Tool::Codex, &folder.path().join("config.toml"), b"model = \"a\"", Architecture::X86_64) {
        Ok((policy, _)) => assert!(!policy.contains(|c| !"\n\t".contains(c) && is_hidden(c)), "{policy:?}"),
        Err(malformed) => assert!(malformed.message.contains("not UTF-8"), "{}", malformed.message),
    }
}
