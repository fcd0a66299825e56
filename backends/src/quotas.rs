//! Lowers limits and GPU rules. Every limit is kept, even one that a lower limit leaves with no effect.

use aee_lang::Targets;
use aee_plan::{Effect, Gpu, GpuRule, Limit, Origin, Plan, Resource};
use serde_json::{Value, json};

pub fn limit(origin: Origin, limit: aee_lang::Limit) -> Limit {
    match limit {
        aee_lang::Limit::Memory(bytes) => Limit::Memory { bytes, origin },
        aee_lang::Limit::Cpu(thousandths) => Limit::Cpu { thousandths, origin },
        aee_lang::Limit::Processes(count) => Limit::Processes { count, origin },
        aee_lang::Limit::Time(time) => Limit::Time { milliseconds: time.as_millis() as u64, origin },
        aee_lang::Limit::GpuMemory(bytes) => Limit::GpuMemory { bytes, origin },
        aee_lang::Limit::GpuCompute(percent) => Limit::GpuCompute { percent, origin },
        aee_lang::Limit::Upload(bytes) => Limit::Upload { bytes, origin },
        aee_lang::Limit::Tokens { count, cached_percent } => Limit::Tokens {
            count,
            cached_percent: Some(cached_percent).filter(|percent| *percent < 100),
            origin,
        },
    }
}

pub fn gpu(origin: Origin, effect: Effect, targets: &Targets<Gpu>) -> GpuRule {
    GpuRule { origin, effect, devices: targets.list.clone(), except: targets.except.clone() }
}

/// Returns `gpu.json`.
pub fn view(plan: &Plan) -> Value {
    let allows = plan.gpu.iter().filter(|rule| rule.effect == Effect::Allow);
    let lowest = |resource| plan.limit(resource).map(|(quota, _)| quota.amount);
    json!({
        "format": plan.format,
        "devices": allows.flat_map(|rule| &rule.devices).collect::<Vec<_>>(),
        "rules": plan.gpu,
        "memory_bytes": lowest(Resource::GpuMemory),
        "compute_percent": lowest(Resource::GpuCompute),
    })
}
