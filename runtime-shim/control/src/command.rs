//! Defines the messages about one command that a client runs in a sandbox: its options, and the events in
//! each direction.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A path, an argument or a variable's value. One that is not UTF-8 travels as an array of bytes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string, or an array of bytes")]
pub enum Word {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<OsString> for Word {
    fn from(word: OsString) -> Self {
        word.into_string().map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::Text)
    }
}

impl From<Word> for OsString {
    fn from(word: Word) -> Self {
        match word {
            Word::Text(text) => text.into(),
            Word::Bytes(bytes) => Self::from_vec(bytes),
        }
    }
}

/// How a command is to run, and how its streams reach the client.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CommandOptions {
    pub cwd: Option<Word>,
    pub env: Option<BTreeMap<String, Word>>,
    /// The seconds after which the command is ended.
    pub timeout: Option<f64>,
    /// The client gives standard input.
    pub stdin: bool,
    /// Standard error goes where standard output does, so that their order is kept.
    pub merge_output: bool,
    pub terminal: Option<TerminalOptions>,
    /// The reply carries the streams' descriptors, and no data passes as events.
    pub descriptors: bool,
    /// Any other field is refused, since a misspelt timeout must not leave a command without one.
    #[serde(flatten)]
    pub unknown: BTreeMap<String, serde_json::Value>,
}

/// The terminal that a command is to have.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TerminalOptions {
    pub rows: u16,
    pub columns: u16,
    /// Which of standard input, output and error it replaces, if not all.
    #[serde(default)]
    pub streams: Option<[bool; 3]>,
}

/// Bytes of a stream, which travel in base64.
pub struct Data(pub Vec<u8>);

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let decoded = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
        decoded.map(Self).map_err(|error| serde::de::Error::custom(format!("`data` is not base64: {error}")))
    }
}

/// What the supervisor tells the client of a command.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum CommandEvent {
    Stdout { data: Data },
    Stderr { data: Data },
    Denial(CommandDenial),
    Exit(CommandExit),
}

/// A request that was denied while a command ran.
#[derive(Clone, Serialize, Deserialize)]
pub struct CommandDenial {
    pub request: String,
    pub message: String,
    /// The deciding rule as `file:line`, or `default`.
    pub rule: String,
    pub would_allow: Option<String>,
}

/// How a command ended.
#[derive(Default, Serialize, Deserialize)]
pub struct CommandExit {
    pub status: u8,
    pub timed_out: bool,
    /// Why the command did not start, or did not end by itself.
    pub error: Option<String>,
    pub errno: Option<i32>,
    /// The denial behind `error`, if the policy is the cause.
    pub denial: Option<CommandDenial>,
}

/// What a client sends while its command runs.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum ClientEvent {
    Stdin { data: Data },
    CloseStdin,
    Signal { number: i32 },
    Resize { rows: u16, columns: u16 },
}
