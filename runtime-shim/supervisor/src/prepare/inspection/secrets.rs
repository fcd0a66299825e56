//! Fetches each secret from the first of its sources that is there, and keeps every source from the sandbox.

use super::secret_search::contains_secret;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use aee_files::{Controls, Places, ok_unless_fault};
use aee_gateway::{LoginFile, Secret, SecretCommand, Supply, placeholder, read_document, read_secret};
use aee_plan::{Login, Pattern, Refresh, Source, quote};
use aee_settings::Document;

use super::aws::PlaceholderProfiles;
use super::secret_command::FoundCommand;
use super::{Environment, is_file, literal_path, path_in_cache};
use crate::error::Error;
use crate::options::Options;

/// What a source gave.
enum Fetched {
    Value(Secret),
    /// The source is not there, for this reason, so the next one is tried.
    Absent(String),
}

/// Says of each of a secret's sources why it is not there.
#[derive(Debug, thiserror::Error)]
#[error("cannot be taken from {}", .0.join("; nor from "))]
struct NoSource(Vec<String>);

/// The login files that the sandbox gets, by their paths inside. They hold placeholders.
pub type LoginCopies = BTreeMap<PathBuf, Document>;

struct Loader<'a> {
    places: &'a Places,
    controls: &'a mut Controls,
    copies: LoginCopies,
    aws_profiles: PlaceholderProfiles,
}

/// Fetches the plan's secrets. Wherever `environment` holds a secret's value, that is replaced by its
/// placeholder.
pub fn load(
    options: &Options,
    places: &Places,
    environment: &mut Environment,
    controls: &mut Controls,
) -> Result<(Vec<Secret>, LoginCopies), Error> {
    let mut loader =
        Loader { places, controls, copies: LoginCopies::new(), aws_profiles: PlaceholderProfiles::default() };
    let mut outcomes = BTreeMap::new();
    let mut variables = Vec::new();
    for declared in &options.plan.secrets {
        let name = &declared.name;
        if !outcomes.contains_key(name) {
            let outcome = loader.first_present(declared)?;
            if let Ok((secret, _)) = &outcome {
                for value in secret.values() {
                    keep_out_of_launch(declared, &value, options, environment)?;
                }
            }
            outcomes.insert(name, outcome);
        }
        if let Some(Ok((_, source))) = outcomes.get(name) {
            variables.extend(
                variable_for(declared, source).map(|variable| (declared.variable.is_some(), variable, name)),
            );
        }
    }
    for declared in &options.plan.secrets {
        let is_there = |name: &String| outcomes.get(name).is_some_and(Result::is_ok);
        if let Some(Err(why)) = outcomes.get(&declared.name)
            && !declared.origin.optional
            && !declared.unless.iter().any(is_there)
        {
            return Err(match declared.origin.because.as_ref().filter(|_| !declared.or.is_empty()) {
                Some(advice) => Error::Refused(format!(
                    "{}: found no credential for `{}`; {advice}",
                    declared.origin.rule, declared.name
                )),
                None => refused(declared, &why.to_string()),
            });
        }
        // A later source may hold another credential, which is no less secret.
        for source in declared.sources().filter(|_| !declared.or.is_empty()) {
            if let Source::Env(variable) = source {
                environment.remove(OsStr::new(variable));
            }
        }
    }
    loader.aws_profiles.supply(environment, &mut loader.controls.supplied);
    // A secret that names its variable comes last, so it wins over one that only has a source there.
    variables.sort();
    environment
        .extend(variables.into_iter().map(|(_, variable, name)| (variable.into(), placeholder(name).into())));
    Ok((outcomes.into_values().flatten().map(|(secret, _)| secret).collect(), loader.copies))
}

fn refused(declared: &aee_plan::Secret, why: &str) -> Error {
    Error::Refused(format!("{}: the secret `{}` {why}", declared.origin.rule, declared.name))
}

fn unusable(declared: &aee_plan::Secret, source: &Source, cause: &io::Error) -> Error {
    refused(declared, &format!("cannot be taken from {}: {cause}", describe(source)))
}

