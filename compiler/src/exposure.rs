//! Builds the report of `aeepc exposure`: what a sandbox can read, and each way that data can leave it.
//!
//! The field names here are those of the JSON report. Each `rule` field holds a rule's `file:line`.

use aee_lang::{Effect, FileAction, Kind, Labels, Limit, Places, Policy, Rule, Secret, SecretSource};
use aee_plan::quote;
use serde::Serialize;

use aee_load::first_line;
use aee_review::DeniedFilesInGit;
use aee_review::breadth;
use aee_review::{Channel, channels, still_open};

/// The whole report.
#[derive(Serialize)]
pub struct Exposure {
    readable: Vec<ReadRow>,
    /// What `deny` rules take out of `readable`.
    hidden: Vec<ReadRow>,
    /// The hidden files that git still has.
    history: DeniedFilesInGit,
    broad: Vec<BroadGrantRow>,
    secrets: Vec<SecretRow>,
    signing: Vec<SigningRow>,
    /// The rules on commands, which close no channel.
    commands: Vec<StatementRow>,
    /// The open channels come first, and then the wide ones.
    channels: Vec<ChannelRow>,
    labels: Vec<LabelRow>,
    upload_limit_bytes: Option<u64>,
}

/// Where a label comes from, and where data can go from a sandbox that holds just that one.
#[derive(Serialize)]
struct LabelRow {
    name: String,
    sources: Vec<StatementRow>,
    /// The rules that wait for it, alone or with other labels.
    rules: Vec<StatementRow>,
    channels: Vec<ChannelRow>,
}

/// The files or variables that one rule makes readable, or hides.
#[derive(Serialize)]
struct ReadRow {
    rule: String,
    /// This is `files` or `env`.
    kind: &'static str,
    targets: Vec<String>,
    except: Vec<String>,
    /// The sandbox reads a copy in which credentials are withheld.
    redacted: bool,
    /// Unless this is empty, the copy holds only these fields.
    keep: Vec<String>,
}

#[derive(Serialize)]
struct BroadGrantRow {
    rule: String,
    text: String,
    trusted: bool,
    reason: String,
}

/// A secret that stays outside the sandbox, and the requests that carry it.
#[derive(Serialize)]
struct SecretRow {
    rule: String,
    name: String,
    /// The first of these that is there gives the value.
    sources: Vec<String>,
    /// A reply from one of these URLs replaces the tokens in the host's login file.
    refreshed_at: Vec<String>,
    sent_to: Vec<String>,
}

/// A key that signs for the sandbox's git, and stays outside.
#[derive(Serialize)]
struct SigningRow {
    rule: String,
    key: String,
}

#[derive(Serialize)]
struct StatementRow {
    rule: String,
    text: String,
}

#[derive(Serialize)]
struct ChannelRow {
    rule: String,
    text: String,
    open: bool,
    /// Whether any readable file can be sent through it.
    wide: bool,
    trusted: bool,
    /// Whatever is sent waits for approval.
    asks: bool,
    to: String,
    carries: &'static str,
    receiver: &'static str,
    narrower: Option<String>,
}

