//! Works out how each rule is enforced on a host. The host is a value, so tests can play any.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use aee_broker::Coverage;
use aee_confine::{Failure, SCOPE_ABI, SOCKET_ABI, SetupPart};
use aee_files::{NO_LISTENER, Unenforced};
use aee_plan::{
    Access, Anchor, ConnectRule, Effect, Endpoint, FileRule, Origin, Plan, PlanRule, Ports, Protocol,
    Resource, Segment, SyscallRule,
};
use aee_quota::LimitEnforcement;

use crate::summary::summary;
use crate::tracing::{LAUNCHED_UNTRACED, TRACING_REFUSED, way_out};

/// What a host offers to one sandbox. The supervisor fills it in as the sandbox is built.
#[derive(Default)]
pub struct Host {
    /// The kernel's Landlock ABI version, or 0 without Landlock.
    pub landlock_abi: u32,
    /// The broker can receive seccomp notifications, and read its callers' memory.
    pub has_listener: bool,
    /// The broker cannot trace the command. This is found out only for a plan with rules on commands.
    pub refuses_tracing: bool,
    /// The system calls that go to the broker.
    pub coverage: Coverage,
    /// The rules that narrow a grant, and that the broker therefore decides.
    pub brokered: HashSet<Origin>,
    /// The parts of the set-up that failed without stopping it.
    pub lacking: Vec<(SetupPart, Failure)>,
    /// Single rules that cannot be enforced here, such as a `listen` whose port is taken.
    pub unenforced: Vec<Unenforced>,
    pub limits: HashMap<Resource, LimitEnforcement>,
    /// In direct mode, the TCP ports on which even addresses go through the gateway.
    pub direct: Option<Vec<Ports>>,
    /// This is set if the sandbox has no namespaces.
    pub landlock_only: Option<LandlockOnlyReason>,
}

/// What enforces a rule.
#[derive(Clone, Debug, PartialEq)]
pub enum Enforcement {
    Kernel,
    /// The kernel or a driver enforces the rule, and the note says how.
    Capped(String),
    Gateway,
    Broker,
    /// The shim watches for a breach, and the note says what it does then.
    Watched(Cow<'static, str>),
    /// Nothing enforces the rule, and the note says why.
    Unenforced(String),
}

/// One rule of a plan, with what enforces it.
pub struct EnforcedRule<'a> {
    pub origin: Origin,
    pub enforcement: Enforcement,
    subject: Subject<'a>,
}

enum Subject<'a> {
    Rule {
        rule: Box<PlanRule<'a>>,
        asks: bool,
    },
    /// A promise that a mode makes with no rule, and that this host cannot keep.
    Mode(&'static str),
}

impl EnforcedRule<'_> {
    /// Returns the rule in brief.
    pub fn text(&self) -> String {
        match &self.subject {
            Subject::Rule { rule, asks } => summary(rule, *asks),
            Subject::Mode(promise) => (*promise).to_owned(),
        }
    }

    fn unkept_promise(flag: &str, promise: &'static str, reason: &str) -> Self {
        let origin = Origin { rule: flag.to_owned(), ..Origin::default() };
        Self {
            origin,
            enforcement: Enforcement::Unenforced(reason.to_owned()),
            subject: Subject::Mode(promise),
        }
    }
}

/// Says why a sandbox has no namespaces.
pub struct LandlockOnlyReason {
    /// What the host refused, or `None` if this mode was asked for.
    pub cause: Option<Failure>,
}

impl LandlockOnlyReason {
    /// Returns the line that tells the user of the mode at the launch.
    pub fn announcement(&self) -> String {
        let mode = "Landlock and seccomp alone hold this sandbox";
        match &self.cause {
            Some(cause) => {
                format!("no user namespaces here ({cause}), so {mode}; `aee-shim doctor` says what differs")
            }
            None => format!("without namespaces, as asked: {mode}"),
        }
    }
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

/// The reason that is given for whatever needs Landlock on a kernel without it.
pub const NO_LANDLOCK: &str =
    "this kernel offers no Landlock; use Linux 5.13 or later with landlock in its lsm= list";

impl Host {
    /// Finds out what can be known before a sandbox is built.
    pub fn probe() -> Self {
        Self {
            landlock_abi: aee_sys::landlock_abi().unwrap_or(0),
            has_listener: may_read_children() && aee_sys::Notifications::can_be_installed(),
            ..Self::default()
        }
    }

    /// Finds out whether the broker can trace the command, if `plan` depends on that.
    pub fn probe_tracing(&mut self, plan: &Plan) {
        if plan.needs_tracer_for_commands() && !self.coverage.decides_commands {
            self.refuses_tracing = !aee_sys::can_trace_children();
        }
    }

    /// Returns the failure and its remedy if this part of the set-up failed.
    pub fn lacks(&self, part: SetupPart) -> Option<String> {
        let remedy = match part {
            SetupPart::Gateway => "load the kernel modules nf_tables, nft_chain_nat and nft_redir",
            SetupPart::Processes => {
                "a container that masks parts of /proc causes this; unmask them, pass --isolation landlock, or write: use std.base except \"/proc\""
            }
        };
        self.lacking
            .iter()
            .find(|(lacking, _)| *lacking == part)
            .map(|(_, failure)| format!("{failure}; {remedy}"))
    }