fn keep_out_of_launch(
    declared: &aee_plan::Secret,
    value: &str,
    options: &Options,
    environment: &mut Environment,
) -> Result<(), Error> {
    // Init's command line can be read inside, and the audit log holds it too.
    if options.command.iter().any(|word| contains_secret(word.as_bytes(), value)) {
        return Err(refused(
            declared,
            "is written in the command; put its variable in single quotes, for a shell inside to expand",
        ));
    }
    for other in environment.values_mut().filter(|other| contains_secret(other.as_bytes(), value)) {
        let replaced = String::from_utf8_lossy(other.as_bytes()).replace(value, &placeholder(&declared.name));
        *other = OsStringExt::from_vec(replaced.into_bytes());
    }
    Ok(())
}

/// Returns the variable that holds the placeholder, given the source that gave the value.
fn variable_for<'a>(declared: &'a aee_plan::Secret, source: &'a Source) -> Option<&'a String> {
    let variable =
        |source: &'a Source| if let Source::Env(variable) = source { Some(variable) } else { None };
    // An agent would prefer a variable to its login, and send the token as if it were a key.
    let first =
        declared.sources().find_map(variable).filter(|_| !declared.or.is_empty() && !is_refreshed(source));
    declared.variable.as_ref().or(variable(source).filter(|_| !declared.or.is_empty())).or(first)
}

fn refresh(source: &Source) -> Option<&Refresh<Pattern>> {
    if let Source::Field { login, .. } = source { login.as_ref()?.refresh.as_ref() } else { None }
}

fn is_refreshed(source: &Source) -> bool {
    refresh(source).is_some()
}

fn describe(source: &Source) -> String {
    match source {
        Source::Env(variable) => format!("the variable {variable}"),
        Source::Aws { profile: Some(name) } => format!("the AWS profile {}", quote(name)),
        Source::Aws { profile: None } => "your AWS profile".to_owned(),
        Source::File(file) | Source::Field { file, .. } => format!("the file {file}"),
        Source::Command(words) => format!("the command {}", quote(words.first().map_or("", String::as_str))),
    }
}

