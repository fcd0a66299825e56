//! What every record has, and the file that it goes to.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};
use std::time::Instant;

use aee_audit::{LogFile, Sink, Writer};
use aee_control::Listener;
use aee_plan::Plan;
use serde::Serialize;

use super::allowance::Allowance;
use super::stream::Stream;
use super::{Action, Decision};
use crate::notice::say;
use crate::{Error, Options};

/// For each half of a named sandbox's recent records.
const RECENT_BYTES: u64 = 2 << 20;

pub struct Log {
    state: Mutex<State>,
    pub path: PathBuf,
    /// `--audit` asked for it, so nothing may pass that is not in it.
    binds: bool,
    name: String,
    run: String,
    complaint: Once,
    flooded: Once,
}

struct State {
    writer: Writer,
    /// The hash of the one in force.
    policy: String,
    /// For each class, so that a flood of one kind hides no other.
    allowances: HashMap<u32, Allowance>,
    /// Denials since the last record that there was no room for.
    omitted: u64,
}

/// The class and the activity.
pub struct Kind(pub u32, pub u32);

#[derive(Default, Serialize)]
pub struct Extra<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<u64>,
    #[serde(skip)]
    pub new_policy: Option<&'a str>,
}

/// That of the `plan.json` which `aeepc build` writes.
pub fn policy_hash(plan: &Plan) -> String {
    aee_audit::hash((serde_json::to_string_pretty(plan).unwrap_or_default() + "\n").as_bytes())
}

impl Log {
    /// The file of `--audit`, or else a named sandbox's recent records.
    pub fn open(
        options: &Options,
        workspace: &Path,
        name: &str,
        listener: Option<&Listener>,
    ) -> Result<Option<Self>, Error> {
        let recent = listener.filter(|_| options.name.is_some()).map(|listener| listener.directory.log(name));
        let Some(given) = options.audit.as_ref().or(recent.as_ref()) else { return Ok(None) };
        let refused = |reason: &dyn std::fmt::Display| {
            Error::Refused(format!("cannot open the audit log {}: {reason}", given.display()))
        };
        let (path, binds) =
            (std::path::absolute(given).map_err(|error| refused(&error))?, options.audit.is_some());
        let found = aee_files::resolve(&path);
        if binds && found.links.iter().any(|link| link.at.starts_with(workspace)) {
            return Err(refused(
                &"its path has a link that a sandbox could have planted; name the real file",
            ));
        }
        let open = || {
            for old in recent.iter().filter(|recent| binds || recent.is_symlink()) {
                [old.with_added_extension("1"), old.clone()]
                    .iter()
                    .for_each(|half| drop(std::fs::remove_file(half)));
            }
            // The recent records may have been a link, which is gone by now.
            let target = if binds { found.path } else { aee_files::resolve(&path).path };
            let writer = Writer::new(open_sink(&path, &target, binds, workspace)?);
            let real = path.canonicalize().ok().filter(|real| binds && real.is_file());
            real.zip(recent.as_ref())
                .map(|(real, link)| std::os::unix::fs::symlink(real, link))
                .transpose()?;
            Ok::<_, io::Error>(writer)
        };
        let (writer, policy) = (open().map_err(|error| refused(&error))?, policy_hash(&options.plan));
        let state = Mutex::new(State { writer, policy, allowances: HashMap::new(), omitted: 0 });
        let run = format!("{:016x}", RandomState::new().hash_one(()));
        Ok(Some(Self {
            state,
            path,
            binds,
            name: name.to_owned(),
            run,
            complaint: Once::new(),
            flooded: Once::new(),
        }))
    }

