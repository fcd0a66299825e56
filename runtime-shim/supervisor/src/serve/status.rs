//! Describes a running sandbox for `aee-shim ps`.

use std::path::Path;

use aee_audit::{RememberedDenial, policy_hash};
use aee_control::{Port, RecentDenial, SandboxState, Status, Usage, VERSION, Waiting};
use aee_gateway::Question;
use aee_plan::{Limit, Resource};

use super::Session;

/// A plan counts time in milliseconds and CPUs in thousandths, and a status in whole units.
const THOUSANDTHS: f64 = 1000.0;

impl Session<'_> {
    pub(super) fn status(&self, cpus_used: Option<f64>) -> Option<Status> {
        let listener = self.run.listener?;
        let text = |path: &Path| path.to_string_lossy().into_owned();
        Some(Status {
            version: VERSION,
            name: listener.name.clone(),
            pid: std::process::id(),
            state: if self.limits.is_paused() { SandboxState::Paused } else { SandboxState::Running },
            command: self.run.options.command.iter().map(|word| text(word.as_ref())).collect(),
            workspace: text(&self.prepared.view.places.workspace),
            copy_on_write: self.run.layered.is_some(),
            seconds: self.limits.age().as_secs_f64(),
            policy_hash: policy_hash(&self.policy.plan),
            socket: text(&listener.directory.socket(&listener.name)),
            log: self.run.audit.log.as_ref().and_then(|log| log.path.as_deref()).map(text),
            limits: self
                .policy
                .plan
                .lowest_limits()
                .into_iter()
                .map(|limit| self.usage(limit, cpus_used))
                .collect(),
            denials: self.run.audit.denials.all().into_iter().map(recent_denial).collect(),
            waiting: self.waiting_requests(),
            ports: self.ports(),
            labels: self.labels.as_ref().map(|labels| labels.held.clone()).unwrap_or_default(),
            commands: self.commands.running(),
            snapshots: self.run.layered.map(|layered| layered.live().labels()).unwrap_or_default(),
        })
    }

    fn ports(&self) -> Vec<Port> {
        let on_host = |inside| match self.network.ebpf {
            Some(_) => Some(inside),
            None => self.network.host_ports.get(&inside).copied(),
        };
        let plan = self.policy.plan.holding(&self.held_labels());
        let listening = plan.network.listening().into_keys();
        listening.filter_map(|inside| Some(Port { inside, host: on_host(inside)? })).collect()
    }

    fn usage(&self, limit: &Limit, cpus_used: Option<f64>) -> Usage {
        let (quota, origin) = limit.parts();
        let resource = quota.resource;
        let scale = if matches!(resource, Resource::Time | Resource::Cpu) { THOUSANDTHS } else { 1.0 };
        let used = match resource {
            Resource::Cpu => cpus_used.map(|cpus| (cpus * scale) as u64),
            Resource::Upload | Resource::Tokens => {
                Some(self.network.gateway.as_ref().map_or(0, |running| running.gateway.spent(limit)))
            }
            _ => self.limits.used(resource),
        };
        Usage {
            resource: resource.name().to_owned(),
            limit: quota.amount as f64 / scale,
            used: used.map(|used| used as f64 / scale),
            cached_percent: limit.cached_percent(),
            rule: origin.rule.clone(),
        }
    }

    fn waiting_requests(&self) -> Vec<Waiting> {
        let waiting = self.network.recorder.approvals.waiting().into_iter();
        waiting
            .map(|(id, Question { request, detail, rule, body, mut would_allow, .. }, time_left)| Waiting {
                id,
                request,
                detail,
                rule: rule.rule,
                because: rule.because,
                body,
                would_allow: would_allow.pop(),
                seconds_left: time_left.as_secs_f64(),
            })
            .collect()
    }
}

fn recent_denial(
    RememberedDenial { request, message, would_allow, count, last, .. }: RememberedDenial,
) -> RecentDenial {
    RecentDenial { request, message, would_allow, count, seconds_ago: last.elapsed().as_secs_f64() }
}
