//! How each rule is held on a host. The host is a value, so tests can play any.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::LazyLock;

use aee_broker::Coverage;
use aee_confine::{Failure, Part, SCOPE_ABI, SOCKET_ABI};
use aee_files::{NO_LISTENER, Unenforced};
use aee_plan::{
    Access, Anchor, ConnectRule, Effect, Endpoint, FileRule, Limit, Origin, Plan, Ports, Protocol, Resource,
    Segment, SyscallRule,
};
use aee_quota::Hold;

use crate::landlock_only::LandlockOnlyReason;

#[derive(Default)]
pub struct Host {
    /// 0 without Landlock.
    pub landlock_abi: u32,
    pub has_listener: bool,
    pub coverage: Coverage,
    /// The places of the rules that narrow a grant.
    pub brokered: HashSet<String>,
    pub lacking: Vec<(Part, Failure)>,
    /// Single rules that cannot be held here, such as a `listen` whose port is taken.
    pub unenforced: Vec<Unenforced>,
    pub limits: HashMap<Resource, Hold>,
    /// In direct mode, the TCP ports on which even addresses go through the gateway.
    pub direct: Option<Vec<Ports>>,
    /// Where the sandbox has no namespaces.
    pub landlock_only: Option<LandlockOnlyReason>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Enforcement {
    Kernel,
    /// By the kernel or a driver; the note says how.
    Capped(String),
    Gateway,
    Broker,
    /// The note says what is done when the shim notices.
    Watched(Cow<'static, str>),
    Unenforced(String),
}

pub struct EnforcedRule<'a> {
    pub origin: &'a Origin,
    pub held: Enforcement,
    /// The rule in brief. Lazy, since a launch seldom shows it.
    pub text: Box<dyn Fn() -> String + 'a>,
}

impl Enforcement {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Kernel | Self::Capped(_) => "kernel",
            Self::Gateway => "gateway",
            Self::Broker => "broker",
            Self::Watched(_) => "watched",
            Self::Unenforced(_) => "unenforced",
        }
    }
}

pub const NO_LANDLOCK: &str =
    "this kernel offers no Landlock; use Linux 5.13 or later with landlock in its lsm= list";

impl Host {
    /// What can be known before a sandbox is built.
    pub fn probe() -> Self {
        Self {
            landlock_abi: aee_sys::landlock_abi().unwrap_or(0),
            has_listener: may_read_children() && aee_sys::Notifications::can_be_installed(),
            ..Self::default()
        }
    }

    pub fn lacks(&self, part: Part) -> Option<String> {
        let remedy = match part {
            Part::Gateway => "load the kernel modules nf_tables, nft_chain_nat and nft_redir",
            Part::Processes => {
                "a container that masks parts of /proc causes this; unmask them, pass --isolation landlock, or write: use std.base except \"/proc\""
            }
        };
        self.lacking
            .iter()
            .find(|(lacking, _)| *lacking == part)
            .map(|(_, failure)| format!("{failure}; {remedy}"))
    }