    /// Returns false if the record is missing, and what it is about must therefore not happen.
    pub fn write(
        &self,
        Kind(class, activity): Kind,
        decision: &Decision<'_>,
        fields: &impl Serialize,
        extra: Extra<'_>,
    ) -> bool {
        let Ok(mut guard) = self.state.lock() else { return false };
        let State { writer, policy, allowances, omitted } = &mut *guard;
        let is_bounded = self.binds && matches!(decision.action, Action::Denied);
        let mut allowance =
            is_bounded.then(|| allowances.entry(class).or_insert_with(|| Allowance::new(Instant::now())));
        if allowance.as_mut().is_some_and(|allowance| !allowance.has_room(Instant::now())) {
            *omitted += 1;
            drop(guard);
            self.flooded.call_once(|| {
                say("there are so many denials that the audit log now counts most of them, and records a few")
            });
            return true;
        }
        let written = writer.append(|link, out| {
            let product = Product { name: "aee", vendor_name: "aee", version: env!("CARGO_PKG_VERSION") };
            let aee = Ours {
                request: &decision.request,
                rule: decision.rule.map_or("default", |origin| &origin.rule),
                because: decision.rule.and_then(|origin| origin.because.as_deref()),
                extra: &extra,
                sandbox: &self.name,
                policy_hash: extra.new_policy.unwrap_or(policy),
                lost: Some(link.lost).filter(|lost| *lost > 0),
                omitted: Some(*omitted).filter(|omitted| *omitted > 0),
                rotated: link.rotated,
                after: link.after.as_deref(),
                previous: link.previous.as_deref(),
            };
            let (profiles, correlation_uid, sequence) = (["security_control"], &*self.run, link.sequence);
            let record = Record {
                category_uid: class / 1000,
                class_uid: class,
                activity_id: activity,
                type_uid: class * 100 + activity,
                time: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
                severity_id: if matches!(decision.action, Action::Denied) { 3 } else { 1 },
                action_id: decision.action as u8,
                message: decision.message,
                fields,
                metadata: Metadata { version: "1.8.0", profiles, product, correlation_uid, sequence },
                unmapped: Unmapped { aee },
            };
            record.serialize(out)
        });
        if let Ok(bytes) = written {
            allowance.into_iter().for_each(|allowance| allowance.spend(bytes));
            *omitted = 0;
        }
        let may_go_on = written.is_ok() || !self.binds;
        if let Some(new) = extra.new_policy.filter(|_| may_go_on) {
            new.clone_into(policy);
        }
        drop(guard);
        if let Err(error) = written {
            let effect = if self.binds { "requests are refused" } else { "`aee-shim log` will have gaps" };
            self.complaint.call_once(|| say(format!("cannot write the audit log, so {effect}: {error}")));
        }
        may_go_on
    }
}

/// `real` is where `path` leads.
fn open_sink(path: &Path, real: &Path, binds: bool, workspace: &Path) -> io::Result<Sink> {
    // A file that is open under another name, such as /dev/fd/3, may have no name of its own to follow.
    if path.metadata().is_ok_and(|found| !found.is_file() || !real.exists()) {
        return Ok(Sink::Stream(Box::new(Stream::new(File::options().append(true).open(path)?))));
    }
    let file = LogFile::open(real, (!binds).then_some(RECENT_BYTES))?;
    if binds && real.starts_with(workspace) && file.has_other_names() {
        say(format!(
            "{} has another hard link, through which the sandbox may be able to change it",
            real.display()
        ));
    }
    Ok(Sink::File(file))
}

#[derive(Serialize)]
struct Record<'a, F> {
    category_uid: u32,
    class_uid: u32,
    activity_id: u32,
    type_uid: u32,
    time: u64,
    severity_id: u8,
    action_id: u8,
    message: &'a str,
    #[serde(flatten)]
    fields: F,
    metadata: Metadata<'a>,
    unmapped: Unmapped<'a>,
}

#[derive(Serialize)]
struct Metadata<'a> {
    version: &'a str,
    profiles: [&'a str; 1],
    product: Product,
    correlation_uid: &'a str,
    sequence: u64,
}

#[derive(Serialize)]
struct Product {
    name: &'static str,
    vendor_name: &'static str,
    version: &'static str,
}

#[derive(Serialize)]
struct Unmapped<'a> {
    aee: Ours<'a>,
}

#[derive(Serialize)]
struct Ours<'a> {
    request: &'a str,
    rule: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    because: Option<&'a str>,
    #[serde(flatten)]
    extra: &'a Extra<'a>,
    sandbox: &'a str,
    policy_hash: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    lost: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    omitted: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    rotated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    after: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    previous: Option<&'a str>,
}
