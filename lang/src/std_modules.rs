//! The built-in `std.*` modules, whose text is compiled into the program.

/// The name and the source text of each built-in module.
pub const STD: &[(&str, &str)] = &[
    ("std.agent", include_str!("../std/agent.aee")),
    ("std.aider", include_str!("../std/aider.aee")),
    ("std.base", include_str!("../std/base.aee")),
    ("std.claude", include_str!("../std/claude.aee")),
    ("std.codex", include_str!("../std/codex.aee")),
    ("std.coding", include_str!("../std/coding.aee")),
    ("std.direct", include_str!("../std/direct.aee")),
    ("std.gemini", include_str!("../std/gemini.aee")),
    ("std.github", include_str!("../std/github.aee")),
    ("std.gitlab", include_str!("../std/gitlab.aee")),
    ("std.gpu", include_str!("../std/gpu.aee")),
    ("std.opencode", include_str!("../std/opencode.aee")),
    ("std.protect", include_str!("../std/protect.aee")),
];
