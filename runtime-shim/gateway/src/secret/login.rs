//! Reads and updates the file in which an agent keeps its OAuth tokens on the host.
//!
//! The sandbox has a copy with placeholders. The host's file is the only record of the real tokens, and other
//! sandboxes and the agent outside use it too, so it is read again each time and replaced in one step.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use aee_plan::Refresh;
use aee_settings::Document;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value};
use tempfile::NamedTempFile;

use super::login_locks::LoginLocks;
use super::{clean, jwt, placeholder, read_document, required};
use crate::lock;

/// Agents refresh a token that has less than five minutes left, so one with less than this is of no use.
const MIN_TIME_LEFT: SignedDuration = SignedDuration::from_mins(10);
/// This much more than the file's size is reserved on the disk for the new tokens.
const SPARE_BYTES: usize = 64 << 10;

pub struct LoginFile {
    secret: String,
    file: PathBuf,
    /// The field of the access token.
    field: String,
    pub(crate) refresh: Refresh<PathBuf>,
    /// The access token whose expiry the sandbox was last told.
    known: Mutex<String>,
    unsaved: Mutex<Option<Unsaved>>,
}

/// A refresh that could not be saved. It serves until the user logs in again.
#[derive(Clone)]
struct Unsaved {
    document: Document,
    /// The file still holds this refresh token.
    spent: Option<String>,
}

/// A refresh in progress, for which the locks are held.
pub struct Renewal<'a> {
    login: &'a LoginFile,
    before: Document,
    /// The file's path with no link in it, and the file that will take its place.
    target: PathBuf,
    replacement: NamedTempFile,
    _locks: LoginLocks,
}

impl LoginFile {
    pub fn new(
        secret: &str,
        (file, field): (&Path, &str),
        refresh: Refresh<PathBuf>,
        document: &Document,
    ) -> Self {
        Self {
            secret: secret.to_owned(),
            file: file.to_owned(),
            field: field.to_owned(),
            refresh,
            known: Mutex::new(document.text(field).unwrap_or_default().to_owned()),
            unsaved: Mutex::default(),
        }
    }

    /// Returns where new tokens lie until they take the place of `file`. No sandbox may open that path.
    pub fn replacement_path(file: &Path) -> PathBuf {
        file.canonicalize().unwrap_or_else(|_| file.to_owned()).with_added_extension("aee-new")
    }

    pub(crate) fn refresh_placeholder(&self) -> String {
        placeholder(&format!("{} refresh", self.secret))
    }

    /// Gives the sandbox's `copy` of the file the fields of the refresh, with no usable token among them.
    pub fn fill_copy(&self, real: &Document, copy: &mut Document) {
        let Refresh { token, expires, identity, renewed, .. } = &self.refresh;
        if real.text(token).is_some() {
            copy.set(token.split('.'), self.refresh_placeholder().into());
        }
        if let Some((field, token)) = identity.as_ref().and_then(|field| Some((field, real.text(field)?))) {
            copy.set(field.split('.'), jwt::without_signature(token).into());
        }
        for field in expires.iter().chain(renewed) {
            if let Some(time) = real.get(field.split('.')) {
                copy.set(field.split('.'), time.clone());
            }
        }
    }

    fn read(&self) -> io::Result<Document> {
        let saved = read_document(&self.file);
        match lock(&self.unsaved).clone() {
            Some(Unsaved { document, spent }) if !self.has_another_login(&saved, spent.as_deref()) => {
                Ok(document)
            }
            _ => saved,
        }
    }

    fn has_another_login(&self, document: &io::Result<Document>, refresh_token: Option<&str>) -> bool {
        let found = document.as_ref().ok().and_then(|document| document.text(&self.refresh.token));
        found.is_some() && found != refresh_token
    }

    /// Returns the access token, and then the other tokens.
    pub(super) fn tokens(&self) -> io::Result<Vec<String>> {
        let document = self.read()?;
        let others = [&self.refresh.token].into_iter().chain(&self.refresh.identity);
        let others = others.filter_map(|field| clean(document.text(field)?.as_bytes()).ok());
        Ok([clean(required(&document, &self.field)?.as_bytes())?].into_iter().chain(others).collect())
    }

    /// Takes the locks, and makes sure that new tokens can be saved. A refresh spends the old token, so none
    /// may be sent before that is known.
    pub(crate) async fn begin_renewal(&self) -> io::Result<Renewal<'_>> {
        let target = self.file.canonicalize()?;
        let directory = target.parent().ok_or(ErrorKind::NotFound)?;
        let locks = LoginLocks::take(directory, &self.refresh.locks).await?;
        let before = self.read()?;
        // A file that is a mount of its own can be read-only in a directory that is not.
        if let Err(error) = File::options().write(true).open(&target)
            && error.kind() == ErrorKind::ReadOnlyFilesystem
        {
            return Err(error);
        }
        // The lock is held, so a file of this name was left by a shim that was killed.
        let path = Self::replacement_path(&target);
        let _ = std::fs::remove_file(&path);
        let name = path.file_name().unwrap_or_default();
        let mut replacement = tempfile::Builder::new().prefix(name).rand_bytes(0).tempfile_in(directory)?;
        replacement.write_all(&vec![b' '; before.to_bytes()?.len() + SPARE_BYTES])?;
        Ok(Renewal { login: self, before, target, replacement, _locks: locks })
    }
}

