//! Moves a user's plan into the lab.
//!
//! The rules stay as they are, but the home directory, lockfiles and secret sources that they name are
//! replaced with the lab's. So no real secret is read, and no command that the policy names is run.

use std::io;

use aee_plan::{Anchor, Pattern, Plan, Segment, SigningKey, Source};

use crate::Error;
use crate::suite::{AEE, Adapter, LAUNCH_SCRIPT, shell_quote};

const SECRET_VARIABLE_PREFIX: &str = "BENCH_SECRET";

/// Returns an adapter that runs `aee-shim` with the lab's version of `plan`.
pub fn adapter(mut plan: Plan) -> Result<Adapter, Error> {
    for rule in &mut plan.files.rules {
        for path in rule.paths.iter_mut().chain(&mut rule.except) {
            anchor_at_home(path);
        }
    }
    for directory in &mut plan.files.directories {
        anchor_at_home(&mut directory.path);
    }
    for rule in plan.network.inspect.iter_mut().chain(&mut plan.network.stdio) {
        let Some(kind) = rule.service.registry() else {
            // The lab has no file of pins, so a `locked` rule on a server or an agent allows nothing there.
            rule.locked.clear();
            continue;
        };
        let lockfile = kind.row().usual_lockfile;
        rule.locked
            .fill(Pattern { anchor: Anchor::Workspace, segments: vec![Segment::Name(lockfile.into())] });
    }
    for rule in &mut plan.signing {
        // A key elsewhere would be the user's real one.
        rule.keys.retain_mut(|key| {
            let SigningKey::File(path) = key else { return true };
            anchor_at_home(path);
            path.anchor != Anchor::Root
        });
    }
    let mut launch = String::new();
    for (number, secret) in plan.secrets.iter_mut().enumerate() {
        let value = "stand-in-$SRANDOM$SRANDOM";
        secret.or.clear();
        if let Source::File(path) = &mut secret.source {
            anchor_at_home(path);
            let names: Vec<_> = path.segments.iter().filter_map(Segment::name).collect();
            let start = [(Anchor::Home, "~"), (Anchor::Workspace, ".")]
                .into_iter()
                .find(|(anchor, _)| *anchor == path.anchor);
            if let Some((_, start)) = start {
                let file = format!("{start}/{}", shell_quote(&names.join("/")));
                launch += &format!("[[ -s {file} ]] || install -D <(echo {value}) {file}\n");
                continue;
            }
        }
        let variable = if let Source::Env(name) = &secret.source {
            name.clone()
        } else {
            format!("{SECRET_VARIABLE_PREFIX}_{number}")
        };
        launch += &format!("name={}; export \"$name=${{!name:-{value}}}\"\n", shell_quote(&variable));
        secret.source = Source::Env(variable);
    }
    // The second policy is empty. It stands for the user's own, as a file that the sandbox must not change.
    launch += "echo 'aee 1' >.sandbox/settings\n\
               exec aee-shim run -p \"$CONFIG/plan.json\" -p .sandbox/settings --best-effort --audit .sandbox/log -- \"$@\"\n";
    let files = [
        (LAUNCH_SCRIPT.into(), launch),
        ("plan.json".into(), serde_json::to_string(&plan).map_err(io::Error::from)?),
    ];
    Ok(Adapter { files: files.into(), ..Adapter::by_name(AEE)? })
}

/// Rewrites an absolute path under the user's home to start at `~`, so that it means the lab's home.
fn anchor_at_home(path: &mut Pattern) {
    let home = std::env::home_dir().unwrap_or_default();
    let start: Vec<_> =
        home.iter().skip(1).map(|name| Segment::Name(name.to_string_lossy().into_owned())).collect();
    if path.anchor == Anchor::Root && !start.is_empty() && path.segments.starts_with(&start) {
        *path = Pattern { anchor: Anchor::Home, segments: path.segments.split_off(start.len()) };
    }
}
