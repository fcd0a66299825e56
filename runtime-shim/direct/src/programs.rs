//! Loads the eBPF programs, and attaches them to the sandbox's cgroup.
//!
//! The rules are in the maps before the first program is attached.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use aee_plan::{Maps, NAME_BLOCKS, Protocol, RESOLVER};
use aya::maps::{HashMap, MapData};
use aya::programs::{Program, ProgramError};
use aya::{EbpfLoader, VerifierLogLevel};

use crate::layout::{self, Contact, Endpoint};
use crate::rules::{self, Rules};
use crate::sockets::ports;
use crate::{Error, Events, SLOTS, Sockets, failed, take_map, with_advice};

/// The least nesting of address blocks that the programs are loaded for. The verifier walks the loop over
/// nested blocks once for each level, so only this much room is left for the rules of a reload.
const MIN_DEPTH: u32 = 4;

// These are values of the kernel's `enum bpf_attach_type`.
const BPF_CGROUP_INET_INGRESS: u32 = 0;
const BPF_CGROUP_INET_EGRESS: u32 = 1;
const BPF_CGROUP_INET_SOCK_CREATE: u32 = 2;
const BPF_CGROUP_INET4_BIND: u32 = 8;
const BPF_CGROUP_INET6_BIND: u32 = 9;
const BPF_CGROUP_INET4_CONNECT: u32 = 10;
const BPF_CGROUP_INET6_CONNECT: u32 = 11;
const BPF_CGROUP_UDP4_SENDMSG: u32 = 14;
const BPF_CGROUP_UDP6_SENDMSG: u32 = 15;
const BPF_CGROUP_UDP4_RECVMSG: u32 = 19;
const BPF_CGROUP_UDP6_RECVMSG: u32 = 20;
const BPF_CGROUP_INET4_GETPEERNAME: u32 = 29;
const BPF_CGROUP_INET6_GETPEERNAME: u32 = 30;
const BPF_CGROUP_INET4_GETSOCKNAME: u32 = 31;
const BPF_CGROUP_INET6_GETSOCKNAME: u32 = 32;

/// Each program's name, with the hook that it is attached to.
const HOOKS: [(&str, u32); 15] = [
    ("ingress", BPF_CGROUP_INET_INGRESS),
    ("egress", BPF_CGROUP_INET_EGRESS),
    ("create", BPF_CGROUP_INET_SOCK_CREATE),
    ("bind4", BPF_CGROUP_INET4_BIND),
    ("bind6", BPF_CGROUP_INET6_BIND),
    ("connect4", BPF_CGROUP_INET4_CONNECT),
    ("connect6", BPF_CGROUP_INET6_CONNECT),
    ("sendmsg4", BPF_CGROUP_UDP4_SENDMSG),
    ("sendmsg6", BPF_CGROUP_UDP6_SENDMSG),
    ("recvmsg4", BPF_CGROUP_UDP4_RECVMSG),
    ("recvmsg6", BPF_CGROUP_UDP6_RECVMSG),
    ("getpeername4", BPF_CGROUP_INET4_GETPEERNAME),
    ("getpeername6", BPF_CGROUP_INET6_GETPEERNAME),
    ("getsockname4", BPF_CGROUP_INET4_GETSOCKNAME),
    ("getsockname6", BPF_CGROUP_INET6_GETSOCKNAME),
];

/// The maps of the attached programs. Dropping them does not detach the programs.
pub struct Programs {
    pub flows: Flows,
    pub events: Events,
    pub rules: Rules,
}

/// The map of the original destination of each connection or datagram that arrives at the gateway.
pub struct Flows(HashMap<MapData, Contact, Endpoint>);

impl Flows {
    /// Returns the original destination of what came to `gateway` from `peer`.
    pub fn target(
        &self,
        protocol: Protocol,
        gateway: SocketAddr,
        peer: SocketAddr,
    ) -> io::Result<SocketAddr> {
        let found = self.0.get(&layout::flow(protocol, peer, gateway.port()), 0).map_err(io::Error::other)?;
        Ok(layout::read_endpoint(&found).0)
    }
}

impl Programs {
    /// Loads the programs with the rules in `maps`, and attaches them. With `log_allowed`, what they allow is
    /// reported too, and is refused if it cannot be reported.
    pub fn attach(
        cgroup: BorrowedFd<'_>,
        maps: &Maps,
        gateway: &Sockets,
        log_allowed: bool,
    ) -> Result<Self, Error> {
        let depth = rules::depth(maps).max(MIN_DEPTH);
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .verifier_log_level(VerifierLogLevel::DISABLE)
            .override_global("dns_gateway", &ports::<1>([gateway.dns.local_addr()].into_iter()), true)
            .override_global(
                "tcp_gateway",
                &ports::<2>(gateway.tcp.iter().map(TcpListener::local_addr)),
                true,
            )
            .override_global(
                "udp_gateway",
                &ports::<{ 2 * SLOTS }>(gateway.udp.iter().map(UdpSocket::local_addr)),
                true,
            )
            .override_global("resolver", &RESOLVER.octets(), true)
            .override_global("names4", &NAME_BLOCKS.0.octets(), true)
            .override_global("names6", &((NAME_BLOCKS.1.to_bits() >> 64) as u64).to_be_bytes(), true)
            .override_global("depth", &depth, true)
            .override_global("log_allowed", &u32::from(log_allowed), true)
            .load(aya::include_bytes_aligned!("../bpf/direct.o"))
            .map_err(failed("create the eBPF maps"))?;

        let mut rules = Rules::open(&mut ebpf, depth)?;
        rules.write(maps).and_then(|()| rules.switch())?;

        for (name, hook) in HOOKS {
            let program = ebpf.program_mut(name).ok_or(ProgramError::UnexpectedProgramType);
            let program = program.and_then(load).map_err(failed(format!("load the eBPF program {name}")));
            aee_sys::attach_to_cgroup(program.map_err(with_advice)?, cgroup, hook).map_err(|error| {
                Error::Step {
                    step: format!("attach the eBPF program {name} to the sandbox's cgroup"),
                    reason: error.to_string(),
                }
            })?;
        }
        let events = Events::new(take_map(&mut ebpf, "events")?, take_map(&mut ebpf, "counters")?);
        Ok(Self { flows: Flows(take_map(&mut ebpf, "flows")?), events, rules })
    }
}

fn load(program: &mut Program) -> Result<BorrowedFd<'_>, ProgramError> {
    match program {
        Program::CgroupSkb(program) => program.load(),
        Program::CgroupSock(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }?;
    Ok(program.fd()?.as_fd())
}