impl Loader<'_> {
    /// Returns the secret with the source that gave it, or else why no source did. A source that is there and
    /// cannot be used is an error, since the next one may belong to another account.
    fn first_present<'a>(
        &mut self,
        declared: &'a aee_plan::Secret,
    ) -> Result<Result<(Secret, &'a Source), NoSource>, Error> {
        for source in declared.sources() {
            match source {
                Source::File(file) | Source::Field { file, .. } => self.hide(file, source)?,
                // A command that is not needed now may run outside at a later launch.
                Source::Command(words) => FoundCommand::find(words, self.places)
                    .and_then(|found| found.map_or(Ok(()), |command| command.protect(self.controls)))
                    .map_err(|cause| unusable(declared, source, &cause))?,
                Source::Env(_) | Source::Aws { .. } => {}
            }
        }
        let mut absences = Vec::new();
        for source in declared.sources() {
            match self.fetch(declared, source).map_err(|cause| unusable(declared, source, &cause))? {
                Fetched::Absent(why) => absences.push(format!("{}: {why}", describe(source))),
                Fetched::Value(mut secret) => {
                    secret.token_urls =
                        declared.sources().filter_map(refresh).map(|refresh| refresh.url.clone()).collect();
                    self.put_placeholders(declared, source);
                    return Ok(Ok((secret, source)));
                }
            }
        }
        Ok(Err(NoSource(absences)))
    }

    /// Keeps a source's file from the sandbox. A login's copy starts empty, in place of an earlier run's.
    fn hide(&mut self, file: &Pattern, source: &Source) -> Result<(), Error> {
        let path = literal_path(self.places, file);
        let holds_a_secret = match source {
            // Such a file has other uses, and one without the field is left to the rules on files.
            Source::Field { field, login: None, .. } => {
                is_file(&path)?
                    && read_document(&path).ok().is_none_or(|document| document.text(field).is_some())
            }
            // A file that is missing now is hidden too, since the user may log in during the run.
            _ => is_file(&path)? || ok_unless_fault(path.metadata(), &path)?.is_none(),
        };
        if holds_a_secret {
            self.controls.hidden.push(path.clone());
        }
        if is_refreshed(source) {
            self.controls.hidden.push(LoginFile::replacement_path(&path));
        }
        if let Source::Field { login: Some(login), .. } = source {
            self.copy_of(&path, login);
        }
        Ok(())
    }

    fn copy_of(&mut self, file: &Path, login: &Login<Pattern>) -> &mut Document {
        let inside = path_in_cache(self.places, &login.into, file);
        self.copies.entry(inside).or_insert_with(|| {
            read_document(file).map_or_else(|_| Document::empty(file), |real| real.without_fields())
        })
    }

    /// Puts the placeholder in the login's copy. A key stands in each field that takes one, whichever source
    /// gave it, since some agents look nowhere else.
    fn put_placeholders(&mut self, declared: &aee_plan::Secret, supplier: &Source) {
        let takes_it =
            |source: &&Source| *source == supplier || !(is_refreshed(supplier) || is_refreshed(source));
        for source in declared.sources().filter(takes_it) {
            if let Source::Field { file, field, login: Some(login) } = source {
                self.copy_of(&literal_path(self.places, file), login)
                    .set(field.split('.'), placeholder(&declared.name).into());
            }
        }
    }

    fn fetch(&mut self, declared: &aee_plan::Secret, source: &Source) -> io::Result<Fetched> {
        let name = &declared.name;
        let is_one_of_several = !declared.or.is_empty() || declared.origin.optional;
        let absent = |why: &dyn std::fmt::Display| Ok(Fetched::Absent(why.to_string()));
        let secret = match source {
            Source::Aws { profile } => {
                match self.aws_profiles.load(name, profile.as_ref(), self.places, self.controls)? {
                    Ok(secret) => Ok(secret),
                    Err(why) => return absent(&why),
                }
            }
            Source::Env(variable) => match std::env::var_os(variable) {
                None => return absent(&"it is not set"),
                Some(value) if value.as_bytes().trim_ascii().is_empty() => return absent(&"it is empty"),
                Some(value) => Secret::new(name, value.as_bytes(), Supply::Fixed),
            },
            Source::File(file) => {
                let path = literal_path(self.places, file);
                match read_secret(&path) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => return absent(&error),
                    // A pipe can be read only once.
                    bytes => Secret::new(
                        name,
                        &bytes?,
                        if path.is_file() { Supply::File(path) } else { Supply::Fixed },
                    ),
                }
            }
            Source::Field { file, field, login } => {
                return self.fetch_field(name, &literal_path(self.places, file), field, login.as_deref());
            }
            Source::Command(words) => {
                let Some(command) = FoundCommand::find(words, self.places)? else {
                    return absent(&"it is not installed");
                };
                let output = match command.run_first(
                    if is_one_of_several { Stdio::null() } else { Stdio::inherit() },
                    self.controls,
                ) {
                    Ok(output) if output.trim_ascii().is_empty() => return absent(&"it is empty"),
                    Ok(output) => output,
                    Err(error) => return absent(&error),
                };
                Secret::new(name, &output, Supply::Command(SecretCommand::new(move || command.run_again())))
            }
        };
        secret.map(Fetched::Value)
    }

    fn fetch_field(
        &mut self,
        name: &str,
        file: &Path,
        field: &str,
        login: Option<&Login<Pattern>>,
    ) -> io::Result<Fetched> {
        let document = match read_document(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound || file.is_dir() => {
                return Ok(Fetched::Absent(error.to_string()));
            }
            document => document?,
        };
        let Some(value) = document.text(field) else {
            return Ok(Fetched::Absent(format!("it has no field {} with text in it", quote(field))));
        };
        let mut supply = Supply::Field { file: file.to_owned(), field: field.to_owned() };
        if let Some(login) = login {
            let refresh = login.map(|path| literal_path(self.places, path)).refresh;
            let copy = self.copy_of(file, login);
            for (field, value) in
                login.keep.iter().filter_map(|field| Some((field, document.get(field.split('.'))?)))
            {
                copy.set(field.split('.'), value.clone());
            }
            if let Some(refresh) = refresh {
                let login = LoginFile::new(name, (file, field), refresh, &document);
                login.fill_copy(&document, copy);
                supply = Supply::Login(Arc::new(login));
            }
        }
        Secret::new(name, value.as_bytes(), supply).map(Fetched::Value)
    }
}
