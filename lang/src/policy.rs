//! A checked policy, and the requests that can be put to it.
//!
//! In a policy that loaded without errors, every `use` is expanded, every name is known and every pattern is
//! valid. The order of its rules has no meaning.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::Duration;

use aee_vocabulary::Presentation;
pub use aee_vocabulary::{Effect, Gpu, Labels, Protocol, Unless};

use crate::command::{CommandLine, CommandPattern};
use crate::comparison::Comparison;
use crate::diagnostic::{Source, Span};
use crate::endpoint::{Endpoint, Host, Ports};
use crate::path::PathPattern;
use crate::secret::Secret;
use crate::signing::SigningKey;
use crate::std_modules::STD;
use crate::syscalls::{MAX_ARGUMENTS, Syscall};
use crate::targets::Targets;
use crate::text::Glob;
use crate::web::{Route, StdioRequest, Web, WebRequest};

/// The rules and expectations of a policy and of everything that it uses.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub sources: Vec<Source>,
    /// The rules that apply whatever labels the sandbox holds.
    pub rules: Vec<Rule>,
    /// The rules that have an `after`. [`Self::holding`] brings them in.
    pub conditional: Vec<Rule>,
    /// The `label` statements. Each is in the form of the `deny` that would stop the same requests.
    pub label_sources: Vec<Rule>,
    pub expects: Vec<Expect>,
    /// Maps the index of each source that is a built-in module to the first statement that brought it in.
    pub modules: BTreeMap<usize, Origin>,
    /// The same rules with each `ask` turned into a `deny`, or `None` if there is no `ask`. A request that
    /// only this version denies must wait for approval.
    pub(crate) unapproved: Option<Box<Policy>>,
    holding: Variants,
    anticipating: Variants,
}

/// The policies that have been made for sets of labels, by a bit for each label. A copy of a policy may be edited,
/// so it starts with none.
#[derive(Debug, Default)]
struct Variants(OnceLock<Vec<OnceLock<Box<Policy>>>>);

impl Clone for Variants {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// A policy has at most this many labels, since a comparison may have to visit every set of them.
pub const MAX_LABELS: usize = 8;

impl Policy {
    /// Returns the author's own statement behind `origin`. That is `origin` itself, unless it lies in a
    /// built-in module, and then it is the statement that brought the module in.
    pub fn authored_origin<'a>(&'a self, origin: &'a Origin) -> &'a Origin {
        self.modules.get(&origin.source).map_or(origin, |used| self.authored_origin(used))
    }

    /// If `origin` is in a built-in module, returns the outermost such module, which is the one that the
    /// author named.
    pub fn module(&self, origin: &Origin) -> Option<&'static str> {
        let source = self.sources.get(origin.source)?;
        let built_in = STD.iter().find(|(name, text)| (*name, *text) == (&*source.name, &*source.text))?;
        self.modules.get(&origin.source).and_then(|used| self.module(used)).or(Some(built_in.0))
    }

    /// Returns the names that `label` statements declare.
    pub fn labels(&self) -> Labels {
        self.label_sources.iter().filter_map(|rule| rule.label.clone()).collect()
    }

    /// Returns the labels that some rule waits for.
    pub fn awaited_labels(&self) -> Labels {
        self.conditional.iter().flat_map(|rule| rule.after.iter().cloned()).collect()
    }

    /// Returns the rules, the conditional ones and the sources of labels, in that order.
    pub fn every_rule(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().chain(&self.conditional).chain(&self.label_sources)
    }

    /// Returns the policy whose `rules` are those that apply to a sandbox with these labels.
    pub fn holding(&self, held: &Labels) -> &Self {
        if self.applying(held).next().is_none() {
            return self;
        }
        self.variant(&self.holding, held, || self.rules.iter().chain(self.applying(held)).cloned().collect())
    }

