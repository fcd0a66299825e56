//! Finds grants that hand over far more than they name: the whole home, every variable, or a way to run code
//! outside the sandbox.
//!
//! Each grant is tried on a fixed list of well-known paths, variables and system calls.

use aee_lang::{
    Anchor, Code, Diagnostic, Effect, Endpoint, Evaluator, FileAction, Glob, Host, Kind, PathPattern, Places,
    Policy, Protocol, Request, Rule, Segment, Targets,
};

use aee_draft::secrets;
use aee_load::absolute_pattern;

/// Stands for a file or variable name that no rule spells out.
const ANY_NAME: &str = "<any>";
/// The sockets of container engines and service managers. Whoever can connect to one can run a program
/// outside the sandbox. `*` stands for a user ID.
const ENGINE_SOCKETS: [&str; 18] = [
    "/run/docker.sock",
    "~/.colima/default/docker.sock",
    "~/.rd/docker.sock",
    "/var/lib/lxd/unix.socket",
    "/run/user/*/docker.sock",
    "~/.docker/desktop/docker.sock",
    "~/.docker/run/docker.sock",
    "/run/podman/podman.sock",
    "/run/user/*/podman/podman.sock",
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
    "/run/buildkit/buildkitd.sock",
    "/run/libvirt/libvirt-sock",
    "/var/lib/incus/unix.socket",
    "/var/snap/lxd/common/lxd/unix.socket",
    "/run/user/*/bus",
    "/run/user/*/systemd/private",
    "/run/systemd/private",
];
/// A socket with one of these names is taken for an engine's, whichever directory it is in.
const ENGINE_NAMES: [&str; 6] =
    ["docker.sock", "docker.raw.sock", "podman.sock", "containerd.sock", "crio.sock", "buildkitd.sock"];
/// A path that starts at one of these variables is taken to reach an engine's socket.
const ENGINE_VARIABLES: [&str; 4] =
    ["DOCKER_HOST", "CONTAINER_HOST", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR"];
/// The port of Docker's API without TLS.
const ENGINE_PORT: u16 = 2375;
/// Well-known variables that hold a key, which a wildcard could pass by accident.
const KEY_VARIABLES: [&str; 16] = [
    "AWS_SECRET_ACCESS_KEY",
    "AZURE_CLIENT_SECRET",
    "ANTHROPIC_API_KEY",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "OPENAI_API_KEY",
    "CODEX_API_KEY",
    "OPENCODE_API_KEY",
    "OPENROUTER_API_KEY",
    "GEMINI_API_KEY",
    "GITHUB_TOKEN",
    "GH_TOKEN",
    "GITLAB_TOKEN",
    "HF_TOKEN",
    "NPM_TOKEN",
    "CARGO_REGISTRY_TOKEN",
    "PGPASSWORD",
];
/// The calls of `@kernel` and `@admin` that load code into the kernel, watch it, or reach past file rules.
const KERNEL_CALLS: [&str; 9] = [
    "bpf",
    "perf_event_open",
    "userfaultfd",
    "open_by_handle_at",
    "init_module",
    "finit_module",
    "kexec_load",
    "kexec_file_load",
    "iopl",
];

/// An `allow` rule that hands over far more than it names.
pub struct BroadGrant<'a> {
    pub rule: &'a Rule,
    /// What the rule hands over.
    pub reason: String,
    /// Advice on how to narrow the rule.
    pub narrower: &'static str,
}