impl Exposure {
    pub fn new(policy: &Policy, places: &Places) -> Self {
        let rows_with = |effect| {
            let own = policy.rules.iter().filter(move |rule| rule.effect == effect);
            let stand_ins = policy.rules.iter().filter(move |_| effect == Effect::Allow);
            let logins = declarations(policy).filter(move |_| effect == Effect::Allow);
            own.filter_map(|rule| read_row(policy, rule))
                .chain(stand_ins.filter_map(|rule| stand_in_row(policy, rule)))
                .chain(logins.flat_map(|(rule, secret)| login_rows(policy, rule, secret)))
        };
        let mut sent = std::collections::HashMap::<_, Vec<_>>::new();
        for rule in policy.every_rule() {
            if let Kind::Web(web) = &rule.kind {
                for name in web.secrets() {
                    let urls = web.urls.list.iter().map(|url| format!("{} {url}", web.action()));
                    sent.entry(name).or_default().extend(urls);
                }
            } else if let Kind::Route(route) = &rule.kind
                && let Some(name) = &route.with
            {
                sent.entry(name).or_default().push(format!("model {}", route.to));
            }
        }
        let secrets = declarations(policy).map(|(rule, secret)| SecretRow {
            rule: policy.location(&rule.origin),
            name: secret.name.clone(),
            sources: secret.sources.iter().map(spell_source).collect(),
            refreshed_at: secret
                .logins()
                .filter_map(|login| Some(login.refresh.as_ref()?.url.clone()))
                .collect(),
            sent_to: sent.remove(&secret.name).unwrap_or_default(),
        });
        let channels = channel_rows(policy, channels(policy).map(|channel| (channel.rule.asks, channel)));
        let broad = breadth::grants(policy, places).into_iter().map(
            |breadth::BroadGrant { rule, reason, .. }| BroadGrantRow {
                rule: policy.location(&rule.origin),
                text: first_line(policy, rule),
                trusted: rule.trusted,
                reason,
            },
        );
        let upload =
            |rule: &Rule| if let Kind::Limit(Limit::Upload(bytes)) = rule.kind { Some(bytes) } else { None };
        Self {
            readable: rows_with(Effect::Allow).collect(),
            hidden: rows_with(Effect::Deny).collect(),
            history: DeniedFilesInGit::search(policy, places),
            broad: broad.collect(),
            secrets: secrets.collect(),
            signing: policy.rules.iter().flat_map(|rule| signing_rows(policy, rule)).collect(),
            commands: statement_rows(policy, |rule| matches!(rule.kind, Kind::Commands(_))),
            channels,
            labels: policy.labels().into_iter().map(|name| label_row(policy, name, places)).collect(),
            upload_limit_bytes: policy.rules.iter().filter_map(upload).min(),
        }
    }

    /// Returns the report for people.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec!["Readable".to_owned()];
        let (system, own): (Vec<_>, Vec<_>) = self
            .readable
            .iter()
            .partition(|row| ["std.base:", "std.gpu:"].iter().any(|module| row.rule.starts_with(module)));
        if !system.is_empty() {
            lines.push("  system programs and settings, the locale and the user's name (std)".to_owned());
        }
        lines.extend(
            own.iter().map(|row| row.line("")).chain(self.hidden.iter().map(|row| row.line("but not "))),
        );
        lines.push("  whatever comes back through the ways below".to_owned());
        let history = self.history.lines();
        if !history.is_empty() {
            lines.push("\nNot hidden after all".to_owned());
        }
        lines.extend(history.iter().map(|line| format!("  {line}")));
        if !self.broad.is_empty() {
            lines.push("\nBroad grants".to_owned());
        }
        for BroadGrantRow { rule, text, trusted, reason } in &self.broad {
            let kind = if *trusted { "broad, trusted" } else { "broad" };
            lines.push(format!("  {reason} ({kind})\n    {rule}: {text}"));
        }
        if !self.secrets.is_empty() {
            lines.push("\nSecrets, which stay outside".to_owned());
        }
        for SecretRow { rule, name, sources, refreshed_at, sent_to } in &self.secrets {
            lines.push(format!(
                "  {name} ({rule}), sent with{}",
                if sent_to.is_empty() { " no rule" } else { ":" }
            ));
            lines.extend(sent_to.iter().map(|request| format!("    {request}")));
            lines.push(format!("    taken from {}", sources.join(" or ")));
            lines.extend(
                refreshed_at.iter().map(|url| format!("    new tokens from {url} are saved to your login")),
            );
        }
        if !self.signing.is_empty() {
            lines.push("\nSigning keys, which stay outside".to_owned());
        }
        for SigningRow { rule, key } in &self.signing {
            lines.push(format!("  {key} ({rule}) signs any commit or tag that the sandbox makes"));
        }
        if !self.commands.is_empty() {
            lines.push(
                "\nRules on commands, which stop accidents and close none of the ways below".to_owned(),
            );
        }
        lines.extend(self.commands.iter().map(|StatementRow { rule, text }| format!("  {rule}: {text}")));
        lines.push("\nWays out".to_owned());
        for channel in &self.channels {
            lines.push(format!(
                "  {} ({})\n    {}: {}",
                channel.to,
                channel.kind(),
                channel.rule,
                channel.text
            ));
            lines.push(format!("    carries {}, to {}", channel.carries, channel.receiver));
            lines.extend(
                channel.narrower.iter().flat_map(|advice| advice.lines()).map(|line| format!("    {line}")),
            );
        }
        lines.push("  standard output and error, and the exit status (narrow)\n    carry any bytes, to whoever runs the shim".to_owned());
        lines.extend(self.labels.iter().flat_map(LabelRow::lines));
        lines.push(format!("\n{}", self.summary()));
        lines
    }

    fn summary(&self) -> String {
        let open = self.channels.iter().filter(|channel| channel.open).count();
        let wide = self.channels.iter().filter(|channel| channel.wide && !channel.open).count();
        let ways = match (open, wide) {
            (_, 0) => format!("Open channels: {open}."),
            (0, _) => {
                format!("Wide channels: {wide}, each of which can carry any readable file to its receiver.")
            }
            _ => format!("Open channels: {open}. Wide ones: {wide}. Each can carry any readable file."),
        };
        let counts =
            [("Broad grants", self.broad.len()), ("Denied files that git has", self.history.committed.len())];
        let others =
            counts.iter().filter(|(_, count)| *count > 0).map(|(what, count)| format!(" {what}: {count}."));
        let limit = self.upload_limit_bytes.map_or_else(
            || "No `limit upload` bounds what is sent".to_owned(),
            |amount| {
                format!(
                    "At most {} is sent",
                    aee_plan::Quota { resource: aee_plan::Resource::Upload, amount }
                )
            },
        );
        format!("{ways}{} {limit} over the network.", String::from_iter(others))
    }
}

