//! Imports Codex's `config.toml`: its sandbox mode or permission profile, its network, its environment,
//! and the rules on commands beside it.
//!
//! The result confines Codex as a whole, under `std.codex`. Both ways of describing Codex's sandbox are first
//! turned into one list of paths, in `filesystem`. No variable's value and no server's URL is copied to the
//! policy or to a note, since either may hold a credential.

mod environment;
mod filesystem;
mod network;
mod rules;

use std::path::Path;
use std::rc::Rc;

use self::filesystem::Filesystem;
use super::agent::Agent;
use super::document::{self, Merge, Node, Syntax};
use super::paths::{self, Anchor};
use super::{Import, Result, comma_list, malformed};

const CODEX: Agent = Agent {
    name: "Codex",
    module: "std.codex",
    own_paths: &["~/.codex"],
    settings: "~/.codex/config.toml",
    hosts: &["api.openai.com", "auth.openai.com", "chatgpt.com"],
};
/// The directory that the module gives Codex as its own.
const CACHE: &str = "\"~/.aee/codex\"";
/// A profile is a file with this after its name.
const PROFILE_ENDING: &str = ".config.toml";
/// The longest chain of `extends` among permission profiles.
const MAX_PARENTS: usize = 32;

/// One of Codex's three sandboxes, each of which is a mode and a built-in permission profile.
#[derive(Clone, Copy, PartialEq)]
enum Preset {
    ReadOnly,
    Workspace,
    FullAccess,
}

/// Returns the settings that Codex would run with. A profile's file, `NAME.config.toml`, is laid on the
/// `config.toml` beside it, and the table that the older key `profile` selects is laid on the rest.
pub fn with_base(own: Rc<Node>, file: &Path, import: &mut Import) -> Result<Rc<Node>> {
    let base = file.with_file_name("config.toml");
    let mut top = own;
    if aee_load::base_name(file).ends_with(PROFILE_ENDING) && base.exists() {
        top = lay_on(&import.files.read(&base, Syntax::Toml, 1)?, &top)?;
    }
    let (selector, profiles) = (top.detach("profile")?, top.detach("profiles")?);
    if let Some(selector) = selector {
        let name = selector.text()?;
        let Some(profile) = profiles.as_ref().map_or(Ok(None), |profiles| profiles.detach(name))? else {
            return malformed(selector.line, format!("there is no [profiles.{name}]"));
        };
        import.not_carried(selector.line, format!("the key `profile` is followed, though newer releases of Codex refuse it, and take --profile {name} with {name}.config.toml"));
        top = lay_on(&top, &profile)?;
    }
    if let Some(profiles) = profiles {
        note_unselected(&profiles, "profiles", "`profile`", import)?;
    }
    Ok(top)
}

/// Merges two layers. The upper one's way of choosing a sandbox wins, whichever of the two it is.
fn lay_on(base: &Rc<Node>, over: &Rc<Node>) -> Result<Rc<Node>> {
    let base =
        if over.has_any(&["sandbox_mode"]) { base.without("default_permissions")? } else { Rc::clone(base) };
    document::merge(&base, over, Merge::Replace)
}

fn note_unselected(table: &Node, what: &str, key: &str, import: &mut Import) -> Result<()> {
    let rest = table.dismiss_rest()?;
    if let Some((line, _)) = rest.first() {
        let names = comma_list("", rest.iter().map(|(_, name)| (*name).to_owned()));
        import.not_carried(
            *line,
            format!("the {what} {names}, which are not selected; to import one, name it in {key}"),
        );
    }
    Ok(())
}

pub fn read(top: &Node, file: &Path, import: &mut Import) -> Result<()> {
    let selector = top.get("default_permissions")?;
    start(top, file, import);
    let mut files = Filesystem::new(Anchor::fixed(&file.with_file_name("")));
    let profiles = top.detach("permissions")?;
    let (line, profile, opened_at) = match selector {
        Some(selector) => {
            for key in ["sandbox_mode", "sandbox_workspace_write"] {
                if let Some(line) = top.dismiss(key)? {
                    import.not_carried(line, format!("`{key}`, since `default_permissions` takes its place"));
                }
            }
            let (preset, profile) = resolve_profile(selector, profiles.as_deref())?;
            if let Some(preset) = preset {
                files.add_preset(selector.line, preset, import);
            }
            if let Some(profile) = &profile {
                files.read_profile(profile, import)?;
            }
            (selector.line, profile, (preset == Some(Preset::FullAccess)).then_some(selector.line))
        }
        None => {
            let (line, opened_at) = read_mode(top, &mut files, import)?;
            (line, None, opened_at)
        }
    };
    files.write(line, import)?;
    network::read(top, profile.as_deref(), opened_at, import)?;
    if let Some(profile) = profile {
        import.report_unread(&profile);
    }
    if let Some(profiles) = profiles {
        note_unselected(&profiles, "permission profiles", "`default_permissions`", import)?;
    }
    if let Some(policy) = top.get("shell_environment_policy")? {
        environment::read(policy, import)?;
    }
    rules::read(file, top.line, import)?;
    note_services(top, import)?;
    CODEX.leave_other_settings(top, import)
}

