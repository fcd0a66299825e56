//! Prepares an `aws` secret. The user's keys and files stay outside, and the sandbox gets profiles of the same
//! names that hold placeholders.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;

use aee_files::{Controls, Places, Supplied};
use aee_gateway::{AwsSupply, Secret, placeholder};
use aee_plan::{AWS_DIRECTORY, AWS_VARIABLES};
use aee_settings::AwsSection;

use super::aws_keys::{AwsProfile, DEFAULT_PROFILE, KeySource, SERVICES, keys_in_variables, variable};
use super::{Environment, is_file};

const CONFIG: &str = "/dev/aee/aws-config";
const ENDPOINT: &str = "endpoint_url";
/// The sandbox gets these settings of a profile, and those nested in `s3`. They say where requests go and how
/// they look.
const KEPT_SETTINGS: [&str; 8] = [
    "endpoint_url",
    "max_attempts",
    "output",
    "region",
    "request_checksum_calculation",
    "response_checksum_validation",
    "use_dualstack_endpoint",
    "use_fips_endpoint",
];

/// The profiles that the sandbox gets.
#[derive(Default)]
pub struct PlaceholderProfiles {
    by_name: BTreeMap<String, AwsSection>,
    is_declared: bool,
}

impl PlaceholderProfiles {
    /// Fetches the keys of the secret `name`. The inner error says why the profile has none.
    pub fn load(
        &mut self,
        name: &str,
        named: Option<&String>,
        places: &Places,
        controls: &mut Controls,
    ) -> io::Result<io::Result<Secret>> {
        self.is_declared = true;
        let profile = AwsProfile::new(named, places);
        controls.hidden.push(crate::programs::anchored(AWS_DIRECTORY, places));
        let token_file = variable("AWS_WEB_IDENTITY_TOKEN_FILE").map(std::path::absolute).transpose()?;
        for file in [&profile.config, &profile.credentials].into_iter().chain(&token_file) {
            if is_file(file).map_err(io::Error::other)? || !file.exists() {
                controls.hidden.push(file.clone());
            }
        }
        profile.protect_commands(places, controls)?;
        let settings = profile.settings()?;
        let (keys, source) = match keys_in_variables().filter(|_| named.is_none()).transpose()? {
            Some(keys) => (keys.clone(), KeySource::Variables(keys)),
            None => match profile.first_keys(settings.as_ref(), places, controls)? {
                Ok(found) => found,
                Err(why) => return Ok(Err(why)),
            },
        };
        let inside = inside_settings(name, settings.unwrap_or_default());
        let region = inside.get("region").cloned();
        self.by_name.entry(DEFAULT_PROFILE.to_owned()).or_insert_with(|| inside.clone());
        self.by_name.insert(profile.name.clone(), inside);
        Ok(Ok(Secret::aws(name, AwsSupply::new(keys, region, move || profile.fetch(&source)))))
    }

    /// Gives the sandbox the profiles. Some tools read no file, so the default profile is in variables too.
    pub fn supply(self, environment: &mut Environment, supplied: &mut Vec<Supplied>) {
        for name in AWS_VARIABLES.iter().filter(|_| self.is_declared) {
            environment.remove(OsStr::new(name));
        }
        let Some(default) = self.by_name.get(DEFAULT_PROFILE) else { return };
        let mut variables = vec![
            ("AWS_ACCESS_KEY_ID", "aws_access_key_id"),
            ("AWS_SECRET_ACCESS_KEY", "aws_secret_access_key"),
        ];
        // A variable would override the other profiles' own settings.
        if self.by_name.values().all(|profile| profile == default) {
            variables.extend([
                ("AWS_REGION", "region"),
                ("AWS_DEFAULT_REGION", "region"),
                ("AWS_ENDPOINT_URL", "endpoint_url"),
            ]);
        }
        for (name, setting) in variables {
            // That variable would override the services' own endpoints.
            let is_narrowed =
                setting == ENDPOINT && default.keys().any(|name| endpoint_service(name).is_some());
            if let Some(value) = default.get(setting).filter(|_| !is_narrowed) {
                environment.entry(name.into()).or_insert_with(|| value.into());
            }
        }
        environment.insert("AWS_CONFIG_FILE".into(), CONFIG.into());
        let text: String = self
            .by_name
            .iter()
            .enumerate()
            .map(|(number, (name, settings))| section_text(number, name, settings))
            .collect();
        supplied.push(Supplied { path: CONFIG.into(), bytes: text.into_bytes().into(), stand_in: false });
    }
}

fn inside_settings(secret: &str, mut settings: AwsSection) -> AwsSection {
    let overrides =
        [("region", "AWS_DEFAULT_REGION"), ("region", "AWS_REGION"), ("endpoint_url", "AWS_ENDPOINT_URL")];
    for (setting, name) in overrides {
        settings.extend(variable(name).map(|value| (setting.to_owned(), value)));
    }
    // AWS's tools prefer that variable to a `services` section, and a service's own variable to both.
    if variable("AWS_ENDPOINT_URL").is_some() {
        settings.retain(|name, _| !name.starts_with(SERVICES));
    }
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if let Some((service, url)) = name.strip_prefix("AWS_ENDPOINT_URL_").zip(variable(&name)) {
            settings.insert(format!("{SERVICES}{}.{ENDPOINT}", service.to_ascii_lowercase()), url);
        }
    }
    settings.retain(|name, value| {
        (KEPT_SETTINGS.contains(&name.as_str())
            || endpoint_service(name).is_some()
            || name.starts_with("s3."))
            && !value.contains(['@', '?', '\n'])
    });
    for name in ["aws_access_key_id", "aws_secret_access_key"] {
        settings.insert(name.to_owned(), placeholder(secret));
    }
    settings
}

/// Returns the service whose own endpoint a setting gives.
fn endpoint_service(setting: &str) -> Option<&str> {
    setting.strip_prefix(SERVICES)?.strip_suffix(ENDPOINT)?.strip_suffix('.')
}

/// `number` tells the profile's `services` section from those of the others.
fn section_text(number: usize, name: &str, settings: &AwsSection) -> String {
    let title = match name {
        DEFAULT_PROFILE => name.to_owned(),
        _ if name.contains(' ') => format!("profile \"{name}\""),
        _ => format!("profile {name}"),
    };
    let [mut text, mut nested, mut services] = [format!("[{title}]\n"), String::new(), String::new()];
    for (name, value) in settings {
        match (name.strip_prefix("s3."), endpoint_service(name)) {
            (Some(name), _) => nested += &format!("  {name} = {value}\n"),
            (_, Some(service)) => services += &format!("{service} =\n  {ENDPOINT} = {value}\n"),
            _ => text += &format!("{name} = {value}\n"),
        }
    }
    if !nested.is_empty() {
        text += &format!("s3 =\n{nested}");
    }
    if !services.is_empty() {
        text += &format!("services = aee-{number}\n[services aee-{number}]\n{services}");
    }
    text
}