impl ChannelRow {
    fn kind(&self) -> &'static str {
        match (self.open, self.trusted) {
            (true, false) => "open",
            (true, true) => "open, trusted",
            (false, _) if self.wide => "wide",
            (false, _) => "narrow",
        }
    }
}

impl LabelRow {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![format!("\nOnce the sandbox holds the label {}", self.name)];
        lines.extend(
            self.sources
                .iter()
                .chain(&self.rules)
                .map(|StatementRow { rule, text }| format!("  {rule}: {text}")),
        );
        lines.push("  data can still go to standard output and error, and to:".to_owned());
        for channel in &self.channels {
            let approval = if channel.asks { ", with approval" } else { "" };
            lines.push(format!("    {} ({}{approval}), by {}", channel.to, channel.kind(), channel.rule));
        }
        if self.channels.is_empty() {
            lines.push("    nothing else".to_owned());
        }
        lines
    }
}

/// Each channel comes with whether it asks. The open ones are put first, and then the wide ones.
fn channel_rows<'a>(policy: &Policy, channels: impl Iterator<Item = (bool, Channel<'a>)>) -> Vec<ChannelRow> {
    let mut rows = Vec::from_iter(channels.map(|(asks, channel)| ChannelRow {
        rule: policy.location(&channel.rule.origin),
        text: first_line(policy, channel.rule),
        wide: channel.is_wide(),
        open: channel.open && !asks,
        trusted: channel.rule.trusted,
        asks,
        to: channel.to,
        carries: channel.carries,
        receiver: channel.receiver,
        narrower: channel.narrower,
    }));
    rows.sort_by_key(|row| (!row.open, !row.wide));
    rows
}

fn statement_rows(policy: &Policy, is_wanted: impl Fn(&&Rule) -> bool) -> Vec<StatementRow> {
    let mut rules = Vec::from_iter(policy.every_rule().filter(is_wanted));
    rules.dedup_by_key(|rule| &rule.origin);
    let row =
        |rule: &Rule| StatementRow { rule: policy.location(&rule.origin), text: first_line(policy, rule) };
    rules.into_iter().map(row).collect()
}

fn label_row(policy: &Policy, name: String, places: &Places) -> LabelRow {
    let held = Labels::from([name.clone()]);
    let applying = policy.holding(&held);
    let channels = match aee_compare::open_grants(policy, &held, places) {
        Ok(open) => channel_rows(
            policy,
            still_open(applying, &open).into_iter().map(|(one, grant)| (grant.asks, one)),
        ),
        // Where the search gives up, none counts as closed.
        Err(_) => channel_rows(policy, channels(applying).map(|channel| (channel.rule.asks, channel))),
    };
    LabelRow {
        sources: statement_rows(policy, |rule| rule.label.as_ref() == Some(&name)),
        rules: statement_rows(policy, |rule| rule.after.contains(&name)),
        channels,
        name,
    }
}