    /// Says how each rule of `plan` is enforced here.
    pub fn enforcement_of_rules<'a>(&self, plan: &'a Plan) -> Vec<EnforcedRule<'a>> {
        // A rule that the shim derives from a statement, as for a lockfile, has its label but another reason.
        let unenforced: HashMap<_, _> =
            self.unenforced.iter().map(|rule| (&rule.origin.rule, &rule.reason)).collect();
        let asking: HashSet<_> = plan.network.ask.origins().collect();
        let counts_uploads = plan.limit(Resource::Upload).is_some();
        let mut all = Vec::new();
        for rule in plan.rules() {
            let Some(usual) = self.enforcement(plan, &rule, counts_uploads) else { continue };
            let origin = rule.origin().clone();
            let asks = asking.contains(&origin);
            let enforcement = match unenforced.get(&origin.rule) {
                Some(reason) => Enforcement::Unenforced((*reason).clone()),
                // Only the gateway can make a connection wait.
                None if asks && usual == Enforcement::Kernel => Enforcement::Gateway,
                None => usual,
            };
            all.push(EnforcedRule {
                origin,
                enforcement,
                subject: Subject::Rule { rule: Box::new(rule), asks },
            });
        }
        if self.direct.is_some() && self.landlock_abi < SCOPE_ABI {
            let promise = "no connection to the host's abstract Unix sockets";
            let reason = "this kernel's Landlock cannot hold that; it takes Linux 6.12";
            all.push(EnforcedRule::unkept_promise("--network direct", promise, reason));
        }
        if self.landlock_only.is_some() && !self.has_listener {
            let promise = "no change to the policy's files, or to modes and times outside the grants";
            all.push(EnforcedRule::unkept_promise("--isolation landlock", promise, NO_LISTENER));
        }
        all
    }

    /// Returns `None` for the second half of an `ask`, whose first half stands for both.
    fn enforcement(&self, plan: &Plan, rule: &PlanRule<'_>, counts_uploads: bool) -> Option<Enforcement> {
        Some(match rule {
            PlanRule::AskedConnect(_) | PlanRule::AskedRequest(_) => return None,
            PlanRule::File(rule) => self.file_rule(rule),
            PlanRule::Directory(_) | PlanRule::Env(_) | PlanRule::SetEnv(_) | PlanRule::Gpu(_) => {
                Enforcement::Kernel
            }
            PlanRule::Syscall(rule) => self.syscall_rule(rule),
            PlanRule::Connect(rule) => self.connect_rule(rule, counts_uploads),
            PlanRule::Request(rule) => self.by_gateway(rule.effect),
            PlanRule::LabelledConnect(_) | PlanRule::LabelledRequest(_) | PlanRule::Route(_) => {
                self.by_gateway(Effect::Deny)
            }
            PlanRule::Listen(_) if self.direct.is_some() => Enforcement::Kernel,
            PlanRule::Listen(_) | PlanRule::Stdio(_) | PlanRule::Secret(_) => Enforcement::Gateway,
            PlanRule::Signing(_) => Enforcement::Gateway,
            PlanRule::Command(_) => self.command_rule(plan),
            PlanRule::Limit(limit) => self.limit(limit.parts().0.resource),
        })
    }

    /// Returns what to tell the user when an unenforced rule stops the launch.
    pub fn advice_on_shortfall(&self) -> String {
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

    fn command_rule(&self, plan: &Plan) -> Enforcement {
        let lack = [
            (!self.has_listener, NO_LISTENER),
            (self.refuses_tracing, TRACING_REFUSED),
            (!self.coverage.sees_programs(), LAUNCHED_UNTRACED),
        ];
        let lack = lack.into_iter().find_map(|(holds, reason)| holds.then(|| reason.to_owned()));
        lack.or_else(|| way_out(plan)).map_or(Enforcement::Broker, Enforcement::Unenforced)
    }

    fn syscall_rule(&self, rule: &SyscallRule) -> Enforcement {
        let names_one_of = |list: &str| {
            rule.effect == Effect::Allow
                && list.split_whitespace().any(|name| rule.calls.iter().any(|call| name == call))
        };
        if self.coverage.scope.writes && names_one_of(aee_broker::BYPASSING) {
            let note = "io_uring and the other calls that would open files past the broker fail all the same";
            Enforcement::Capped(note.to_owned())
        } else {
            Enforcement::Kernel
        }
    }

    /// Says how a rule that needs the gateway is enforced, given that the host may lack one.
    fn by_gateway(&self, effect: Effect) -> Enforcement {
        let has_no_sockets = self.landlock_only.is_some() && !self.has_listener;
        match self
            .lacks(SetupPart::Gateway)
            .or_else(|| has_no_sockets.then(|| format!("{NO_LISTENER}, so the sandbox has no sockets")))
        {
            None => Enforcement::Gateway,
            // Without the gateway nothing leaves, so a deny still holds.
            Some(_) if effect == Effect::Deny => Enforcement::Kernel,
            Some(reason) => Enforcement::Unenforced(reason),
        }
    }

    /// Says whether the eBPF programs or the gateway decide a rule. `counted` says that `limit upload` is
    /// set.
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
            Some(LimitEnforcement::Kernel(how)) => Enforcement::Capped(how),
            Some(LimitEnforcement::Watched(note)) => Enforcement::Watched(note.into()),
            Some(LimitEnforcement::Unenforced(reason)) => Enforcement::Unenforced(reason),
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
                    self.lacks(SetupPart::Processes).filter(|_| rule.paths.iter().any(covers_proc)) =>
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
            _ if self.brokered.contains(&rule.origin) => Enforcement::Broker,
            // Without mounts, the broker hands out the copy.
            _ if self.landlock_only.is_some()
                && rule.presentation.as_ref().is_some_and(|shown| shown.redacted) =>
            {
                Enforcement::Broker
            }
            _ => Enforcement::Kernel,
        }
    }
}

