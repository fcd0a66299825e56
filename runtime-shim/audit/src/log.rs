//! Opens a run's log, and adds the fields that every record has.
//!
//! Under `--audit` the log is required: what cannot be recorded is refused, and a flood of denials is only
//! counted. Otherwise a named sandbox keeps its recent records, and a failed write only leaves a gap.
//! Under `--otlp` alone the records are made for the collector, and no file keeps them.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};
use std::time::Instant;

use aee_plan::Plan;
use serde::Serialize;

use crate::budget::{BudgetKind, Budgets};
use crate::caller::Caller;
use crate::chain::hash;
use crate::decision::Decision;
use crate::file::LogFile;
use crate::key::SigningKey;
use crate::launch::LaunchDetails;
use crate::ledger::LedgerWriter;
use crate::ocsf::{Action, EventType, OCSF_VERSION};
use crate::response_details::ResponseDetails;
use crate::signature::Signer;
use crate::store::SigningStore;
use crate::stream::Stream;
use crate::writer::{Export, Sink, Writer, ledger_error_notice};
use aee_output::say;

/// A named sandbox's recent records are kept in two files, which are rotated at this size.
const RECENT_BYTES: u64 = 8 << 20;

/// Says where a run's records go.
pub struct LogSettings<'a> {
    /// The file that `--audit` names.
    pub audit: Option<&'a Path>,
    /// For a named sandbox, the file of its recent records. With `--audit`, it becomes a link to that log.
    pub recent: Option<PathBuf>,
    /// The records go to a collector, so they are made even if no file keeps them.
    pub is_exported: bool,
    /// The signing key is in this home's state directory. Without one, nothing is signed.
    pub signing_home: Option<&'a Path>,
    pub workspace: &'a Path,
    pub sandbox_name: &'a str,
    pub plan: &'a Plan,
}

/// The log could not be opened, or its path is not safe to write to.
#[derive(Debug, thiserror::Error)]
#[error("cannot open the audit log {}: {cause}", path.display())]
pub struct OpenError {
    path: PathBuf,
    cause: io::Error,
}

/// The destination of one run's records. Any thread may write to it.
pub struct Log {
    state: Mutex<LogState>,
    /// This is `None` if the records only go to a collector.
    pub path: Option<PathBuf>,
    pub(crate) workspace: String,
    /// `--audit` asked for this log, so nothing may be let through that is not recorded in it.
    is_required: bool,
    /// `--audit` or `--otlp` asked for the records. Otherwise they are only a named sandbox's recent ones.
    pub(crate) is_requested: bool,
    pub(crate) name: String,
    /// A random ID, which is the `correlation_uid` of each of the run's records.
    run: String,
    write_error_notice: Once,
    flood_notice: Once,
    activity_flood_notice: Once,
}

struct LogState {
    writer: Writer,
    /// Until the launch, this is what signing needs. Recent records are not signed: they lie beside the key.
    signing: Option<SigningSetup>,
    /// The hash of the policy that is in force.
    policy: String,
    budgets: Budgets,
    /// The number of records since the last one that a budget had no room for.
    omitted: u64,
}

struct SigningSetup {
    home: PathBuf,
    /// The real path of the log, if that is a regular file.
    real_path: Option<PathBuf>,
}

/// The fields of `unmapped.aee` that only some events have.
#[derive(Default, Serialize)]
pub struct ExtraFields<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<&'a str>,
    /// For a record that is written after its event, the time of that, in milliseconds since 1970.
    #[serde(skip)]
    pub time: Option<u64>,
    /// The budget that pays for a record that `Log::admit` has let in.
    #[serde(skip)]
    pub budget: Option<BudgetKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<&'a Caller>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace: Option<&'a str>,
    #[serde(flatten)]
    pub launch: Option<&'a LaunchDetails<'a>>,
    #[serde(flatten)]
    pub response: Option<&'a ResponseDetails<'a>>,
    /// For a reload, the hash of the policy that takes effect with this record.
    #[serde(skip)]
    pub new_policy: Option<&'a str>,
}

/// Returns the hash of the `plan.json` that `aeepc build` would write for this plan.
pub fn policy_hash(plan: &Plan) -> String {
    hash((serde_json::to_string_pretty(plan).unwrap_or_default() + "\n").as_bytes())
}