    /// Returns the same rules, followed by those that one request could bring in: each other conditional rule, with
    /// just its missing labels in `after`, and the sources of those labels.
    pub fn anticipating(&self, held: &Labels) -> &Self {
        if self.conditional.is_empty() {
            return self;
        }
        self.variant(&self.anticipating, held, || {
            let missing = &self.awaited_labels() - held;
            let latent = self.conditional.iter().filter(|rule| !rule.after.is_subset(held));
            let sources = self
                .label_sources
                .iter()
                .filter(|rule| rule.label.iter().any(|label| missing.contains(label)));
            let all = self.rules.iter().chain(self.applying(held)).chain(latent).chain(sources);
            all.map(|rule| Rule { after: &rule.after - held, ..rule.clone() }).collect()
        })
    }

    fn applying(&self, held: &Labels) -> impl Iterator<Item = &Rule> {
        self.conditional.iter().filter(|rule| rule.after.is_subset(held))
    }

    fn variant<'a>(
        &'a self,
        made: &'a Variants,
        held: &Labels,
        rules: impl FnOnce() -> Vec<Rule>,
    ) -> &'a Self {
        let bits =
            self.awaited_labels().iter().fold(0, |bits, label| bits << 1 | usize::from(held.contains(label)));
        let variants = made.0.get_or_init(|| vec![OnceLock::new(); 1 << MAX_LABELS]);
        // A policy with more labels than there are bits has failed its checks.
        variants.get(bits).map_or(self, |variant| variant.get_or_init(|| Box::new(self.with_rules(rules()))))
    }

    /// Returns a policy from the same files that has these rules, and no labels or expectations.
    pub fn with_rules(&self, rules: Vec<Rule>) -> Self {
        let mut policy =
            Self { sources: self.sources.clone(), modules: self.modules.clone(), rules, ..Self::default() };
        policy.unapproved = policy.without_approval().map(Box::new);
        policy
    }

    /// Builds the value of [`Self::unapproved`].
    pub(crate) fn without_approval(&self) -> Option<Self> {
        let ask_as_deny = |rule: &Rule| match &rule.kind {
            _ if !rule.asks => rule.clone(),
            Kind::Web(web) => {
                Rule { effect: Effect::Deny, kind: Kind::Web(Box::new(web.for_approval())), ..rule.clone() }
            }
            _ => Rule { effect: Effect::Deny, ..rule.clone() },
        };
        let asks = self.rules.iter().any(|rule| rule.asks);
        asks.then(|| Self { rules: self.rules.iter().map(ask_as_deny).collect(), ..Self::default() })
    }

    /// Returns where a statement is, as `file:line`.
    pub fn location(&self, origin: &Origin) -> String {
        let source = self.sources.get(origin.source);
        source.map_or_else(String::new, |s| format!("{}:{}", s.name, s.line(origin.span.start)))
    }

    pub fn secrets(&self) -> impl Iterator<Item = (&Rule, &Secret)> {
        self.rules.iter().filter_map(|rule| {
            if let Kind::Secret(secret) = &rule.kind { Some((rule, secret)) } else { None }
        })
    }

    /// Returns the statement as it was written.
    pub fn text(&self, origin: &Origin) -> &str {
        self.sources.get(origin.source).map_or("", |source| source.slice(origin.span.clone()))
    }
}

/// Where a statement was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The index of its file in [`Policy::sources`].
    pub source: usize,
    pub span: Span,
}

