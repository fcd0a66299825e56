//! Implements `aee-shim mcp`, which relays between the client, on the shim's standard streams, and the
//! confined server's pipes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use aee_gateway::{Inspection, McpRelay, McpServer};
use aee_output::{say_and_wait, wait_for_reader, write_all};
use aee_plan::{Effect, Network};

use crate::network::Recorder;

const MAX_LOG_LINE_BYTES: u64 = 16 << 10;
const COPY_BUFFER_BYTES: usize = 8 << 10;
const FINISH_CHECK_EVERY: Duration = Duration::from_millis(2);

/// The relay to a confined MCP server, and the thread that copies its standard error.
pub struct Server {
    pub relay: McpRelay,
    log: JoinHandle<()>,
}

/// Returns a warning if the rules on stdio servers will not apply as the user may expect. `server` is the
/// name of the server that the command is, if it is one.
pub fn notice(network: &Network, server: Option<&str>) -> Option<String> {
    let allows = || network.stdio.iter().filter(|rule| rule.effect == Effect::Allow);
    let Some(server) = server else {
        let rule = network.stdio.first()?;
        return Some(format!(
            "{}: rules on the MCP server \"{1}\" hold only where `aee-shim mcp --server {1}` starts it",
            rule.origin.rule,
            rule.servers.first()?
        ));
    };
    let named: BTreeSet<_> = allows().flat_map(|rule| &rule.servers).map(String::as_str).collect();
    let others = named.first().map(|other| format!(" (one names \"{other}\")")).unwrap_or_default();
    (!named.contains(server)).then(|| {
        format!("no rule allows anything of mcp \"{server}\"{others}, so it offers nothing; to allow a tool, add: allow mcp \"{server}\" tool \"NAME\"")
    })
}

impl Server {
    /// Starts the relay. `pipes` lead to the server's standard input, output and error, in that order.
    pub fn start(
        name: &str,
        pipes: Vec<OwnedFd>,
        network: &Network,
        inspection: &Inspection,
        recorder: &Arc<Recorder>,
    ) -> io::Result<Self> {
        let [input, output, errors] =
            <[_; 3]>::try_from(pipes).map_err(|_| io::ErrorKind::InvalidData)?.map(File::from);
        let server = McpServer {
            name: name.to_owned(),
            workspace: inspection.workspace.clone(),
            home: inspection.home.clone(),
            definitions: Arc::clone(&inspection.definitions),
            labeller: recorder.labeller(),
        };
        let client = (
            io::stdin().as_fd().try_clone_to_owned()?.into(),
            io::stdout().as_fd().try_clone_to_owned()?.into(),
        );
        let approvals = Arc::clone(&recorder.approvals);
        let recorder = Arc::clone(recorder);
        let record = Arc::new(move |event: &aee_gateway::Event<'_>| recorder.record(event));
        let relay = McpRelay::start(server, network, client, (output, input), (record, approvals))?;
        Ok(Self {
            relay,
            log: std::thread::Builder::new().name("mcp-log".into()).spawn(|| show_log(errors))?,
        })
    }

    /// Waits for the client to read the remaining output. Call it when the sandbox is gone.
    pub fn finish(self) {
        wait_for_reader(|_| {
            let is_finished = self.relay.is_finished() && self.log.is_finished();
            if !is_finished {
                std::thread::sleep(FINISH_CHECK_EVERY);
            }
            is_finished
        });
    }
}

/// Copies the server's standard error to the shim's. If that is also the stream which the client reads, each
/// line gets a prefix, so that it cannot pass for a message.
fn show_log(mut log: File) {
    let identity = |stream| rustix::fs::fstat(stream).ok().map(|found| (found.st_dev, found.st_ino));
    if identity(io::stdout().as_fd()) != identity(io::stderr().as_fd()) {
        let mut buffer = [0; COPY_BUFFER_BYTES];
        while let Ok(length @ 1..) = log.read(&mut buffer) {
            let _ = write_all(io::stderr().as_fd(), buffer.get(..length).unwrap_or_default());
        }
        return;
    }
    let mut log = BufReader::new(log);
    let mut line = Vec::new();
    while let Ok(1..) = log.by_ref().take(MAX_LOG_LINE_BYTES).read_until(b'\n', &mut line) {
        say_and_wait(format!(
            "the server says: {}",
            String::from_utf8_lossy(&std::mem::take(&mut line)).trim_end()
        ));
    }
}
