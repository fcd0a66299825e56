//! Holds the parts of a session that decide traffic: the gateway, the eBPF programs and the MCP relay.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use aee_confine::{Channel, Context, Failure};
use aee_plan::Plan;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;

use super::mcp;
use crate::network::{GatewaySetup, Recorder, RunningEbpf, RunningGateway};
use crate::options::Options;
use crate::prepare::Prepared;

/// The network side of a session. Its gateway is started only when traffic arrives.
pub struct Networking {
    pub recorder: Arc<Recorder>,
    /// Until the gateway starts, these are its sockets and the channel over which it asks init for more.
    idle: Option<(GatewaySetup, Channel)>,
    pub gateway: Option<RunningGateway>,
    /// In direct mode, these are the eBPF programs.
    pub ebpf: Option<RunningEbpf>,
    pub mcp_server: Option<mcp::Server>,
    /// The host's port for each `listen` port that has been opened.
    pub host_ports: BTreeMap<u16, u16>,
}

impl Networking {
    /// Starts all but the gateway. `pipes` lead to the command's standard streams if it is an MCP server.
    pub fn start(
        options: &Options,
        prepared: &mut Prepared,
        recorder: Arc<Recorder>,
        socket_requests: Channel,
        pipes: Vec<OwnedFd>,
    ) -> Result<Self, Failure> {
        let rules = &options.plan.holding(&prepared.labels.at_launch.held).network;
        let inspection = prepared.gateway_setup.inspection.as_ref();
        let mcp_server = options
            .server
            .as_ref()
            .zip(inspection)
            .map(|(name, inspection)| mcp::Server::start(name, pipes, rules, inspection, &recorder));
        let mcp_server = mcp_server.transpose().step("relay the server's messages")?;
        let ebpf =
            prepared.ebpf.take().map(|attached| RunningEbpf::start(attached, rules, Arc::clone(&recorder)));
        let ebpf = ebpf.transpose().step("read the eBPF programs' reports")?;
        let host_ports = prepared.gateway_setup.host_ports();
        let idle = Some((std::mem::take(&mut prepared.gateway_setup), socket_requests));
        Ok(Self { recorder, idle, gateway: None, ebpf, mcp_server, host_ports })
    }

    /// Returns the sockets of a gateway that has not started. When one can be read, the gateway is needed.
    pub fn idle_sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.idle.iter().flat_map(|(gateway_setup, _)| gateway_setup.descriptors())
    }

    /// Returns whether something has been sent to a gateway that has not started.
    pub fn has_traffic_waiting(&self) -> bool {
        let mut polled =
            Vec::from_iter(self.idle_sockets().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default())))
            .is_ok_and(|ready| ready > 0)
    }

    /// Starts the gateway, unless it is running.
    pub fn start_gateway(&mut self, plan: &Plan, init: Pid) -> io::Result<()> {
        if let Some((gateway_setup, socket_requests)) = self.idle.take() {
            self.gateway =
                Some(gateway_setup.start(plan, init, socket_requests, Arc::clone(&self.recorder))?);
        }
        Ok(())
    }

    /// Stops the eBPF log and the gateway, once each has recorded what is left.
    pub fn stop(&mut self) {
        if let Some(ebpf) = self.ebpf.take() {
            ebpf.finish();
        }
        if let Some(running) = self.gateway.take() {
            running.gateway.finish();
        }
    }
}
