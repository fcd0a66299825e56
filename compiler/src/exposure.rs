//! `aeepc exposure`: what a sandbox can read, and each way out for it.

use aee_lang::{Effect, FileAction, Kind, Limit, Policy, Rule};
use serde::Serialize;

use crate::channels::channels;

#[derive(Serialize)]
pub struct Exposure {
    readable: Vec<Reach>,
    /// What a `deny` takes out of that.
    hidden: Vec<Reach>,
    secrets: Vec<Kept>,
    /// The open ones first.
    channels: Vec<Way>,
    upload_limit_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Reach {
    rule: String,
    /// `files` or `env`.
    kind: &'static str,
    targets: Vec<String>,
    except: Vec<String>,
}

#[derive(Serialize)]
struct Kept {
    rule: String,
    name: String,
    sent_to: Vec<String>,
}

#[derive(Serialize)]
struct Way {
    rule: String,
    text: String,
    open: bool,
    trusted: bool,
    to: String,
    carries: &'static str,
    receiver: &'static str,
    narrower: Option<String>,
}

impl Exposure {
    pub fn of(policy: &Policy) -> Self {
        let reach = |effect| {
            policy
                .rules
                .iter()
                .filter(move |rule| rule.effect == effect)
                .filter_map(|rule| reach(policy, rule))
        };
        let mut sent = std::collections::HashMap::<_, Vec<_>>::new();
        for rule in &policy.rules {
            if let Kind::Web(web) = &rule.kind
                && let Some(name) = &web.with
            {
                sent.entry(name)
                    .or_default()
                    .extend(web.urls.list.iter().map(|url| format!("{} {url}", web.action())));
            } else if let Kind::Route(route) = &rule.kind
                && let Some(name) = &route.with
            {
                sent.entry(name).or_default().push(format!("model {}", route.to));
            }
        }
        let secrets = policy.secrets().map(|(rule, secret)| Kept {
            rule: policy.location(&rule.origin),
            name: secret.name.clone(),
            sent_to: sent.remove(&secret.name).unwrap_or_default(),
        });
        let ways = channels(policy).map(|channel| Way {
            rule: policy.location(&channel.rule.origin),
            text: crate::explain::first_line(policy, channel.rule),
            open: channel.open,
            trusted: channel.rule.trusted,
            to: channel.to,
            carries: channel.carries,
            receiver: channel.receiver,
            narrower: channel.narrower,
        });
        let mut channels: Vec<_> = ways.collect();
        channels.sort_by_key(|way| !way.open);
        let upload =
            |rule: &Rule| if let Kind::Limit(Limit::Upload(bytes)) = rule.kind { Some(bytes) } else { None };
        Self {
            readable: reach(Effect::Allow).collect(),
            hidden: reach(Effect::Deny).collect(),
            secrets: secrets.collect(),
            channels,
            upload_limit_bytes: policy.rules.iter().filter_map(upload).min(),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec!["Readable".to_owned()];
        let (system, own): (Vec<_>, Vec<_>) = self
            .readable
            .iter()
            .partition(|reach| ["std.base:", "std.gpu:"].iter().any(|module| reach.rule.starts_with(module)));
        lines.extend(
            system
                .first()
                .map(|_| "  system programs and settings, the locale and the user's name (std)".to_owned()),
        );
        lines.extend(
            own.iter()
                .map(|reach| reach.line(""))
                .chain(self.hidden.iter().map(|reach| reach.line("but not "))),
        );
        lines.push("  whatever comes back through the ways below".to_owned());
        lines.extend(self.secrets.first().map(|_| "\nSecrets, which stay outside".to_owned()));
        for Kept { rule, name, sent_to } in &self.secrets {
            lines.push(format!(
                "  {name} ({rule}), sent with{}",
                if sent_to.is_empty() { " no rule" } else { ":" }
            ));
            lines.extend(sent_to.iter().map(|request| format!("    {request}")));
        }
        lines.push("\nWays out".to_owned());
        for way in &self.channels {
            let kind = match (way.open, way.trusted) {
                (true, false) => "open",
                (true, true) => "open, trusted",
                (false, _) => "narrow",
            };
            lines.push(format!("  {} ({kind})\n    {}: {}", way.to, way.rule, way.text));
            lines.push(format!("    carries {}, to {}", way.carries, way.receiver));
            lines.extend(
                way.narrower.iter().flat_map(|advice| advice.lines()).map(|line| format!("    {line}")),
            );
        }
        lines.push("  standard output and error, and the exit status (narrow)\n    carry any bytes, to whoever runs the shim".to_owned());
        let open = self.channels.iter().filter(|way| way.open).count();
        let limit = self.upload_limit_bytes.map_or_else(
            || "No `limit upload` bounds what is sent".to_owned(),
            |amount| {
                format!(
                    "At most {} is sent",
                    aee_plan::Quota { resource: aee_plan::Resource::Upload, amount }
                )
            },
        );
        lines.push(format!("\nOpen channels: {open}. {limit} over the network."));
        lines
    }
}

impl Reach {
    fn line(&self, lead: &str) -> String {
        let kind = if self.kind == "env" { "env " } else { "" };
        let except = if self.except.is_empty() {
            String::new()
        } else {
            format!(" except {}", self.except.join(", "))
        };
        format!("  {lead}{kind}{}{except} ({})", self.targets.join(", "), self.rule)
    }
}

fn reach(policy: &Policy, rule: &Rule) -> Option<Reach> {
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
    Some(Reach { rule: policy.location(&rule.origin), kind, targets, except })
}