impl Log {
    /// Opens the file of `--audit`, or else a named sandbox's recent records. Returns `None` if there is
    /// neither, and no collector.
    pub fn open(settings: &LogSettings<'_>) -> Result<Option<Self>, OpenError> {
        let Some(given) = settings.audit.or(settings.recent.as_deref()) else {
            return Ok(settings
                .is_exported
                .then(|| Self::new(Sink::Stream(Box::new(io::sink())), None, None, settings)));
        };
        Self::open_at(given, settings).map(Some).map_err(|cause| OpenError { path: given.to_owned(), cause })
    }

    fn open_at(given: &Path, settings: &LogSettings<'_>) -> io::Result<Self> {
        let path = std::path::absolute(given)?;
        let is_required = settings.audit.is_some();
        let found = aee_files::try_resolve(&path)?;
        if is_required && found.links.iter().any(|link| link.at.starts_with(settings.workspace)) {
            return Err(io::Error::other(
                "its path has a link that a sandbox could have planted; name the real file",
            ));
        }
        if let Some(recent) = settings.recent.as_ref().filter(|recent| is_required || recent.is_symlink()) {
            let _ = std::fs::remove_file(recent.with_added_extension("1"));
            let _ = std::fs::remove_file(recent);
        }
        // The recent records may have been a link, which is gone by now.
        let target = if is_required { found.path } else { aee_files::try_resolve(&path)?.path };
        let sink = open_sink(&path, &target, is_required, settings.workspace)?;
        if let Some(link) = &settings.recent
            && let Some(real) = path.canonicalize().ok().filter(|real| is_required && real.is_file())
        {
            std::os::unix::fs::symlink(real, link)?;
        }
        let real_path = matches!(sink, Sink::File(_)).then_some(target);
        Ok(Self::new(sink, Some(path), real_path, settings))
    }

    fn new(
        sink: Sink,
        path: Option<PathBuf>,
        real_path: Option<PathBuf>,
        settings: &LogSettings<'_>,
    ) -> Self {
        let is_required = settings.audit.is_some();
        let is_requested = is_required || settings.is_exported;
        let signing_home = settings.signing_home.filter(|_| is_requested);
        // The store is made now, so that a mount can hide it. It is closed again, or init would inherit it.
        drop(signing_home.map(SigningStore::create));
        let state = LogState {
            writer: Writer::new(sink),
            signing: signing_home.map(|home| SigningSetup { home: home.to_owned(), real_path }),
            policy: policy_hash(settings.plan),
            budgets: Budgets::new(!is_requested),
            omitted: 0,
        };
        Self {
            state: Mutex::new(state),
            path,
            workspace: settings.workspace.to_string_lossy().into_owned(),
            is_required,
            is_requested,
            name: settings.sandbox_name.to_owned(),
            run: format!("{:016x}", RandomState::new().hash_one(())),
            write_error_notice: Once::new(),
            flood_notice: Once::new(),
            activity_flood_notice: Once::new(),
        }
    }

    /// Gives each later record to `export` too.
    pub fn export_to(&self, export: Export) {
        if let Ok(mut state) = self.state.lock() {
            state.writer.export = Some(export);
        }
    }

    /// Loads the key, and enters the run in the ledger. A host with no state directory can still keep a log, so
    /// a failure is only reported.
    pub(crate) fn begin_signing(&self) {
        let Ok(mut state) = self.state.lock() else { return };
        let Some(SigningSetup { home, real_path }) = state.signing.take() else { return };
        let store = match SigningStore::create(&home)
            .and_then(|store| Ok((SigningKey::load_or_make(&store)?, store)))
        {
            Ok((key, store)) => {
                state.writer.signer = Some(Signer::new(key));
                store
            }
            Err(error) => {
                return say(format!(
                    "the audit log is not signed, since no key can be kept in $XDG_STATE_HOME/aee/audit: {error}"
                ));
            }
        };
        if self.is_required {
            let ledger = LedgerWriter::create(store, &self.run, real_path.as_deref());
            state.writer.ledger = ledger.inspect_err(|error| say(ledger_error_notice(error))).ok();
        }
    }

    /// Has the run's exit signed, and any record that comes after it.
    pub(crate) fn sign_every_record(&self) {
        if let Ok(mut state) = self.state.lock()
            && let Some(signer) = &mut state.writer.signer
        {
            signer.sign_every_record();
        }
    }

    /// Returns whether the budget has room for a program, a file or an outcome. If not, the record is counted.
    pub(crate) fn admit(&self, kind: BudgetKind) -> bool {
        let has_room = self.state.lock().is_ok_and(|mut state| state.budgets.has_room(kind, Instant::now()));
        if !has_room {
            self.count_omitted(1);
        }
        has_room
    }