/// Returns whether Yama lets the broker read its callers' memory. Without that a seccomp listener is of no
/// use.
fn may_read_children() -> bool {
    const YAMA_SCOPE_CAPABILITY: &str = "2";
    const YAMA_SCOPE_NO_ATTACH: &str = "3";
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    ![YAMA_SCOPE_CAPABILITY, YAMA_SCOPE_NO_ATTACH].contains(&scope.trim())
}

/// The rules that a host does not enforce.
#[derive(Default)]
pub struct Shortfall {
    /// One line for each such rule.
    pub lines: Vec<String>,
    /// One of them is not optional, so the launch stops.
    pub stops: bool,
}

/// Collects the unenforced rules among `rules`. With `best_effort`, none of them stops the launch.
pub fn shortfall(rules: &[EnforcedRule<'_>], best_effort: bool) -> Shortfall {
    let mut shortfall = Shortfall::default();
    let mut last_reason = None;
    for rule in rules {
        let Enforcement::Unenforced(reason) = &rule.enforcement else { continue };
        shortfall.stops |= !best_effort && !rule.origin.optional;
        let why = if last_reason.replace(reason) == Some(reason) { "for the same reason" } else { reason };
        shortfall.lines.push(format!("unenforced: {}: {}: {why}", rule.origin.rule, rule.text()));
    }
    shortfall
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how the one rule is enforced, and whether the launch stops.
    fn enforcement_of(host: &Host, rule: &str) -> (&'static str, bool) {
        let policy = aee_lang::load_text(&format!("aee 1\n{rule}")).policy;
        let plan = aee_backends::lower(&policy, aee_plan::Architecture::NATIVE).unwrap();
        let enforcement_of_rules = host.enforcement_of_rules(&plan);
        assert!(!shortfall(&enforcement_of_rules, true).stops);
        (enforcement_of_rules[0].enforcement.name(), shortfall(&enforcement_of_rules, false).stops)
    }

    #[test]
    fn a_lockfile_that_cannot_be_protected_stops_the_launch() {
        let rule = "allow npm install \"https://packages.example\" locked \"./package-lock.json\"";
        let mut host = Host { landlock_abi: aee_confine::NEWEST_ABI, ..Host::default() };
        assert_eq!(enforcement_of(&host, rule), ("gateway", false), "control");
        let origin = Origin { rule: "policy:2".into(), because: Some("it pins".into()), ..Origin::default() };
        host.unenforced.push(Unenforced { origin, reason: NO_LISTENER.to_owned() });
        assert_eq!(enforcement_of(&host, rule), ("unenforced", true));
    }

    #[test]
    fn each_landlock_version_holds_what_it_can_and_stops_the_launch_for_the_rest() {
        let from = |abi, first| if abi >= first { ("kernel", false) } else { ("unenforced", true) };
        for landlock_abi in 0..=aee_confine::NEWEST_ABI + 1 {
            let host = Host { landlock_abi, ..Host::default() };
            assert_eq!(enforcement_of(&host, "allow read \".\""), from(landlock_abi, 1));
            assert_eq!(enforcement_of(&host, "deny socket \"./a\""), from(landlock_abi, 9));
            assert!(!enforcement_of(&host, "deny socket \"./a\" optional").1);
            let brokered = Host { landlock_abi, has_listener: true, ..Host::default() };
            assert_eq!(
                enforcement_of(&brokered, "deny socket \"./a\"").0,
                if landlock_abi < 9 { "broker" } else { "kernel" }
            );
            assert_eq!(enforcement_of(&host, "allow connect \"a.example:443\""), ("gateway", false));

            let direct = Host { direct: Some(Vec::new()), ..host };
            assert_eq!(
                enforcement_of(&direct, "allow connect \"10.0.0.0/8:22\""),
                ("kernel", landlock_abi < 6)
            );

            let landlock_only = Host { landlock_only: Some(LandlockOnlyReason { cause: None }), ..brokered };
            assert!(!enforcement_of(&landlock_only, "deny socket \"./a\"").1);
            assert_eq!(enforcement_of(&landlock_only, "allow read \".\""), from(landlock_abi, 1));
        }
    }
}