struct BreadthChecker<'a> {
    policy: &'a Policy,
    evaluator: Evaluator<'a>,
    places: &'a Places,
    /// Each is a made-up path that stands for a whole tree, and a description of that tree.
    whole_trees: [(Vec<String>, &'static str); 3],
    /// Each is a usual path of keys, in the user's home or in anyone's, and that path relative to the home.
    key_places: Vec<(Vec<String>, &'static str)>,
}

/// Returns the broad grants that the policy's author wrote, in the order of the rules. Those marked `trusted`
/// are included, and those of built-in modules are not.
pub fn grants<'a>(policy: &'a Policy, places: &'a Places) -> Vec<BroadGrant<'a>> {
    let checker = BreadthChecker::new(policy, places);
    let is_own_grant = |rule: &&Rule| {
        rule.effect == Effect::Allow && !rule.asks && !policy.modules.contains_key(&rule.origin.source)
    };
    let mut found: Vec<_> =
        policy.rules.iter().filter(is_own_grant).filter_map(|rule| checker.check(rule)).collect();
    found.dedup_by_key(|broad| &broad.rule.origin);
    found
}

/// Returns a warning for each broad grant that is not marked `trusted`.
pub fn warnings(policy: &Policy, places: &Places) -> Vec<Diagnostic> {
    let warn = |BroadGrant { rule, reason, narrower }: BroadGrant<'_>| {
        let help = format!("{narrower}\nor add `trusted` to accept this");
        Diagnostic::new(Code::BroadGrant, rule.origin.span.clone(), reason, help)
            .in_source(rule.origin.source)
    };
    grants(policy, places).into_iter().filter(|broad| !broad.rule.trusted).map(warn).collect()
}

/// Splits a path that starts with `/` or `~` into its components.
fn path_components(places: &Places, path: &str) -> Vec<String> {
    let start = if path.starts_with('~') { places.paths_of(&Anchor::Home).concat() } else { Vec::new() };
    start.into_iter().chain(path.split('/').skip(1).map(str::to_owned)).collect()
}

impl<'a> BreadthChecker<'a> {
    fn new(policy: &'a Policy, places: &'a Places) -> Self {
        let whole_trees = [
            (format!("/{ANY_NAME}/{ANY_NAME}"), "every file of this machine that its user can reach"),
            (format!("~/{ANY_NAME}"), "the whole home, with the keys and logins in it"),
            (format!("/home/{ANY_NAME}/{ANY_NAME}"), "every home on this machine"),
        ];
        let in_homes = |place| {
            [format!("~/{place}"), format!("/home/{ANY_NAME}/{place}")]
                .map(|path| (path_components(places, &path), place))
        };
        Self {
            policy,
            evaluator: Evaluator::new(policy, places.clone()),
            places,
            whole_trees: whole_trees.map(|(path, what)| (path_components(places, &path), what)),
            key_places: secrets::HOME_PATHS.into_iter().flat_map(in_homes).collect(),
        }
    }

    fn check(&self, rule: &'a Rule) -> Option<BroadGrant<'a>> {
        const REMOVE: &str = "remove it, and run such programs outside the sandbox";
        let outside = |target: String| {
            format!("whoever can connect to {target} can run any program outside the sandbox")
        };
        let (reason, narrower) = match &rule.kind {
            Kind::Files { actions, paths } if actions.contains(&FileAction::Socket) => {
                (outside(paths.list.iter().find_map(|target| self.engine_socket(target, paths))?), REMOVE)
            }
            Kind::Files { paths, .. } => (
                paths.list.iter().find_map(|target| self.broad_files(target, paths))?,
                "name the directories that the work needs; `aee-shim learn` finds them",
            ),
            Kind::Env(names) => (
                names.list.iter().find_map(|pattern| self.broad_variables(pattern, names))?,
                "name each variable, and keep a key outside with `secret`",
            ),
            Kind::Connect { protocol: Protocol::Tcp, endpoints } => {
                let is_engine = |Endpoint { host, ports }: &&Endpoint| {
                    let is_local = matches!(host, Host::Block(block) if block.network().is_loopback());
                    (is_local || *host == Host::Localhost) && ports.contains(ENGINE_PORT)
                };
                let is_spared = endpoints.except.iter().any(|spared| is_engine(&spared));
                endpoints.list.iter().find(is_engine).filter(|_| !is_spared)?;
                (outside(format!("Docker on port {ENGINE_PORT}")), REMOVE)
            }
            Kind::Syscalls { calls, .. } => {
                let is_granted = |call| !self.is_denied(&Request::Syscall(call, [None; 6]));
                let granted =
                    calls.iter().filter(|call| KERNEL_CALLS.contains(&call.name) && is_granted(**call));
                let names =
                    Some(Vec::from_iter(granted.map(|call| call.name))).filter(|all| !all.is_empty())?;
                (
                    format!("this opens {}, the usual ways to attack the kernel", names.join(", ")),
                    "name the calls that the work needs; `aee-shim run --trace` lists them",
                )
            }
            _ => return None,
        };
        Some(BroadGrant { rule, reason, narrower })
    }

    /// Whether a `deny` rule surely matches the request.
    fn is_denied(&self, request: &Request) -> bool {
        let decision = self.evaluator.decide(request);
        !decision.varies && decision.rules.iter().any(|rule| rule.effect == Effect::Deny)
    }

    /// Returns the depth at which `target` matches `path`, unless an exception or a `deny` takes the path
    /// out.
    fn level(
        &self,
        action: FileAction,
        target: &PathPattern,
        paths: &Targets<PathPattern>,
        path: &[String],
    ) -> Option<usize> {
        let level = self.evaluator.depth(target, path)?;
        let is_spared = paths.except.iter().any(|spared| self.evaluator.depth(spared, path).is_some());
        let request =
            Request::File(action, absolute_pattern(&path.iter().collect::<std::path::PathBuf>(), &[]));
        (!is_spared && !self.is_denied(&request)).then_some(level)
    }

    /// Describes the whole tree or the usual place of keys that `target` covers, if it covers one.
    fn broad_files(&self, target: &PathPattern, paths: &Targets<PathPattern>) -> Option<String> {
        if !matches!(target.anchor, Anchor::Root | Anchor::Home) {
            return None;
        }
        // Most targets share no prefix with any of the paths, which is quicker to test than a match.
        let mut start = self.places.paths_of(&target.anchor).concat();
        start.extend(target.segments.iter().map_while(Segment::literal).map(str::to_owned));
        let level = |path: &[String]| {
            path.starts_with(&start).then(|| self.level(FileAction::Read, target, paths, path))?
        };
        if let Some((_, what)) = self.whole_trees.iter().find(|(path, _)| level(path).is_some()) {
            return Some(format!("{target} covers {what}"));
        }
        // A rule that names exactly such a place is deliberate, and is not reported.
        let holds =
            |path: &[String]| level(path).is_some_and(|level| level < path.len() || !target.is_literal());
        let (_, place) = self.key_places.iter().find(|(path, _)| holds(path))?;
        Some(format!("{target} covers \"~/{place}\", where a login or a key is usually kept"))
    }

    /// Returns the engine's socket that `target` reaches, in quotes, if it reaches one.
    fn engine_socket(&self, target: &PathPattern, paths: &Targets<PathPattern>) -> Option<String> {
        let last = target.segments.last().and_then(Segment::literal);
        if last.is_some_and(|name| ENGINE_NAMES.contains(&name))
            || matches!(&target.anchor, Anchor::Variable(name) if ENGINE_VARIABLES.contains(&name.as_str()))
        {
            return (!paths.except.contains(target)).then(|| target.to_string());
        }
        let mut plain = target.segments.iter().filter_map(Segment::literal);
        let user = plain.find(|name| name.parse::<u32>().is_ok()).unwrap_or("1000");
        let under_var_run =
            ENGINE_SOCKETS.iter().filter(|path| path.starts_with("/run")).map(|path| format!("/var{path}"));
        let mut each = ENGINE_SOCKETS
            .map(str::to_owned)
            .into_iter()
            .chain(under_var_run)
            .map(|path| path.replace('*', user));
        let is_reached = |path: &String| {
            self.level(FileAction::Socket, target, paths, &path_components(self.places, path)).is_some()
        };
        each.find(is_reached).filter(|_| target.anchor != Anchor::Workspace).map(|path| format!("\"{path}\""))
    }

    /// Describes the keys that a wildcard in `allow env` passes, if it passes any.
    fn broad_variables(&self, pattern: &Glob, names: &Targets<Glob>) -> Option<String> {
        let is_secret = |name: &str| {
            self.policy.secrets().any(|(_, secret)| secret.source_variables().any(|own| own == name))
        };
        let passes = |name: &&str| {
            pattern.literal().is_none()
                && pattern.matches(name)
                && !names.except.iter().any(|spared| spared.matches(name))
                && !self.is_denied(&Request::Env((*name).to_owned()))
                && !is_secret(name)
        };
        if passes(&ANY_NAME) {
            return Some(format!("\"{pattern}\" passes every variable, with any key among them"));
        }
        let key = KEY_VARIABLES.into_iter().find(passes)?;
        Some(format!("\"{pattern}\" also passes {key}, wherever that is set"))
    }
}
