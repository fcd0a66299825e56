//! Writes, reads and checks the audit log. It holds one OCSF 1.8 event for each thing that happens, in JSON
//! Lines, and each is chained to an earlier one by its hash. Signatures and a ledger show who wrote the chain.

mod activity;
mod authenticity;
mod budget;
mod caller;
mod chain;
mod command_line;
mod decision;
mod events;
mod file;
mod key;
mod launch;
mod ledger;
mod log;
mod ocsf;
mod outcomes;
mod reader;
mod recent_denials;
mod response_details;
mod signature;
mod store;
mod stored;
mod stream;
mod verify;
mod writer;

pub use crate::activity::{ActivityLog, ChangedFile, ProgramRef, ProgramStart};
pub use crate::authenticity::Trust;
pub use crate::caller::Caller;
pub use crate::chain::hash;
pub use crate::command_line::{command_line, redact_command};
pub use crate::decision::Decision;
pub use crate::events::{Audit, InspectedRequest};
pub use crate::key::{KeyError, PublicKey};
pub use crate::launch::{Directories, LaunchDetails};
pub use crate::log::{Log, LogSettings, OpenError, policy_hash};
pub use crate::ocsf::{Action, ControlActivity, FileActivity, FileType, SIGNING_ACTIVITY};
pub use crate::outcomes::{Response, Traffic};
pub use crate::reader::{LineReader, Tail, trim_line};
pub use crate::response_details::{PushedRef, ResponseDetails, Tokens};
pub use crate::stored::{RecordKind, StoredRecord};
pub use crate::verify::{ReadError, Verification, verify};
pub use recent_denials::{DenialFeed, RecentDenials, RememberedDenial};
