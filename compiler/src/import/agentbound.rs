//! Imports AgentBound manifests.
//!
//! A manifest names kinds of access, and leaves paths and hosts to the launch. So file access is granted for
//! the workspace only, and a rule that needs a target is left as a comment.

use super::document::Node;
use super::{Import, Result};

pub fn read(top: &Node, import: &mut Import) -> Result<()> {
    let line = top.require("permissions")?.line;
    let permissions = top.texts("permissions")?;
    for key in ["description", "registry", "package_name", "version", "$schema"] {
        top.dismiss(key)?;
    }
    let server = top.optional_text("name")?.filter(|name| aee_lang::is_server_name(name)).unwrap_or("server");
    let has = |wanted: &str| permissions.iter().any(|(_, name)| name.strip_prefix("mcp.ac.") == Some(wanted));

    import.draft.rule("use std.base".to_owned());
    import.permits_more(line, "`use std.base` gives system programs, a private /tmp and home, and the usual variables, so that the server can start");
    if !has("system.exec") {
        import.permits_more(
            line,
            "the manifest has no mcp.ac.system.exec, and the server can still start system programs",
        );
    }
    import.section(&format!("For `aee-shim mcp --server {server}`. The manifest leaves every tool open."));
    import.rule(line, format!("allow mcp \"{server}\" tool, resource, prompt \"*\""));
    import.draft.paragraph();
    for &(line, name) in &permissions {
        let offer = match name.strip_prefix("mcp.ac.") {
            Some("filesystem.read") => {
                import.rule(line, "allow read \".\"".to_owned());
                import.not_carried(
                    line,
                    format!("{name} names no path, so it is given for the workspace only"),
                );
                continue;
            }
            Some("filesystem.write") => {
                import.rule(line, "use std.protect".to_owned());
                import.rule(line, "allow write \".\"".to_owned());
                import.not_carried(
                    line,
                    format!("{name} names no path, so it is given for the workspace only"),
                );
                for other in ["filesystem.read", "filesystem.delete"].into_iter().filter(|other| !has(other))
                {
                    import.permits_more(
                        line,
                        format!("`allow write` includes mcp.ac.{other}, which the manifest lacks"),
                    );
                }
                continue;
            }
            Some("filesystem.delete") if has("filesystem.write") => continue,
            // These act only inside the sandbox, where they need no rule.
            Some("system.exec" | "system.process" | "system.env.write") => continue,
            Some("filesystem.delete") => Some("allow write \"./PATH\""),
            Some("system.env.read") => Some("allow env \"NAME\""),
            Some("network.client") => Some("allow http GET \"https://HOST/PATH/**\""),
            Some("network.server") => Some("allow listen 3000"),
            _ => None,
        };
        if let Some(rule) = offer {
            import.draft.offer(rule.to_owned(), &format!("for {name}"));
        }
        import.not_carried(line, match offer {
            Some(_) => format!("{name} names no target, so nothing is granted; complete the line that is left as a comment"),
            None => format!("{name} has no rule, so it is denied"),
        });
    }
    Ok(())
}
