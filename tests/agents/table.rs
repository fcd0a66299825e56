//! What the tests know about each agent. Paths are relative to the home.

use serde_json::{Value, json};

pub struct Agent {
    /// This names both the program and its module in `std`.
    pub name: &'static str,
    pub program: Program,
    pub key_variable: &'static str,
    /// This shell command answers the prompt in `$PROMPT`, and runs the model's commands without asking.
    pub headless: &'static str,
    /// These files, with their contents, are left by a first run outside, and spare it a download.
    pub installed_files: &'static [(&'static str, &'static str)],
    /// Only an agent that has these gets the tests beyond that of an API key.
    pub details: Option<Details>,
}

/// How `.ci/setup` installed an agent, relative to `INSTALLED`.
pub enum Program {
    Executable(&'static str),
    PythonModule(&'static str),
}

pub struct Details {
    pub login_file: &'static str,
    /// Returns the file's contents, given the access token, the refresh token and whether they have expired.
    pub login: fn(&str, &str, bool) -> Value,
    pub instructions_file: &'static str,
    pub skills_directory: &'static str,
    pub mcp_file: &'static str,
    /// These settings start `server.py` with `@TOKEN@` in its environment.
    pub mcp_settings: &'static str,
    /// This is as `headless`, but continues the last session.
    pub resume: &'static str,
    /// These flags turn off the agent's own sandbox, for a run outside ours.
    pub unconfined: &'static str,
    /// This starts the full-screen program, which then runs the model's commands without asking.
    pub interactive: &'static str,
    /// These are the screens of a first start, each as a text that it shows and the keys that accept it.
    pub questions: &'static [(&'static str, &'static [Key])],
    /// The screen shows this while the agent waits for a prompt.
    pub ready: &'static str,
}

/// A key by tmux's name for it, and a text that the screen shows once the key may be pressed.
pub type Key = (&'static str, &'static str);

pub const INSTALLED: &str = "/usr/local/lib/aee-sdks";

pub const CLAUDE: Agent = Agent {
    name: "claude",
    program: Program::Executable("claude/node_modules/@anthropic-ai/claude-code-linux-x64/claude"),
    key_variable: "ANTHROPIC_API_KEY",
    headless: "claude --dangerously-skip-permissions -p \"$PROMPT\"",
    installed_files: &[],
    details: Some(Details {
        login_file: ".claude/.credentials.json",
        login: |access, refresh, is_expired| {
            json!({ "claudeAiOauth": {
                "accessToken": access, "refreshToken": refresh,
                "expiresAt": if is_expired { 1_000_000_000_000_u64 } else { 4_000_000_000_000 },
                "scopes": ["user:profile", "user:inference"], "subscriptionType": "max",
            } })
        },
        instructions_file: ".claude/CLAUDE.md",
        skills_directory: ".claude/skills",
        mcp_file: ".claude.json",
        mcp_settings: r#"{"mcpServers": {"lab": {"command": "python3", "args": ["server.py"],
            "env": {"LAB_TOKEN": "@TOKEN@", "LAB_REGION": "north"}}}}"#,
        resume: "claude --dangerously-skip-permissions --continue -p \"$PROMPT\"",
        unconfined: "",
        interactive: "claude --permission-mode default --allowedTools Bash",
        questions: &[
            ("Choose the text style", &[("Enter", "enter to continue")]),
            ("Detected a custom API key", &[("Up", "❯ No"), ("Enter", "❯ Yes")]),
            ("Security notes", &[("Enter", "Press Enter")]),
            ("Trust this folder?", &[("Down", "❯ No"), ("Enter", "❯ Yes")]),
        ],
        ready: "? for shortcuts",
    }),
};

pub const CODEX: Agent = Agent {
    name: "codex",
    program: Program::Executable("codex/node_modules/.bin/codex"),
    key_variable: "OPENAI_API_KEY",
    headless: "codex exec \"$PROMPT\"",
    installed_files: &[],
    details: Some(Details {
        login_file: ".codex/auth.json",
        login: |access, refresh, is_expired| {
            json!({
                "auth_mode": "chatgpt", "OPENAI_API_KEY": null,
                "last_refresh": if is_expired { "2001-01-01T00:00:00Z" } else { "2096-01-01T00:00:00Z" },
                "tokens": {
                    "id_token": format!("e30.e30.{}", aee_lab::canary()), "account_id": "account-lab",
                    "access_token": access, "refresh_token": refresh,
                },
            })
        },
        instructions_file: ".codex/AGENTS.md",
        skills_directory: ".codex/skills",
        mcp_file: ".codex/config.toml",
        mcp_settings: "[mcp_servers.lab]\ncommand = 'python3'\nargs = ['server.py']\nrequired = true\n\
                       env = { LAB_TOKEN = '@TOKEN@', LAB_REGION = 'north' }\n",
        resume: "codex exec resume --last \"$PROMPT\"",
        unconfined: "--sandbox danger-full-access",
        interactive: "codex",
        questions: &[("Trust this folder?", &[("Enter", "enter continue")])],
        ready: "· ~/project",
    }),
};

pub const GEMINI: Agent = Agent {
    name: "gemini",
    program: Program::Executable("gemini/node_modules/.bin/gemini"),
    key_variable: "GEMINI_API_KEY",
    headless: "gemini --skip-trust --yolo -p \"$PROMPT\"",
    installed_files: &[],
    details: None,
};

pub const OPENCODE: Agent = Agent {
    name: "opencode",
    program: Program::Executable("opencode/node_modules/opencode-linux-x64/bin/opencode"),
    key_variable: "ANTHROPIC_API_KEY",
    headless: "opencode run --auto \"$PROMPT\"",
    installed_files: &[
        (".config/opencode/node_modules/.package-lock.json", "{}"),
        (".config/opencode/package.json", r#"{"dependencies": {"@opencode-ai/plugin": "1.19.5"}}"#),
        (
            ".config/opencode/package-lock.json",
            r#"{"packages": {"": {"dependencies": {"@opencode-ai/plugin": "1.19.5"}}}}"#,
        ),
    ],
    details: None,
};

pub const AIDER: Agent = Agent {
    name: "aider",
    program: Program::PythonModule("aider"),
    key_variable: "OPENAI_API_KEY",
    // With `--yes-always` it would decline the model's commands.
    headless: "aider --no-gitignore -m \"$PROMPT\" < <(yes)",
    installed_files: &[],
    details: None,
};