    pub fn enforcement_of_rules<'a>(&self, plan: &'a Plan) -> Vec<EnforcedRule<'a>> {
        let single: HashMap<_, _> =
            self.unenforced.iter().map(|rule| (&rule.origin.rule, &rule.reason)).collect();
        let mut all = Vec::new();
        let asks: HashSet<_> = plan.network.ask.origins().map(|origin| &origin.rule).collect();
        let mut add = |origin: &'a Origin, mut held, mut text: Box<dyn Fn() -> String + 'a>| {
            if asks.contains(&origin.rule) {
                text = Box::new(move || text().replacen("allow", "ask", 1));
                held = if matches!(held, Enforcement::Kernel) { Enforcement::Gateway } else { held };
            }
            all.push(EnforcedRule {
                origin,
                held: single
                    .get(&origin.rule)
                    .map_or(held, |reason| Enforcement::Unenforced((*reason).clone())),
                text,
            });
        };
        for rule in &plan.files.rules {
            let actions = || Vec::from(rule.access).join(", ");
            add(
                &rule.origin,
                self.file_rule(rule),
                Box::new(move || {
                    brief(rule.effect, &actions(), &rule.paths) + more(" except ...", &rule.except)
                }),
            );
        }
        for directory in &plan.files.directories {
            let word = if directory.kept { "cache" } else { "private" };
            add(
                &directory.origin,
                Enforcement::Kernel,
                Box::new(move || format!("{word} {}", directory.path)),
            );
        }
        for rule in &plan.env.rules {
            let names = || rule.names.iter().map(|name| format!("\"{name}\"")).collect::<Vec<_>>();
            add(&rule.origin, Enforcement::Kernel, Box::new(move || brief(rule.effect, "env", &names())));
        }
        for set in &plan.env.values {
            add(&set.origin, Enforcement::Kernel, Box::new(move || format!("set env \"{}\"", set.name)));
        }
        for rule in &plan.seccomp.rules {
            add(
                &rule.origin,
                self.syscall_rule(rule),
                Box::new(move || brief(rule.effect, "syscall", &rule.calls) + more(" when ...", &rule.when)),
            );
        }
        let counted = plan.limit(Resource::Upload).is_some();
        for rule in &plan.network.connect {
            add(
                &rule.origin,
                self.connect_rule(rule, counted),
                Box::new(move || {
                    brief(rule.effect, rule.protocol.action(), &rule.endpoints)
                        + more(" except ...", &rule.except)
                }),
            );
        }
        for rule in &plan.network.inspect {
            let action =
                || format!("{} {}", rule.service.action(), rule.verbs.join(", ")).trim_end().to_owned();
            let urls = || rule.urls.iter().map(|url| &url.text).collect::<Vec<_>>();
            add(
                &rule.origin,
                self.by_gateway(rule.effect),
                Box::new(move || brief(rule.effect, &action(), &urls()) + more(" except ...", &rule.except)),
            );
        }
        for rule in &plan.network.stdio {
            let servers = || rule.servers.iter().map(|server| aee_plan::quote(server)).collect::<Vec<_>>();
            add(
                &rule.origin,
                Enforcement::Gateway,
                Box::new(move || {
                    format!("{} {}", brief(rule.effect, "mcp", &servers()), rule.verbs.concat())
                }),
            );
        }
        for route in &plan.network.routes {
            add(
                &route.origin,
                self.by_gateway(Effect::Deny),
                Box::new(move || format!("route model ... to {}", route.to.text)),
            );
        }
        for secret in &plan.secrets {
            add(&secret.origin, Enforcement::Gateway, Box::new(move || format!("secret {}", secret.name)));
        }
        for rule in &plan.network.listen {
            let held = if self.direct.is_some() { Enforcement::Kernel } else { Enforcement::Gateway };
            add(&rule.origin, held, Box::new(move || brief(rule.effect, "listen", &rule.ports)));
        }
        if self.direct.is_some() && self.landlock_abi < SCOPE_ABI {
            static FLAG: LazyLock<Origin> =
                LazyLock::new(|| Origin { rule: "--network direct".to_owned(), ..Origin::default() });
            let held = Enforcement::Unenforced(
                "this kernel's Landlock cannot hold that; it takes Linux 6.12".to_owned(),
            );
            add(&FLAG, held, Box::new(|| "no connection to the host's abstract Unix sockets".to_owned()));
        }
        if self.landlock_only.is_some() && !self.has_listener {
            static MODE: LazyLock<Origin> =
                LazyLock::new(|| Origin { rule: "--isolation landlock".to_owned(), ..Origin::default() });
            let text =
                || "no change to the policy's files, or to modes and times outside the grants".to_owned();
            add(&MODE, Enforcement::Unenforced(NO_LISTENER.to_owned()), Box::new(text));
        }
        for rule in &plan.gpu {
            add(
                &rule.origin,
                Enforcement::Kernel,
                Box::new(move || {
                    brief(rule.effect, "gpu", &rule.devices) + more(" except ...", &rule.except)
                }),
            );
        }
        for (quota, origin) in plan.limits.iter().map(Limit::parts) {
            add(origin, self.limit(quota.resource), Box::new(move || quota.statement()));
        }
        all
    }

    /// What to say when a rule stops the launch.
    pub fn ways_on(&self) -> String {
        let more = match &self.landlock_only {
            None => "",
            Some(LandlockOnlyReason { cause: None, .. }) => "; or drop --isolation",
            Some(_) => {
                "; or let aee-shim make user namespaces, \
                on Ubuntu with the AppArmor profile that `aee-shim doctor` prints"
            }
        };
        format!("not starting; to go on without a rule, mark it `optional`, or pass --best-effort{more}")
    }

    fn syscall_rule(&self, rule: &SyscallRule) -> Enforcement {
        let names_one_of = |list: &str| {
            rule.effect == Effect::Allow
                && rule.calls.iter().any(|call| list.split_whitespace().any(|name| name == call))
        };
        match () {
            () if self.coverage.scope.writes && names_one_of(aee_broker::BYPASSING) => Enforcement::Capped(
                "io_uring and the other calls that would open files past the broker fail all the same"
                    .to_owned(),
            ),
            () => Enforcement::Kernel,
        }
    }

    fn by_gateway(&self, effect: Effect) -> Enforcement {
        let has_no_sockets = self.landlock_only.is_some() && !self.has_listener;
        match self
            .lacks(Part::Gateway)
            .or_else(|| has_no_sockets.then(|| format!("{NO_LISTENER}, so the sandbox has no sockets")))
        {
            None => Enforcement::Gateway,
            // Without the gateway nothing leaves, so a deny still holds.
            Some(_) if effect == Effect::Deny => Enforcement::Kernel,
            Some(reason) => Enforcement::Unenforced(reason),
        }
    }

    fn connect_rule(&self, rule: &ConnectRule, counted: bool) -> Enforcement {
        let in_maps = rule.by.is_empty() && !(counted && rule.effect == Effect::Allow);
        let Some(gateway_ports) = self.direct.as_ref().filter(|_| in_maps) else {
            return self.by_gateway(rule.effect);
        };
        let in_kernel = |Endpoint { host, ports }: &Endpoint| {
            let next = gateway_ports.get(gateway_ports.partition_point(|span| span.1 < ports.0));
            let diverted = (rule.effect, rule.protocol) == (Effect::Allow, Protocol::Tcp)
                && next.is_some_and(|span| span.0 <= ports.1);
            matches!(host, aee_plan::Host::Block(_) | aee_plan::Host::Localhost) && !diverted
        };
        if rule.endpoints.iter().all(in_kernel) { Enforcement::Kernel } else { Enforcement::Gateway }
    }

    fn limit(&self, resource: Resource) -> Enforcement {
        match self.limits.get(&resource).cloned() {
            _ if resource == Resource::Time => Enforcement::Watched(
                "at the limit the sandbox gets SIGTERM, and SIGKILL a second later".into(),
            ),
            _ if matches!(resource, Resource::Upload | Resource::Tokens) => self.by_gateway(Effect::Deny),
            Some(Hold::Kernel(how)) => Enforcement::Capped(how),
            Some(Hold::Watched(note)) => Enforcement::Watched(note.into()),
            Some(Hold::Unenforced(reason)) => Enforcement::Unenforced(reason),
            None => Enforcement::Unenforced("nothing on this host holds it".to_owned()),
        }
    }

    fn file_rule(&self, rule: &FileRule) -> Enforcement {
        let covers_proc = |path: &aee_plan::Pattern| {
            path.anchor == Anchor::Root
                && matches!(
                    path.segments.iter().map(Segment::name).collect::<Vec<_>>()[..],
                    [] | [Some("proc")]
                )
        };
        match rule.effect {
            Effect::Allow if self.landlock_abi == 0 => Enforcement::Unenforced(NO_LANDLOCK.to_owned()),
            Effect::Allow
                if let Some(reason) =
                    self.lacks(Part::Processes).filter(|_| rule.paths.iter().any(covers_proc)) =>
            {
                Enforcement::Unenforced(reason)
            }
            Effect::Deny if rule.access == Access::SOCKET && self.landlock_abi < SOCKET_ABI => {
                match self.has_listener {
                    true => Enforcement::Broker,
                    false => Enforcement::Unenforced(format!(
                        "{}, and its Landlock cannot deny a socket",
                        aee_files::NO_LISTENER
                    )),
                }
            }
            _ if self.brokered.contains(&rule.origin.rule) => Enforcement::Broker,
            _ => Enforcement::Kernel,
        }
    }
}

