//! Gets the keys of an AWS profile, outside the sandbox.
//!
//! Keys in a file and a `credential_process` are read here. A role, single sign-on and the like take requests
//! to AWS, so they are left to the user's own AWS CLI or botocore.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use aee_files::{Controls, Places};
use aee_gateway::AwsKeys;
use aee_settings::{AwsSection, MAX_DOCUMENT_BYTES, aws_sections};
use serde::Deserialize;

use super::secret_command::FoundCommand;

/// A profile has the settings of its `services` section under this prefix, as `services.s3.endpoint_url`.
pub const SERVICES: &str = "services.";
pub const DEFAULT_PROFILE: &str = "default";
/// A shorter key would be masked all over a reply.
const MIN_KEY_BYTES: usize = 4;
/// A profile with one of these settings gets its keys from AWS, whatever else it has.
const ASKING_AWS: [&str; 5] =
    ["login_session", "role_arn", "sso_session", "sso_start_url", "web_identity_token_file"];
/// Version 1 of the CLI cannot export keys, but its library can.
const ASK_BOTOCORE: &str = "import json, sys, botocore.session
found = botocore.session.Session(profile=sys.argv[1] or None).get_credentials()
keys, expiry = found.get_frozen_credentials(), getattr(found, '_expiry_time', None)
print(json.dumps(dict(AccessKeyId=keys.access_key, SecretAccessKey=keys.secret_key,
    SessionToken=keys.token, Expiration=expiry and expiry.isoformat())))";

/// A profile, and the two files that may describe it.
pub struct AwsProfile {
    pub name: String,
    /// The policy or `AWS_PROFILE` chose it, so it must be in one of the files.
    pub is_chosen: bool,
    pub config: PathBuf,
    pub credentials: PathBuf,
}

/// Where a profile's keys come from. It is settled at the launch.
pub enum KeySource {
    Variables(AwsKeys),
    Files,
    Command(FoundCommand),
}

/// What a `credential_process` prints.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PrintedKeys {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl AwsProfile {
    pub fn new(named: Option<&String>, places: &Places) -> Self {
        let file = |name, usual| match variable(name) {
            Some(path) => {
                std::path::absolute(crate::programs::anchored(&path, places)).unwrap_or_else(|_| path.into())
            }
            None => places.home.join(".aws").join(usual),
        };
        let chosen =
            named.cloned().or_else(|| variable("AWS_PROFILE")).or_else(|| variable("AWS_DEFAULT_PROFILE"));
        Self {
            is_chosen: chosen.is_some(),
            name: chosen.unwrap_or_else(|| DEFAULT_PROFILE.to_owned()),
            config: file("AWS_CONFIG_FILE", "config"),
            credentials: file("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
        }
    }

    /// Returns the profile's settings from both files, or `None` if neither has the profile.
    pub fn settings(&self) -> io::Result<Option<AwsSection>> {
        let mut config = read_sections(&self.config)?;
        let plain = config.remove(DEFAULT_PROFILE).filter(|_| self.name == DEFAULT_PROFILE);
        let parts = [
            plain,
            config.remove(&format!("profile {}", self.name)),
            read_sections(&self.credentials)?.remove(&self.name),
        ];
        let settings = parts.iter().any(Option::is_some).then(|| parts.into_iter().flatten().flatten());
        Ok(settings.map(AwsSection::from_iter).map(|mut settings| {
            let services =
                settings.get("services").and_then(|name| config.remove(&format!("services {name}")));
            let nested = services.into_iter().flatten();
            settings.extend(nested.map(|(name, value)| (format!("{SERVICES}{name}"), value)));
            settings
        }))
    }

    /// Returns the profile's first keys with their source. The inner error says why it has none.
    pub fn first_keys(
        &self,
        settings: Option<&AwsSection>,
        places: &Places,
        controls: &mut Controls,
    ) -> io::Result<io::Result<(AwsKeys, KeySource)>> {
        let absent = |why: &str| Ok(Err(io::Error::other(why)));
        if settings.is_none() && self.is_chosen {
            return absent(&format!(
                "neither {} nor {} has it",
                places.spell(&self.config),
                places.spell(&self.credentials)
            ));
        }
        let setting = |name: &str| settings.and_then(|settings| settings.get(name));
        let asks_aws = ASKING_AWS.iter().any(|name| setting(name).is_some());
        let commands = match setting("credential_process") {
            _ if !asks_aws && setting("aws_access_key_id").is_some() => {
                return Ok(Ok((self.fetch(&KeySource::Files)?, KeySource::Files)));
            }
            Some(line) if !asks_aws => vec![words(line)?],
            _ => self.exporters(),
        };
        let mut failures = Vec::new();
        for words in commands {
            let program = words.first().map_or("", String::as_str);
            let Some(command) = FoundCommand::find(&words, places)? else {
                failures.push(format!("{program} is not installed"));
                continue;
            };
            command.protect(controls)?;
            let is_own = !asks_aws && setting("credential_process").is_some();
            match command.run_first(if is_own { Stdio::inherit() } else { Stdio::null() }, controls) {
                Ok(output) => {
                    let keys = printed_keys(&output)?;
                    command.hide_files_with(&keys.secret, controls)?;
                    return Ok(Ok((keys, KeySource::Command(command))));
                }
                Err(error) => failures.push(format!("{program} gave no keys, since {error}")),
            }
        }
        absent(&format!(
            "{}; see what `aws sts get-caller-identity` says of that profile",
            failures.join(", and ")
        ))
    }

    /// Makes the files of every profile's `credential_process` read-only, since a role may lead to any of them.
    pub fn protect_commands(&self, places: &Places, controls: &mut Controls) -> io::Result<()> {
        for file in [&self.config, &self.credentials] {
            for line in read_sections(file)?.values().filter_map(|section| section.get("credential_process"))
            {
                if let Some(command) = FoundCommand::find(&words(line).unwrap_or_default(), places)? {
                    command.protect(controls)?;
                }
            }
        }
        Ok(())
    }

    pub fn fetch(&self, source: &KeySource) -> io::Result<AwsKeys> {
        match source {
            KeySource::Variables(keys) => Ok(keys.clone()),
            KeySource::Command(command) => printed_keys(&command.run_again()?),
            KeySource::Files => {
                let mut settings = self.settings()?.unwrap_or_default();
                let mut take = |name: &str| settings.remove(name).filter(|value| !value.is_empty());
                checked(AwsKeys {
                    id: take("aws_access_key_id").unwrap_or_default(),
                    secret: take("aws_secret_access_key").unwrap_or_default(),
                    session_token: take("aws_session_token").or_else(|| take("aws_security_token")),
                    expiry: None,
                    is_from_file: true,
                })
            }
        }
    }

    /// Returns the commands that may print the keys of any kind of profile.
    fn exporters(&self) -> Vec<Vec<String>> {
        let name = if self.is_chosen { self.name.as_str() } else { "" };
        let option = self.is_chosen.then(|| format!("--profile={name}"));
        let cli = ["aws", "configure", "export-credentials", "--format=process"].map(str::to_owned);
        vec![
            cli.into_iter().chain(option).collect(),
            ["python3", "-c", ASK_BOTOCORE, name].map(str::to_owned).into(),
        ]
    }
}