impl Renewal<'_> {
    pub fn refresh_token(&self) -> io::Result<&str> {
        required(&self.before, &self.login.refresh.token)
    }

    /// Returns the reply for the sandbox if someone else has refreshed the login since it last heard.
    pub fn reply_if_already_renewed(&self) -> Option<Map<String, Value>> {
        let LoginFile { field, refresh, known, .. } = self.login;
        let token = self.before.text(field).filter(|token| *token != *lock(known))?;
        let saved = refresh.expires.as_ref().and_then(|field| self.before.get(field.split('.'))?.as_f64());
        let expiry = saved
            .and_then(|time| Timestamp::from_millisecond(time as i64).ok())
            .or_else(|| jwt::expiry(token));
        let time_left = expiry.map(|expiry| expiry.duration_since(Timestamp::now()));
        if time_left.is_some_and(|left| left < MIN_TIME_LEFT) {
            return None;
        }
        token.clone_into(&mut lock(known));
        let mut reply = Map::from_iter([("token_type".to_owned(), "Bearer".into())]);
        reply.extend(time_left.map(|left| ("expires_in".to_owned(), left.as_secs().into())));
        let identity = refresh.identity.as_ref().and_then(|field| self.before.text(field));
        reply.extend(identity.map(|token| ("id_token".to_owned(), token.into())));
        self.hide_tokens(&mut reply);
        Some(reply)
    }

    /// Saves the tokens in the server's `reply` to the host's file, and puts placeholders in the reply.
    pub fn save(self, reply: &mut Map<String, Value>) -> io::Result<()> {
        let LoginFile { field, refresh, known, unsaved, .. } = self.login;
        // An agent that takes no lock may have changed other fields meanwhile.
        let current = self.login.read();
        if self.login.has_another_login(&current, self.before.text(&refresh.token)) {
            // The user has logged in again, perhaps to another account, so the reply's tokens are not wanted.
            self.hide_tokens(reply);
            return Ok(());
        }
        let mut document = current.ok().filter(|now| !now.is_empty()).unwrap_or_else(|| self.before.clone());
        let now = Timestamp::now();
        let token = |name: &str| {
            reply.get(name).filter(|token| token.as_str().is_some_and(|text| !text.is_empty())).cloned()
        };
        let lifetime =
            reply.get("expires_in").and_then(|time| time.as_f64().or_else(|| time.as_str()?.parse().ok()));
        for (field, value) in [
            (Some(field), token("access_token")),
            (Some(&refresh.token), token("refresh_token")),
            (refresh.identity.as_ref(), token("id_token")),
            (
                refresh.expires.as_ref(),
                lifetime.map(|seconds| now.as_millisecond().saturating_add((seconds * 1000.0) as i64).into()),
            ),
            (refresh.renewed.as_ref(), Some(now.to_string().into())),
        ] {
            if let Some((field, value)) = field.zip(value) {
                document.set(field.split('.'), value);
            }
        }
        document.text(field).unwrap_or_default().clone_into(&mut lock(known));
        self.hide_tokens(reply);
        let written = write(&document, self.replacement, &self.target);
        let spent = || Some(read_document(&self.target).ok()?.text(&refresh.token)?.to_owned());
        *lock(unsaved) = written.is_err().then(|| Unsaved { document, spent: spent() });
        written
    }

    /// Leaves no token in a reply: the two that the agent needs become placeholders.
    fn hide_tokens(&self, reply: &mut Map<String, Value>) {
        let identity = reply.get("id_token").and_then(Value::as_str).map(jwt::without_signature);
        drop_credentials(reply);
        reply.insert("access_token".to_owned(), placeholder(&self.login.secret).into());
        reply.insert("refresh_token".to_owned(), self.login.refresh_placeholder().into());
        reply.extend(identity.map(|token| ("id_token".to_owned(), token.into())));
    }
}

fn drop_credentials(table: &mut Map<String, Value>) {
    table.retain(|name, _| !aee_settings::names_credential(name));
    table.values_mut().for_each(drop_credentials_within);
}

fn drop_credentials_within(value: &mut Value) {
    match value {
        Value::Object(table) => drop_credentials(table),
        Value::Array(items) => items.iter_mut().for_each(drop_credentials_within),
        _ => {}
    }
}

/// Writes over the space that `replacement` has reserved, and renames it to `target`.
fn write(document: &Document, replacement: NamedTempFile, target: &Path) -> io::Result<()> {
    let bytes = document.to_bytes()?;
    let file = replacement.as_file();
    let old = target.metadata()?;
    // Under `sudo`, the login must stay its user's. Anyone but root may be unable to keep its group.
    let _ = fchown(file, Some(old.uid()), Some(old.gid()));
    file.set_permissions(old.permissions())?;
    overwrite(file, &bytes)?;
    match replacement.persist(target) {
        Ok(_) => Ok(()),
        // A file that is mounted into a container cannot be replaced.
        Err(_) => overwrite(&File::options().write(true).open(target)?, &bytes),
    }
}

fn overwrite(file: &File, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, 0)?;
    file.set_len(bytes.len() as u64)?;
    file.sync_all()
}