/// A listener is of no use unless the broker can read its callers' memory.
fn may_read_children() -> bool {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    !["2", "3"].contains(&scope.trim())
}

fn more<T>(text: &'static str, parts: &[T]) -> &'static str {
    if parts.is_empty() { "" } else { text }
}

fn brief(effect: Effect, action: &str, targets: &[impl Display]) -> String {
    let shown: Vec<_> = targets.iter().take(3).map(ToString::to_string).collect();
    let more = targets
        .len()
        .checked_sub(3)
        .filter(|more| *more > 0)
        .map_or_else(String::new, |more| format!(" and {more} more"));
    format!("{} {action} {}{more}", effect, shown.join(", "))
}

/// One line for each rule that is not enforced, and whether any of them stops the launch.
pub fn shortfall(enforcement_of_rules: &[EnforcedRule<'_>], best_effort: bool) -> (Vec<String>, bool) {
    let (mut lines, mut stops, mut last_reason) = (Vec::new(), false, None);
    for holding in enforcement_of_rules {
        let Enforcement::Unenforced(reason) = &holding.held else { continue };
        stops |= !best_effort && !holding.origin.optional;
        let why = if last_reason.replace(reason) == Some(reason) { "for the same reason" } else { reason };
        lines.push(format!("unenforced: {}: {}: {why}", holding.origin.rule, (holding.text)()));
    }
    (lines, stops)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How the one rule is held, and whether the launch stops.
    fn held(host: &Host, rule: &str) -> (&'static str, bool) {
        let policy = aee_lang::load_text(&format!("aee 1\n{rule}")).policy;
        let plan = aee_backends::lower(&policy, aee_plan::Architecture::NATIVE).unwrap();
        let enforcement_of_rules = host.enforcement_of_rules(&plan);
        assert!(!shortfall(&enforcement_of_rules, true).1);
        (enforcement_of_rules[0].held.name(), shortfall(&enforcement_of_rules, false).1)
    }

    #[test]
    fn each_landlock_version_holds_what_it_can_and_stops_the_launch_for_the_rest() {
        let from = |abi, first| if abi >= first { ("kernel", false) } else { ("unenforced", true) };
        for landlock_abi in 0..=aee_confine::NEWEST_ABI + 1 {
            let host = Host { landlock_abi, ..Host::default() };
            assert_eq!(held(&host, "allow read \".\""), from(landlock_abi, 1));
            assert_eq!(held(&host, "deny socket \"./a\""), from(landlock_abi, 9));
            assert!(!held(&host, "deny socket \"./a\" optional").1);
            let brokered = Host { landlock_abi, has_listener: true, ..Host::default() };
            assert_eq!(
                held(&brokered, "deny socket \"./a\"").0,
                if landlock_abi < 9 { "broker" } else { "kernel" }
            );
            assert_eq!(held(&host, "allow connect \"a.example:443\""), ("gateway", false));

            let direct = Host { direct: Some(Vec::new()), ..host };
            assert_eq!(held(&direct, "allow connect \"10.0.0.0/8:22\""), ("kernel", landlock_abi < 6));

            let landlock_only = Host { landlock_only: Some(LandlockOnlyReason { cause: None }), ..brokered };
            assert!(!held(&landlock_only, "deny socket \"./a\"").1);
            assert_eq!(held(&landlock_only, "allow read \".\""), from(landlock_abi, 1));
        }
    }
}