/// One checked rule with its modifiers. A statement such as `allow git fetch, push` makes several.
#[derive(Clone, Debug)]
pub struct Rule {
    pub origin: Origin,
    /// A statement that neither allows nor denies, such as a limit, has `Allow`.
    pub effect: Effect,
    /// The rule is an `ask`. It grants what an `allow` would, and holds for approval everything that a `deny`
    /// would stop.
    pub asks: bool,
    pub kind: Kind,
    /// The rule applies only once the sandbox holds all of these labels.
    pub after: Labels,
    /// The statement is a `label`. It denies nothing, and what it matches gives the sandbox this label.
    pub label: Option<String>,
    /// The programs whose connections the rule applies to. If this is empty, it applies to every program.
    pub by: Vec<String>,
    /// The reason that is shown with a denial.
    pub because: Option<String>,
    /// The sandbox may start even if the host cannot enforce this rule.
    pub optional: bool,
    /// The author accepts that this rule opens a channel or is broad, and is not warned.
    pub trusted: bool,
    /// The kinds of write that a `deny write` still lets through.
    pub unless: Vec<Unless>,
    /// What a `deny read` gives a reader in place of an error.
    pub instead: Option<StandIn>,
    /// The denials of this rule are recorded, and not shown.
    pub quiet: bool,
    /// How the files that an `allow` grants appear inside, if not as they are.
    pub presentation: Option<Box<Presentation<PathPattern>>>,
}

impl Rule {
    /// Returns the files that the rule's `locked` names.
    pub fn locked(&self) -> &[PathPattern] {
        match &self.kind {
            Kind::Web(web) | Kind::Stdio(_, web) => &web.locked,
            _ => &[],
        }
    }