    /// Counts records of programs, files and outcomes that were left out.
    pub(crate) fn count_omitted(&self, count: u64) {
        if let Ok(mut state) = self.state.lock() {
            state.omitted += count;
        }
        // Any build overflows a named sandbox's recent records, which nobody asked for.
        if self.is_requested {
            self.activity_flood_notice.call_once(|| {
                say("so many programs start, files change or requests end that the audit log now counts some, and records the rest")
            });
        }
    }

    /// Appends a record. Returns false if it is required and missing, so that what it is about must not
    /// happen.
    pub fn write(
        &self,
        event: EventType,
        decision: &Decision<'_>,
        fields: &impl Serialize,
        extra: ExtraFields<'_>,
    ) -> bool {
        let Ok(mut guard) = self.state.lock() else { return false };
        let LogState { writer, policy, budgets, omitted, .. } = &mut *guard;
        let is_bounded = self.is_requested && matches!(decision.action, Action::Denied);
        let denials = is_bounded.then_some(BudgetKind::Denials(event.class));
        if denials.is_some_and(|kind| !budgets.has_room(kind, Instant::now())) {
            *omitted += 1;
            drop(guard);
            self.flood_notice.call_once(|| {
                say("there are so many denials that the audit log now counts most of them, and records a few")
            });
            return true;
        }
        if let Some(signer) = writer.signer.as_mut().filter(|_| extra.by.is_some()) {
            signer.sign_next_record();
        }
        let written = writer.append(|link, out| {
            let aee = AeeFields {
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
            let metadata = Metadata::new(&self.run, link.sequence);
            Record::new(event, decision, fields, metadata, aee).serialize(out)
        });
        if let Ok(bytes) = written {
            if let Some(kind) = denials.or(extra.budget) {
                budgets.spend(kind, bytes);
            }
            *omitted = 0;
        }
        let may_go_on = written.is_ok() || !self.is_required;
        if let Some(new) = extra.new_policy.filter(|_| may_go_on) {
            new.clone_into(policy);
        }
        drop(guard);
        if let Err(error) = written {
            let effect =
                if self.is_required { "requests are refused" } else { "`aee-shim log` will have gaps" };
            self.write_error_notice
                .call_once(|| say(format!("cannot write the audit log, so {effect}: {error}")));
        }
        may_go_on
    }
}

/// Opens the log as a stream or as a regular file. `real` is `path` with its links resolved.
fn open_sink(path: &Path, real: &Path, is_required: bool, workspace: &Path) -> io::Result<Sink> {
    // A file that is open under another name, such as /dev/fd/3, may have no name of its own to follow.
    if path.metadata().is_ok_and(|found| !found.is_file() || !real.exists()) {
        return Ok(Sink::Stream(Box::new(Stream::new(File::options().append(true).open(path)?))));
    }
    let file = LogFile::open(real, (!is_required).then_some(RECENT_BYTES))?;
    if is_required && real.starts_with(workspace) && file.has_other_hard_links() {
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

impl<'a, F> Record<'a, F> {
    fn new(
        event: EventType,
        decision: &Decision<'a>,
        fields: F,
        metadata: Metadata<'a>,
        aee: AeeFields<'a>,
    ) -> Self {
        Self {
            category_uid: event.category(),
            class_uid: event.class,
            activity_id: event.activity,
            type_uid: event.type_uid(),
            time: aee
                .extra
                .time
                .unwrap_or_else(|| std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64),
            severity_id: decision.action.severity(),
            action_id: decision.action as u8,
            message: decision.message,
            fields,
            metadata,
            unmapped: Unmapped { aee },
        }
    }
}

#[derive(Serialize)]
struct Metadata<'a> {
    version: &'a str,
    profiles: [&'a str; 1],
    product: Product,
    correlation_uid: &'a str,
    sequence: u64,
}

impl<'a> Metadata<'a> {
    fn new(correlation_uid: &'a str, sequence: u64) -> Self {
        let product = Product { name: "aee", vendor_name: "aee", version: env!("CARGO_PKG_VERSION") };
        Self { version: OCSF_VERSION, profiles: ["security_control"], product, correlation_uid, sequence }
    }
}

#[derive(Serialize)]
struct Product {
    name: &'static str,
    vendor_name: &'static str,
    version: &'static str,
}

#[derive(Serialize)]
struct Unmapped<'a> {
    aee: AeeFields<'a>,
}

/// The object `unmapped.aee`, which holds what OCSF has no field for. The writer adds the hash to it.
#[derive(Serialize)]
struct AeeFields<'a> {
    request: &'a str,
    rule: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    because: Option<&'a str>,
    #[serde(flatten)]
    extra: &'a ExtraFields<'a>,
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
