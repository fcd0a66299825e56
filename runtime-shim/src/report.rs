//! Implements `aee-shim report`, which says what happened in a run.

use std::io;
use std::path::{Path, PathBuf};

use aee_audit::Trust;
use aee_cli::Format;
use aee_output::{SafeJson, say};
use aee_report::{Report, ReportError, Selection};
use aee_supervisor::home;

use crate::arguments::ReportArgs;
use crate::log::find_records;
use crate::{BAD_USAGE, conclude};

#[derive(Debug, thiserror::Error)]
enum CommandError {
    #[error("there is no file {name}, and no sandbox's log by that name: {cause}")]
    NoLog { name: String, cause: io::Error },
    #[error(transparent)]
    Report(#[from] ReportError),
}

pub fn report(arguments: &ReportArgs) -> u8 {
    match render(arguments) {
        Ok(text) => crate::report(Format::Human, text, "", true),
        Err(error) => {
            conclude(arguments.format, Err(error));
            BAD_USAGE
        }
    }
}

/// Writes the page if one is wanted, and returns what to print.
fn render(ReportArgs { logs, run, html, keys, format }: &ReportArgs) -> Result<String, CommandError> {
    let (files, sandbox) = find_files(logs)?;
    let trust = Trust { home: home(), keys: keys.clone() };
    let report = Report::read(&files, Selection { sandbox, run: run.as_deref() }, &trust)?;
    match html {
        Some(path) if path == Path::new("-") => return Ok(report.page()),
        Some(path) => {
            report.save_page(path, &files)?;
            say(format!("wrote {}", path.display()));
        }
        None => {}
    }
    Ok(if *format == Format::Json { SafeJson::line(&report) + "\n" } else { report.text() })
}

/// The files to read, and the sandbox's name if that is what was given.
type LogFiles<'a> = (Vec<PathBuf>, Option<&'a str>);

/// A name comes before a file of that name, since the sandbox could have left one in the workspace.
fn find_files(given: &[PathBuf]) -> Result<LogFiles<'_>, CommandError> {
    let name = match given {
        [only] => only.to_str().filter(|name| *name != "-" && !name.contains('/')),
        _ => None,
    };
    let Some(name) = name else { return Ok((given.to_vec(), None)) };
    match find_records(name) {
        Ok((path, has_halves, _)) => {
            let older = Some(path.with_added_extension("1")).filter(|older| has_halves && older.exists());
            Ok((older.into_iter().chain([path]).collect(), Some(name)))
        }
        Err(_) if Path::new(name).exists() => Ok((given.to_vec(), None)),
        Err(cause) => Err(CommandError::NoLog { name: name.to_owned(), cause }),
    }
}
