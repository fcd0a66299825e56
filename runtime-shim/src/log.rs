//! Implements `aee-shim log`, which shows a sandbox's records or checks a log's hashes and signatures.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use aee_audit::{RecordKind, StoredRecord, Tail, Trust, Verification};
use aee_cli::Format;
use aee_control::{Client, Directory};
use aee_output::SafeJson;
use aee_output::say;
use aee_plan::printable;
use aee_supervisor::home;
use clap::ValueEnum;

use crate::arguments::{LogArgs, Verdict};
use crate::{BAD_USAGE, FAILED, control, report};

const FOLLOW_EVERY: Duration = Duration::from_millis(100);

pub fn log(log: &LogArgs) -> u8 {
    let Some(name) = &log.name else {
        return verify(&log.verify, &Trust { home: home(), keys: log.keys.clone() }, log.format);
    };
    match show_records(name, log) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            say(error.to_string());
            FAILED
        }
        _ => 0,
    }
}

/// Opens the records of a sandbox, or of a path with a `/` in it. Also returns a connection to the sandbox if
/// it is running.
fn open_records(name: &str) -> io::Result<(Tail, Option<Client>)> {
    let (path, has_halves, client) =
        if name.contains('/') { (name.into(), false, None) } else { find_records(name)? };
    let tail = Tail::open(&path, has_halves)
        .map_err(|error| io::Error::other(format!("cannot read {}: {error}", path.display())))?;
    Ok((tail, client))
}

/// Returns the file with a sandbox's records, whether older ones may be in `FILE.1`, and a connection to the
/// sandbox if it is running.
pub fn find_records(name: &str) -> io::Result<(PathBuf, bool, Option<Client>)> {
    aee_control::check_name(name).map_err(io::Error::other)?;
    let directory = Directory::open(&home())?;
    let client = Client::connect(&directory, name);
    let recent = directory.log(name);
    match recent.read_link() {
        Ok(audit) => Ok((audit, false, client.ok())),
        Err(_) if recent.exists() => Ok((recent, true, client.ok())),
        Err(_) => {
            let client = client?;
            let audit = control::status(&directory, name).and_then(|status| status.log);
            let no_file = || {
                io::Error::other(format!(
                    "{name} has no log to show; start it with --name, or with --audit and a file"
                ))
            };
            Ok((
                audit.map(PathBuf::from).filter(|log| log.is_file()).ok_or_else(no_file)?,
                false,
                Some(client),
            ))
        }
    }
}

fn show_records(name: &str, LogArgs { follow, verdict: wanted, format, .. }: &LogArgs) -> io::Result<()> {
    let (mut tail, client) = open_records(name)?;
    let mut out = io::BufWriter::new(io::stdout().lock());
    let mut running = client.filter(|_| *follow);
    loop {
        while let Some(line) = tail.read()? {
            let Some(record) = StoredRecord::parse(&line) else { continue };
            let is_own = name.contains('/') || record.sandbox() == name;
            if is_own && (wanted.is_empty() || wanted.contains(&verdict(&record))) {
                let text =
                    if *format == Format::Json { SafeJson::line(record.json()) } else { describe(&record) };
                writeln!(out, "{text}")?;
            }
        }
        out.flush()?;
        if running.is_none() {
            return Ok(());
        }
        running.take_if(|client| client.has_ended(FOLLOW_EVERY));
    }
}

fn verdict(record: &StoredRecord) -> Verdict {
    match record.kind() {
        RecordKind::Allowed | RecordKind::Approved => Verdict::Allow,
        RecordKind::Denied => Verdict::Deny,
        RecordKind::Asked => Verdict::Ask,
        RecordKind::Command | RecordKind::Other => Verdict::Note,
    }
}

fn describe(record: &StoredRecord) -> String {
    let time = record.time().and_then(|time| jiff::Timestamp::from_millisecond(time).ok());
    let request = record.request();
    let message = record.message();
    let what = match record.kind() {
        RecordKind::Allowed => format!("{request} by {}", record.rule()),
        RecordKind::Command => {
            let status = record.exit_code().map(|status| format!(" with status {status}"));
            format!("{request} {message}{}", status.unwrap_or_default())
        }
        // The column before it already says "deny".
        RecordKind::Denied => message.strip_prefix("denied ").unwrap_or(message).to_owned(),
        RecordKind::Approved | RecordKind::Asked | RecordKind::Other => message.to_owned(),
    };
    let word =
        verdict(record).to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
    let omitted = record.omitted().map(|count| format!(" (after {count} records that were only counted)"));
    printable(&format!("{:.3} {word:5} {what}{}", time.unwrap_or_default(), omitted.unwrap_or_default()))
}

fn verify(files: &[PathBuf], trust: &Trust, format: Format) -> u8 {
    let name = printable(&Vec::from_iter(files.iter().map(|file| file.to_string_lossy())).join(", "));
    let found = match aee_audit::verify(files, trust) {
        Ok(found) => found,
        Err(error) => {
            say(error.to_string());
            return BAD_USAGE;
        }
    };
    let Verification {
        ok,
        records,
        runs,
        signed,
        unconfirmed,
        unfinished,
        begun_earlier,
        unchained,
        lost,
        last_hash,
        problems,
        ..
    } = &found;
    for problem in problems.iter().filter(|_| !found.is_empty) {
        say(format!("{}, line {}: {}", problem.file, problem.line, problem.message));
    }
    let notes = [
        (
            runs.saturating_sub(*signed) as u64,
            "runs that are unsigned, so that anyone could have written them",
        ),
        (*unconfirmed, "records after their run's last signature, which could have been changed"),
        (*begun_earlier as u64, "runs whose start is in an earlier file, which was not given"),
        (*unfinished as u64, "runs with no exit record, being live, killed or cut off"),
        (*unchained, "records of an earlier release, with no hash to check"),
        (*lost, "records that could not be written"),
    ];
    for (count, note) in notes {
        if *ok && count > 0 {
            say(format!("{name}: {note}: {count}"));
        }
    }
    let human = match last_hash.as_ref().filter(|_| *ok) {
        Some(last) => {
            format!("{name}: ok (records: {records}, runs: {runs}, signed: {signed}, last hash: {last})\n")
        }
        None if found.is_empty => format!("{name}: it has no records\n"),
        None => format!("{name}: the chain does not hold\n"),
    };
    report(format, human, SafeJson::line(&found), *ok)
}