/// Writes the `use` of the module, and the command that starts Codex with these settings.
fn start(top: &Node, file: &Path, import: &mut Import) {
    let own = std::env::home_dir().map(|home| home.join(".codex"));
    let is_users = own.is_some_and(|own| paths::absolute(file).parent() == Some(&own));
    let name = aee_load::base_name(file);
    let is_plain = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    let profile = name.strip_suffix(PROFILE_ENDING).filter(is_plain).filter(|_| is_users);
    // The module sets `sandbox_mode` in the user's config.toml. Any other layer beats that, as does this key.
    if is_users && name == "config.toml" && !top.has_any(&["default_permissions"]) {
        return CODEX.start(top.line, "codex", import);
    }
    let selection = profile.map(|profile| format!(" --profile {profile}")).unwrap_or_default();
    let command = format!("codex{selection} --sandbox danger-full-access");
    CODEX.start(top.line, &command, import);
    import.not_carried(
        top.line,
        format!("Codex's own sandbox cannot start inside this one, so run: {command}"),
    );
    if profile.is_some() {
        import.rule(top.line, format!("cache {CACHE}\nallow read \"~/.codex/{name}\" redacted into {CACHE}"));
    }
}

/// Imports `sandbox_mode` and `[sandbox_workspace_write]`. Returns the line that chooses the mode, and the
/// one that opens the network, if any does.
fn read_mode(top: &Node, files: &mut Filesystem, import: &mut Import) -> Result<(usize, Option<usize>)> {
    let mode = top.get("sandbox_mode")?;
    let line = mode.map_or(top.line, |mode| mode.line);
    let preset = match mode.map(Node::text).transpose()? {
        Some("read-only") => Preset::ReadOnly,
        Some("workspace-write") => Preset::Workspace,
        Some("danger-full-access") => Preset::FullAccess,
        Some(other) => {
            return malformed(
                line,
                format!("`{other}` is not read-only, workspace-write or danger-full-access"),
            );
        }
        None => {
            import.permits_more(line, "no sandbox is chosen, so this is workspace-write, as in a project that you trust; elsewhere Codex only reads");
            Preset::Workspace
        }
    };
    files.add_preset(line, preset, import);
    if preset != Preset::Workspace {
        if let Some(line) = top.dismiss("sandbox_workspace_write")? {
            import.not_carried(line, "`sandbox_workspace_write`, which is for another mode");
        }
        return Ok((line, (preset == Preset::FullAccess).then_some(line)));
    }
    let Some(options) = top.get("sandbox_workspace_write")? else { return Ok((line, None)) };
    for (line, root) in options.texts("writable_roots")? {
        files.add_root(line, root, import)?;
    }
    // The host's temporary directories are never granted.
    for key in ["exclude_tmpdir_env_var", "exclude_slash_tmp"] {
        options.flag(key)?;
    }
    let is_online = options.flag("network_access")? == Some(true);
    Ok((line, options.get("network_access")?.filter(|_| is_online).map(|access| access.line)))
}

/// Returns the built-in profile that the selected one comes from, and the user's profiles on the way there,
/// merged into one.
fn resolve_profile(selector: &Node, profiles: Option<&Node>) -> Result<(Option<Preset>, Option<Rc<Node>>)> {
    let (mut line, mut name) = (selector.line, selector.text()?.to_owned());
    let mut merged: Option<Rc<Node>> = None;
    for _ in 0..=MAX_PARENTS {
        match name.as_str() {
            ":read-only" => return Ok((Some(Preset::ReadOnly), merged)),
            ":workspace" => return Ok((Some(Preset::Workspace), merged)),
            ":danger-full-access" if merged.is_none() => return Ok((Some(Preset::FullAccess), None)),
            ":danger-full-access" => return malformed(line, "a profile cannot extend :danger-full-access"),
            _ => {}
        }
        let Some(profile) = profiles.map_or(Ok(None), |profiles| profiles.detach(&name))? else {
            return malformed(line, format!("there is no permission profile `{name}`"));
        };
        let own = profile.without("extends")?.without("description")?;
        merged = Some(match merged {
            Some(child) => document::merge(&own, &child, Merge::Replace)?,
            None => own,
        });
        let Some(parent) = profile.get("extends")? else { return Ok((None, merged)) };
        (line, name) = (parent.line, parent.text()?.to_owned());
    }
    malformed(line, format!("`extends` goes in a circle, or through more than {MAX_PARENTS} profiles"))
}

/// Records the settings that need more than the module opens.
fn note_services(top: &Node, import: &mut Import) -> Result<()> {
    if let Some(policy) = top.detach("approval_policy")?.filter(|policy| policy.text().ok() != Some("never"))
    {
        import.not_carried(policy.line, "`approval_policy`: approving a command does not let it leave this sandbox; `aee-shim run --ask` asks about hosts");
    }
    if let Some(search) = top.get("web_search")?.filter(|search| search.text().ok() != Some("disabled")) {
        import.not_carried(
            search.line,
            "`web_search`; to search, write `use std.codex search \"live\"`, and add the line in the denial",
        );
    }
    if let Some(servers) = top.detach("mcp_servers")? {
        for (name, server) in servers.entries()? {
            let needed = match server.has_any(&["url"]) {
                true => "is closed until you add: allow mcp \"URL\" tool \"*\"",
                false => "runs inside the sandbox, and needs rules for its own files and hosts",
            };
            import.not_carried(server.line, format!("the MCP server {name} {needed}"));
            if server.has_any(&["enabled_tools", "disabled_tools"]) {
                import.permits_more(
                    server.line,
                    format!("the tools of {name} are filtered only by Codex itself"),
                );
            }
        }
    }
    for key in ["model_providers", "openai_base_url", "chatgpt_base_url"] {
        if let Some(line) = top.dismiss(key)? {
            import.not_carried(line, format!("`{key}`: another provider is closed until you add `allow model \"URL\"`, with a `secret` for its key"));
        }
    }
    Ok(())
}
