//! Defines the plan as a whole.
//!
//! Each function that must see every rule takes the plan apart with no `..`, so that a new field cannot be
//! forgotten.

use std::borrow::Cow::Borrowed;

use serde::{Deserialize, Serialize};

use crate::{
    Architecture, CommandRule, Env, Files, GpuRule, Limit, Network, Origin, PlanRule, Quota, Resource,
    Seccomp, Secret, SigningRule, Watchlist,
};

/// Plans are written in this format. Each format is the one before it with more in it, and all are read.
pub const FORMAT: u32 = 9;

/// A compiled policy, which is all that the shim needs to run a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub format: u32,
    pub architecture: Architecture,
    pub files: Files,
    pub env: Env,
    pub seccomp: Seccomp,
    pub network: Network,
    pub limits: Vec<Limit>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpu: Vec<GpuRule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Secret>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signing: Vec<SigningRule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commands: Vec<CommandRule>,
}

impl Plan {
    /// Returns a plan with no rule, and no filter yet.
    pub fn empty(architecture: Architecture) -> Self {
        Self {
            format: FORMAT,
            architecture,
            files: Files::default(),
            env: Env::default(),
            seccomp: Seccomp::default(),
            network: Network::default(),
            limits: Vec::new(),
            gpu: Vec::new(),
            secrets: Vec::new(),
            signing: Vec::new(),
            commands: Vec::new(),
        }
    }

    /// Returns every rule, by kind and then in the order in which they were written.
    pub fn rules(&self) -> Vec<PlanRule<'_>> {
        let Self {
            format: _,
            architecture: _,
            files,
            env,
            seccomp,
            network,
            limits,
            gpu,
            secrets,
            signing,
            commands,
        } = self;
        let Files { rules: file_rules, directories } = files;
        let Env { rules: env_rules, values } = env;
        let Seccomp { rules: syscall_rules, program: _ } = seccomp;
        let Network { connect, listen, inspect, stdio, routes, ask, label_sources, held: _ } = network;
        let Watchlist { connect: asked_connect, inspect: asked_inspect, stdio: asked_stdio } = ask;

        let mut all = Vec::new();
        all.extend(file_rules.iter().map(Borrowed).map(PlanRule::File));
        all.extend(directories.iter().map(Borrowed).map(PlanRule::Directory));
        all.extend(env_rules.iter().map(Borrowed).map(PlanRule::Env));
        all.extend(values.iter().map(Borrowed).map(PlanRule::SetEnv));
        all.extend(syscall_rules.iter().map(Borrowed).map(PlanRule::Syscall));
        all.extend(connect.iter().map(Borrowed).map(PlanRule::Connect));
        all.extend(inspect.iter().map(Borrowed).map(PlanRule::Request));
        all.extend(stdio.iter().map(Borrowed).map(PlanRule::Stdio));
        all.extend(asked_connect.iter().map(Borrowed).map(PlanRule::AskedConnect));
        all.extend(asked_inspect.iter().chain(asked_stdio).map(Borrowed).map(PlanRule::AskedRequest));
        all.extend(label_sources.connect.iter().map(Borrowed).map(PlanRule::LabelledConnect));
        all.extend(label_sources.requests().map(Borrowed).map(PlanRule::LabelledRequest));
        all.extend(routes.iter().map(Borrowed).map(PlanRule::Route));
        all.extend(secrets.iter().map(Borrowed).map(PlanRule::Secret));
        all.extend(signing.iter().map(Borrowed).map(PlanRule::Signing));
        all.extend(commands.iter().map(Borrowed).map(PlanRule::Command));
        all.extend(listen.iter().map(Borrowed).map(PlanRule::Listen));
        all.extend(gpu.iter().map(Borrowed).map(PlanRule::Gpu));
        all.extend(limits.iter().map(Borrowed).map(PlanRule::Limit));
        all
    }

    /// Adds the rules of `other`. The seccomp filter must then be compiled again.
    pub fn append(&mut self, other: Self) {
        let Self {
            format: _,
            architecture: _,
            files,
            env,
            seccomp,
            network,
            limits,
            gpu,
            secrets,
            signing,
            commands,
        } = other;
        let Files { rules: file_rules, directories } = files;
        let Env { rules: env_rules, values } = env;
        let Seccomp { rules: syscall_rules, program: _ } = seccomp;
        let Network { connect, listen, inspect, stdio, routes, ask, label_sources, held: _ } = network;
        let Watchlist { connect: asked_connect, inspect: asked_inspect, stdio: asked_stdio } = ask;

        self.format = FORMAT;
        self.files.rules.extend(file_rules);
        self.files.directories.extend(directories);
        self.env.rules.extend(env_rules);
        self.env.values.extend(values);
        self.seccomp.rules.extend(syscall_rules);
        self.network.connect.extend(connect);
        self.network.listen.extend(listen);
        self.network.inspect.extend(inspect);
        self.network.stdio.extend(stdio);
        self.network.routes.extend(routes);
        self.network.ask.connect.extend(asked_connect);
        self.network.ask.inspect.extend(asked_inspect);
        self.network.ask.stdio.extend(asked_stdio);
        self.network.label_sources.connect.extend(label_sources.connect);
        self.network.label_sources.inspect.extend(label_sources.inspect);
        self.network.label_sources.stdio.extend(label_sources.stdio);
        self.limits.extend(limits);
        self.gpu.extend(gpu);
        self.secrets.extend(secrets);
        self.signing.extend(signing);
        self.commands.extend(commands);
    }

    /// Whether the launch must turn the broker's tracer on, so that it can decide commands. A reload can change
    /// the rules on commands only in a sandbox that has the tracer.
    pub fn needs_tracer_for_commands(&self) -> bool {
        !self.commands.is_empty()
    }

    /// Whether any rule makes a request wait for approval.
    pub fn has_asks(&self) -> bool {
        !self.network.ask.is_empty() || self.commands.iter().any(|rule| rule.asks)
    }

    /// Returns the lowest limit on a resource, and where it was set.
    pub fn limit(&self, resource: Resource) -> Option<(Quota, &Origin)> {
        let all = self.limits.iter().map(Limit::parts);
        all.filter(|(quota, _)| quota.resource == resource).min_by_key(|(quota, _)| quota.amount)
    }

    /// Returns the lowest limit on each resource, and on tokens the lowest for each weight of cached ones.
    pub fn lowest_limits(&self) -> Vec<&Limit> {
        let measure = |limit: &Limit| (limit.parts().0.resource, limit.cached_percent());
        let mut lowest = Vec::<&Limit>::new();
        for limit in &self.limits {
            match lowest.iter_mut().find(|known| measure(known) == measure(limit)) {
                Some(known) if limit.parts().0.amount < known.parts().0.amount => *known = limit,
                Some(_) => {}
                None => lowest.push(limit),
            }
        }
        lowest
    }
}