impl ReadRow {
    fn line(&self, lead: &str) -> String {
        let kind = if self.kind == "env" { "env " } else { "" };
        let except = if self.except.is_empty() {
            String::new()
        } else {
            format!(" except {}", self.except.join(", "))
        };
        let copy = match (self.redacted, self.keep.is_empty()) {
            (false, _) => String::new(),
            (true, true) => ", redacted".to_owned(),
            (true, false) => {
                format!(
                    ", redacted, and only {}",
                    Vec::from_iter(self.keep.iter().map(|field| quote(field))).join(", ")
                )
            }
        };
        format!("  {lead}{kind}{}{except}{copy} ({})", self.targets.join(", "), self.rule)
    }
}

fn signing_rows(policy: &Policy, rule: &Rule) -> Vec<SigningRow> {
    let (Kind::Signing(keys), Effect::Allow) = (&rule.kind, rule.effect) else { return Vec::new() };
    keys.iter().map(|key| SigningRow { rule: policy.location(&rule.origin), key: key.to_string() }).collect()
}

/// Returns each secret once. A statement makes one rule for each variable after its `as`.
fn declarations(policy: &Policy) -> impl Iterator<Item = (&Rule, &Secret)> {
    let mut seen = std::collections::HashSet::new();
    policy.secrets().filter(move |(_, secret)| seen.insert(&secret.name))
}

/// Spells a source as a policy would. A command's arguments are left out, since one may be a credential.
fn spell_source(source: &SecretSource) -> String {
    match source {
        SecretSource::Env(name) => format!("env {}", quote(name)),
        SecretSource::File(file) => format!("file {file}"),
        SecretSource::Aws(profile) => {
            profile.as_ref().map_or("aws".to_owned(), |name| format!("aws {}", quote(name)))
        }
        SecretSource::Field { file, field, .. } => format!("file {file} field {}", quote(field)),
        SecretSource::Command(words) => {
            format!("command {}", quote(words.first().map_or("", String::as_str)))
        }
    }
}

/// Returns the fields of a secret's login files that the sandbox gets beside the placeholders.
fn login_rows(policy: &Policy, rule: &Rule, secret: &Secret) -> Vec<ReadRow> {
    let row = |source: &SecretSource| match source {
        SecretSource::Field { file, login: Some(login), .. } if !login.keep.is_empty() => Some(ReadRow {
            rule: policy.location(&rule.origin),
            kind: "files",
            targets: vec![file.to_string()],
            except: Vec::new(),
            redacted: true,
            keep: login.keep.clone(),
        }),
        _ => None,
    };
    secret.sources.iter().filter_map(row).collect()
}

/// Returns the file that `rule` shows in place of a denied one. It is readable even if the same rule denies
/// it.
fn stand_in_row(policy: &Policy, rule: &Rule) -> Option<ReadRow> {
    let Some(aee_lang::StandIn::File(path)) = &rule.instead else { return None };
    Some(ReadRow {
        rule: policy.location(&rule.origin),
        kind: "files",
        targets: vec![path.to_string()],
        except: Vec::new(),
        redacted: false,
        keep: Vec::new(),
    })
}

/// Returns the files or variables whose reading `rule` allows or denies. `allow write` and `allow exec`
/// include reading.
fn read_row(policy: &Policy, rule: &Rule) -> Option<ReadRow> {
    let (kind, [targets, except]) = match &rule.kind {
        Kind::Files { actions, paths } => {
            let reads = |action: &FileAction| {
                *action == FileAction::Read || (rule.effect == Effect::Allow && *action != FileAction::Socket)
            };
            let spelt =
                [&paths.list, &paths.except].map(|list| list.iter().map(ToString::to_string).collect());
            actions.iter().any(reads).then_some(("files", spelt))?
        }
        Kind::Env(names) => (
            "env",
            [&names.list, &names.except].map(|list| list.iter().map(|name| format!("\"{name}\"")).collect()),
        ),
        _ => return None,
    };
    let (redacted, keep) =
        rule.presentation.as_ref().map(|shown| (shown.redacted, shown.keep.clone())).unwrap_or_default();
    Some(ReadRow { rule: policy.location(&rule.origin), kind, targets, except, redacted, keep })
}
