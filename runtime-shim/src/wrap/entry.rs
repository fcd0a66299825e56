//! Finds the servers in an MCP client's configuration, and reads and replaces the command of each.

use aee_settings::Document;
use serde_json::{Map, Value};

/// Clients keep their servers in these tables.
pub const TABLES: [&str; 6] =
    ["mcpServers", "servers", "mcp_servers", "mcp", "mcp.servers", "context_servers"];
const URL_KEYS: [&str; 4] = ["url", "httpUrl", "serverUrl", "uri"];

/// One server, as the configuration has it.
pub struct Entry<'a> {
    /// The keys that lead to the server's table.
    pub table: Vec<&'a str>,
    pub name: &'a str,
    /// The directory of the project that the server is set up for, if it is not for all.
    pub project: Option<&'a str>,
    fields: &'a Map<String, Value>,
}

/// Returns the servers of every table. Settings that share a table with them are left out.
pub fn entries(document: &Document) -> Vec<Entry<'_>> {
    let projects = document.get(["projects"]).and_then(Value::as_object).into_iter().flat_map(Map::keys);
    let tables = TABLES.iter().map(|table| (Vec::from_iter(table.split('.')), None));
    let of_projects = projects.map(|project| (vec!["projects", project, "mcpServers"], Some(&**project)));
    let mut found = Vec::new();
    for (table, project) in tables.chain(of_projects) {
        for (name, value) in document.get(table.clone()).and_then(Value::as_object).into_iter().flatten() {
            let Some(fields) = value.as_object() else { continue };
            let entry = Entry { table: table.clone(), name, project, fields };
            // Under `mcp`, some clients have servers and others have settings.
            if table != ["mcp"] || entry.has_command() || entry.has_url() {
                found.push(entry);
            }
        }
    }
    found
}

impl Entry<'_> {
    pub fn has_command(&self) -> bool {
        self.fields.get("command").is_some_and(|command| !command.is_null() && command != "")
    }

    pub fn has_url(&self) -> bool {
        URL_KEYS.iter().any(|key| self.fields.contains_key(*key))
    }

    /// Returns the table with the program and its `args`, and the program's key there. Zed once nested them.
    fn command_fields(&self) -> (&Map<String, Value>, &'static str) {
        match self.fields.get("command") {
            Some(Value::Object(nested)) => (nested, "path"),
            _ => (self.fields, "command"),
        }
    }

    /// Returns the program and its arguments, or `None` if they are not all strings.
    pub fn words(&self) -> Option<Vec<&str>> {
        let (fields, key) = self.command_fields();
        let words = match (fields.get(key)?, fields.get("args").filter(|args| !args.is_null())) {
            (Value::Array(words), None) if !words.is_empty() => Vec::from_iter(words),
            (program, None) => vec![program],
            (program, Some(args)) => [program].into_iter().chain(args.as_array()?).collect(),
        };
        words.into_iter().map(Value::as_str).collect()
    }

    /// Returns the names of the variables that the client gives the server.
    pub fn variables(&self) -> Vec<&str> {
        let (fields, _) = self.command_fields();
        let tables = ["env", "environment"].into_iter().filter_map(|key| fields.get(key)?.as_object());
        let passed_on = fields.get("env_vars").and_then(Value::as_array).into_iter().flatten();
        tables.flat_map(Map::keys).map(String::as_str).chain(passed_on.filter_map(Value::as_str)).collect()
    }

    /// Gives this server another command in `document`, in the form that its own has.
    pub fn set_command(&self, document: &mut Document, program: &str, args: &[&str]) {
        let (fields, key) = self.command_fields();
        let nesting = (key != "command").then_some("command");
        let place = |key| self.table.iter().copied().chain([self.name]).chain(nesting).chain([key]);
        if fields.get(key).is_some_and(Value::is_array) {
            document.set(place(key), [&[program], args].concat().into());
        } else {
            document.set(place(key), program.into());
            document.set(place("args"), args.into());
        }
    }
}