    /// Returns the files of the private keys that this rule lets git sign with. The sandbox can read none of them.
    pub fn private_key_files(&self) -> Vec<PathPattern> {
        match (&self.kind, self.effect) {
            (Kind::Signing(keys), Effect::Allow) => {
                keys.iter().filter_map(SigningKey::private_file).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Returns the files of which this rule shows a redacted copy, whatever other rules grant them.
    pub fn redacted_files(&self) -> Vec<&PathPattern> {
        match (&self.kind, &self.presentation) {
            (Kind::Files { paths, .. }, Some(presentation)) if presentation.redacted => {
                paths.list.iter().filter(|path| !paths.except.contains(path)).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// The content that `instead` shows in place of a denied file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StandIn {
    Empty,
    File(PathPattern),
}

/// What a rule is about, with its targets.
#[derive(Clone, Debug)]
pub enum Kind {
    Files {
        actions: Vec<FileAction>,
        paths: Targets<PathPattern>,
    },
    /// A `deny write ... if harmful`. It depends on the written content alone, so it decides no [`Request`].
    HarmfulWrites(Targets<PathPattern>),
    /// A `cache` if `kept` is set, and otherwise a `private`.
    Directories {
        kept: bool,
        paths: Vec<PathPattern>,
        /// This variable holds the path of the one directory.
        variable: Option<String>,
    },
    Env(Targets<Glob>),
    SetEnv {
        name: String,
        value: String,
    },
    Syscalls {
        calls: BTreeSet<Syscall>,
        when: Option<Condition>,
    },
    Connect {
        protocol: Protocol,
        endpoints: Targets<Endpoint>,
    },
    Listen(Targets<Ports>),
    Gpu(Targets<Gpu>),
    /// A `git sign` rule on these keys.
    Signing(Vec<SigningKey>),
    /// A `deny` or an `ask` on starting these commands.
    Commands(Targets<CommandPattern>),
    Limit(Limit),
    /// A rule on requests that the gateway inspects.
    Web(Box<Web>),
    /// An MCP rule on the servers that `aee-shim mcp` runs under these names. It has no URLs.
    Stdio(Vec<String>, Box<Web>),
    Route(Box<Route>),
    Secret(Secret),
}

/// The resource and the amount of a `limit` statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// Memory, in bytes.
    Memory(u64),
    /// CPU time, in thousandths of a CPU.
    Cpu(u32),
    Processes(u32),
    Time(Duration),
    /// GPU memory, in bytes.
    GpuMemory(u64),
    /// A GPU's time, in per cent.
    GpuCompute(u8),
    /// Data sent out, in bytes.
    Upload(u64),
    /// Tokens, of which those read from a cache count for `cached_percent`.
    Tokens {
        count: u64,
        cached_percent: u8,
    },
}

/// Whether `rule` names every GPU that `asked` does (true) or none of them (false). Returns `None` if only
/// the host can tell.
pub(crate) fn gpu_covers(rule: &Gpu, asked: &Gpu) -> Option<bool> {
    match (rule, asked) {
        (Gpu::All, _) => Some(true),
        (Gpu::Index(_), Gpu::Index(_)) | (Gpu::Uuid(_), Gpu::Uuid(_)) => Some(rule == asked),
        _ => None,
    }
}

/// What a file rule or a request does with a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileAction {
    Read,
    Write,
    Exec,
    Socket,
}

/// A `when` on the arguments of a system call.
#[derive(Clone, Debug)]
pub enum Condition {
    Any(Vec<Condition>),
    All(Vec<Condition>),
    Not(Box<Condition>),
    /// The unsigned comparison `argN & mask OPERATOR value`.
    Test {
        arg: u8,
        mask: u64,
        operator: Comparison,
        value: u64,
    },
}

/// An `expect` statement: the verdict that each of its requests must get.
#[derive(Clone, Debug)]
pub struct Expect {
    pub origin: Origin,
    pub effect: Effect,
    pub asks: bool,
    pub requests: Vec<Request>,
    /// The labels that the sandbox holds when it makes them.
    pub after: Labels,
}

/// One action on one target. A part that is `None` or a range stands for every value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    File(FileAction, PathPattern),
    Env(String),
    Syscall(Syscall, [Option<u64>; MAX_ARGUMENTS]),
    Connect(Protocol, Peer, Ports),
    Listen(Ports),
    Gpu(Gpu),
    Sign(SigningKey),
    Command(CommandLine),
    Web(WebRequest),
    Stdio(StdioRequest),
    /// A connection or inspected request that this program makes.
    By(Box<Request>, String),
}

/// What a connection is made to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peer {
    Address(IpAddr),
    /// A name that has not been resolved yet.
    Name(String),
    /// A name with an address that it resolved to. `own` is set if the host itself has that address.
    Resolved {
        name: String,
        address: IpAddr,
        own: bool,
    },
}

impl Peer {
    /// Returns the one peer that `host` names, or `None` if it is a pattern.
    pub(crate) fn from_host(host: &Host) -> Option<Self> {
        match host {
            Host::Name(_) | Host::Localhost => Some(Self::Name(host.to_string())),
            Host::Block(block) if block.prefix_len() == block.max_prefix_len() => {
                Some(Self::Address(block.addr()))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(FileAction::Read, path) => write!(f, "read {path}"),
            Self::File(FileAction::Write, path) => write!(f, "write {path}"),
            Self::File(FileAction::Exec, path) => write!(f, "exec {path}"),
            Self::File(FileAction::Socket, path) => write!(f, "socket {path}"),
            Self::Env(name) => write!(f, "env \"{name}\""),
            Self::Syscall(call, args) => {
                let known =
                    args.iter().enumerate().filter_map(|(n, arg)| Some(format!("arg{n} == {:#x}", (*arg)?)));
                match known.collect::<Vec<_>>().join(" && ").as_str() {
                    "" => write!(f, "syscall {}", call.name),
                    tests => write!(f, "syscall {} when {{ {tests} }}", call.name),
                }
            }
            Self::Connect(protocol, peer, ports) => {
                write!(f, "{} ", protocol.action())?;
                match peer {
                    Peer::Address(IpAddr::V6(address)) => write!(f, "\"[{address}]:{ports}\""),
                    Peer::Address(address) => write!(f, "\"{address}:{ports}\""),
                    Peer::Name(name) | Peer::Resolved { name, .. } => write!(f, "\"{name}:{ports}\""),
                }
            }
            Self::Listen(ports) => write!(f, "listen {ports}"),
            Self::Gpu(gpu) => write!(f, "gpu {gpu}"),
            Self::Sign(key) => write!(f, "git sign {key}"),
            Self::Command(line) => write!(f, "command {line}"),
            Self::Web(request) => request.fmt(f),
            Self::Stdio(request) => request.fmt(f),
            Self::By(request, program) => write!(f, "{request} by \"{}\"", Glob(vec![program.clone()])),
        }
    }
}