/// Returns the keys in the shim's own variables, if it has any.
pub fn keys_in_variables() -> Option<io::Result<AwsKeys>> {
    Some(checked(AwsKeys {
        id: variable("AWS_ACCESS_KEY_ID")?,
        secret: variable("AWS_SECRET_ACCESS_KEY").unwrap_or_default(),
        session_token: variable("AWS_SESSION_TOKEN").or_else(|| variable("AWS_SECURITY_TOKEN")),
        expiry: None,
        is_from_file: false,
    }))
}

fn words(line: &str) -> io::Result<Vec<String>> {
    shlex::split(line)
        .ok_or_else(|| io::Error::other("its credential_process has a quote that is not closed"))
}

fn read_sections(path: &Path) -> io::Result<std::collections::BTreeMap<String, AwsSection>> {
    let failed = |why: &dyn std::fmt::Display| io::Error::other(format!("{}: {why}", path.display()));
    match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Default::default()),
        Ok(found) if found.len() > MAX_DOCUMENT_BYTES as u64 => return Err(failed(&"it is too large")),
        // People point these variables at /dev/null, to have no such file.
        Ok(found) if !found.is_file() => return Ok(Default::default()),
        _ => {}
    }
    aws_sections(&std::fs::read_to_string(path).map_err(|error| failed(&error))?)
        .map_err(|error| failed(&error))
}

fn printed_keys(output: &[u8]) -> io::Result<AwsKeys> {
    let printed: PrintedKeys = serde_json::from_slice(output).map_err(|_| {
        io::Error::other("its command did not print JSON with AccessKeyId and SecretAccessKey")
    })?;
    let expiry = printed.expiration.map(|time| time.parse()).transpose();
    checked(AwsKeys {
        id: printed.access_key_id,
        secret: printed.secret_access_key,
        session_token: printed.session_token.filter(|token| !token.is_empty()),
        expiry: expiry.map_err(|_| io::Error::other("its Expiration is not a time with a zone"))?,
        is_from_file: false,
    })
}

fn checked(keys: AwsKeys) -> io::Result<AwsKeys> {
    let parts = [
        ("access key ID", Some(&keys.id)),
        ("secret key", Some(&keys.secret)),
        ("session token", keys.session_token.as_ref()),
    ];
    let is_usable = |text: &String| {
        text.len() >= MIN_KEY_BYTES
            && text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"'".contains(&byte))
    };
    let unusable = parts.into_iter().find(|(_, text)| !text.is_none_or(is_usable)).map(|(part, _)| part);
    match unusable {
        Some(part) => Err(io::Error::other(format!(
            "its {part} is missing or too short, or has a space or a quote in it"
        ))),
        None => Ok(keys),
    }
}
