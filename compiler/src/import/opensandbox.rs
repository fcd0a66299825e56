//! Imports OpenSandbox's egress rules.
//!
//! In OpenSandbox the first match wins, and in aee a deny always does. So each deny makes an exception of the
//! allows that came before it.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::document::Node;
use super::{Import, Result, comma_list, globs, malformed};
use aee_draft::is_valid;

const MAX_RULES: usize = 10_000;

pub fn read(top: &Node, import: &mut Import) -> Result<()> {
    let policy = top.get("networkPolicy")?.or(top.get("network_policy")?);
    if policy.is_some() {
        for key in
            ["image", "entrypoint", "metadata", "env", "timeout", "resourceLimits", "volumes", "extensions"]
        {
            let restricts = ["timeout", "resourceLimits"].contains(&key);
            let note = if restricts { Import::permits_more } else { Import::not_carried };
            if let Some(line) = top.dismiss(key)? {
                note(import, line, format!("`{key}`: only the egress rules are read"));
            }
        }
    }
    let policy = policy.unwrap_or(top);
    let by_default = policy.get("defaultAction")?.or(policy.get("default_action")?);
    let rules = policy.list("egress")?;
    if by_default.is_none() && !policy.has_any(&["egress"]) {
        if policy.entries()?.next().is_some() {
            return malformed(policy.line, "expected `networkPolicy`, or its `defaultAction` and `egress`");
        }
        import.not_carried(policy.line, "an empty policy allows everything in OpenSandbox's API and nothing in its sidecar; this allows nothing");
    }
    if let Some(past) = rules.get(MAX_RULES) {
        return malformed(past.line, format!("there are more than {MAX_RULES} rules"));
    }
    import.use_base(policy.line);
    import.draft.paragraph();
    read_rules(&rules, import)?;
    if let Some(action) = by_default
        && allows(action)?
    {
        import.section("The default action.");
        import.rule(action.line, "allow connect \"*:*\", \"0.0.0.0/0:*\", \"[::/0]:*\"".to_owned());
    }
    import.not_carried(policy.line, "UDP to the allowed targets; `allow connect udp` opens it");
    Ok(())
}

/// Imports the egress rules in order, leaving out those that an earlier rule shadows.
fn read_rules(rules: &[&Node], import: &mut Import) -> Result<()> {
    // `decided` has the line of each target so far. `allowed_under` lists the allowed targets under each wider
    // target that covers them.
    let mut decided = HashMap::new();
    let mut allowed_under = HashMap::<_, Vec<_>>::new();
    for rule in rules {
        let allows = rule.get("action")?.map_or(Ok(false), allows)?;
        let written = rule.require("target")?;
        let target = normalize_target(written.text()?);
        let line = written.line;
        let quoted = |target: &String| format!("\"{}\"", globs::host(target));
        if !is_valid(&format!("deny connect {}", quoted(&target)))
            || target.contains(':') && parse_block(&target).is_none()
        {
            return malformed(line, format!("`{target}` is not a name, `*.name`, an address or a block"));
        }
        let wider = covering_targets(&target);
        if let Some(earlier) = wider.iter().chain([&target]).find_map(|other| decided.get(other)) {
            import.not_carried(
                line,
                format!("the rule for {target} never applies, since line {earlier} matches first"),
            );
            continue;
        }
        if allows
            && (target == "localhost"
                || parse_block(&target).is_some_and(|block| block.network().is_loopback()))
        {
            import.not_carried(line, format!("{target} is the sandbox's own, and needs no rule"));
        } else if allows {
            for other in wider {
                allowed_under.entry(other).or_default().push(target.clone());
            }
            import.rule(line, format!("allow connect \"{}:*\"", globs::host(&target)));
        } else {
            let spared = comma_list(" except ", allowed_under.get(&target).into_iter().flatten().map(quoted));
            import.rule(line, format!("deny connect {}{spared}", quoted(&target)));
        }
        decided.insert(target, line);
    }
    Ok(())
}

fn allows(action: &Node) -> Result<bool> {
    match action.text()?.trim().to_ascii_lowercase().as_str() {
        "allow" => Ok(true),
        "deny" | "" => Ok(false),
        other => malformed(action.line, format!("`{other}` is not an action; write allow or deny")),
    }
}

fn parse_block(target: &str) -> Option<IpNet> {
    target
        .parse::<IpNet>()
        .or_else(|_| target.parse::<IpAddr>().map(IpNet::from))
        .ok()
        .map(|block| block.trunc())
}

fn format_block(block: IpNet) -> String {
    if block.prefix_len() == block.max_prefix_len() { block.addr().to_string() } else { block.to_string() }
}

fn normalize_target(target: &str) -> String {
    parse_block(target.trim())
        .map_or_else(|| target.trim().trim_end_matches('.').to_ascii_lowercase(), format_block)
}

/// Returns every other target that covers this one. Two targets overlap only if one covers the other.
fn covering_targets(target: &str) -> Vec<String> {
    if let Some(block) = parse_block(target) {
        return std::iter::successors(block.supernet(), IpNet::supernet).map(format_block).collect();
    }
    let parents = target.match_indices('.').filter_map(|(at, _)| Some(format!("*{}", target.get(at..)?)));
    parents.chain(["*".to_owned()]).filter(|other| other != target).collect()
}
