//! Puts the programs and the compiled rules in the kernel.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use aee_plan::{Maps, NAME_BLOCKS, Protocol, RESOLVER};
use aya::maps::lpm_trie::Key;
use aya::maps::{HashMap, LpmTrie, Map, MapData, MapError};
use aya::programs::{Program, ProgramError};
use aya::{Ebpf, EbpfLoader, Pod, VerifierLogLevel};
use ipnet::IpNet;

use crate::layout::{self, Contact, Endpoint};
use crate::sockets::ports;
use crate::{Error, Events, SLOTS, Sockets, failed};

/// Each program, with the kernel's number for its hook.
const HOOKS: [(&str, u32); 15] = [
    ("ingress", 0),
    ("egress", 1),
    ("create", 2),
    ("bind4", 8),
    ("bind6", 9),
    ("connect4", 10),
    ("connect6", 11),
    ("sendmsg4", 14),
    ("sendmsg6", 15),
    ("recvmsg4", 19),
    ("recvmsg6", 20),
    ("getpeername4", 29),
    ("getpeername6", 30),
    ("getsockname4", 31),
    ("getsockname6", 32),
];

pub struct Programs {
    pub flows: Flows,
    pub events: Events,
}

/// Where each connection or datagram that arrives at the gateway was going.
pub struct Flows(HashMap<MapData, Contact, Endpoint>);

impl Flows {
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
    /// With `log_allowed`, what passes is reported too, and is refused if it cannot be.
    pub fn attach(
        cgroup: BorrowedFd<'_>,
        maps: &Maps,
        gateway: &Sockets,
        log_allowed: bool,
    ) -> Result<Self, Error> {
        let ipv4 = nest(maps.ipv4.iter().map(|(block, class)| ((*block).into(), *class)));
        let ipv6 = nest(maps.ipv6.iter().map(|(block, class)| ((*block).into(), *class)));
        let depth = ipv4.iter().chain(&ipv6).map(|block| block.depth).max().unwrap_or(1);
        let spans =
            (0..).zip(&maps.classes).flat_map(|(class, spans)| spans.iter().map(move |span| (class, span)));
        let marked = spans.flat_map(|(class, span)| {
            let marks = span.marks.iter().fold(0, |all, mark| all | *mark as u8);
            layout::port_keys(class, span.protocol, span.ports).map(move |(length, key)| (length, key, marks))
        });
        let marked: Vec<_> = marked.collect();

        let room = |entries: usize| entries.max(1) as u32;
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
            .map_max_entries("blocks4", room(ipv4.len()))
            .map_max_entries("blocks6", room(ipv6.len()))
            .map_max_entries("ports", room(marked.len()))
            .map_max_entries("listening", room(maps.listen.len()))
            .load(aya::include_bytes_aligned!("../bpf/direct.o"))
            .map_err(failed("create the eBPF maps"))?;

        let entry = |block: &Nested| layout::block(block.class, block.length, block.depth > 1);
        let v4 = maps
            .ipv4
            .keys()
            .zip(&ipv4)
            .map(|(key, block)| (block.length.into(), key.addr().octets(), entry(block)));
        let v6 = maps
            .ipv6
            .keys()
            .zip(&ipv6)
            .map(|(key, block)| (block.length.into(), key.addr().octets(), entry(block)));
        // Each map stays open until the programs that use it are loaded.
        let _tries = (
            fill(&mut ebpf, "blocks4", v4)?,
            fill(&mut ebpf, "blocks6", v6)?,
            fill(&mut ebpf, "ports", marked.into_iter())?,
        );
        let mut listening: HashMap<_, u16, u8> = take(&mut ebpf, "listening")?;
        maps.listen
            .iter()
            .try_for_each(|port| listening.insert(port.to_be(), 1, 0))
            .map_err(failed("fill the eBPF maps"))?;

        for (name, hook) in HOOKS {
            let program = ebpf.program_mut(name).ok_or(ProgramError::UnexpectedProgramType);
            let program = program.and_then(load).map_err(failed(format!("load the eBPF program {name}")))?;
            aee_sys::attach_to_cgroup(program, cgroup, hook).map_err(|error| Error::Step {
                step: format!("attach the eBPF program {name} to the sandbox's cgroup"),
                reason: error.to_string(),
            })?;
        }
        let events = Events::new(take(&mut ebpf, "events")?, take(&mut ebpf, "counters")?);
        Ok(Self { flows: Flows(take(&mut ebpf, "flows")?), events })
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

struct Nested {
    class: u32,
    length: u8,
    /// How many blocks hold this one, itself included.
    depth: u32,
}

/// `blocks` is in order, so each comes after those that hold it.
fn nest(blocks: impl Iterator<Item = (IpNet, u32)>) -> Vec<Nested> {
    let mut open: Vec<IpNet> = Vec::new();
    let place = |(block, class): (IpNet, u32)| {
        while open.pop_if(|outer| !outer.contains(&block)).is_some() {}
        open.push(block);
        Nested { class, length: block.prefix_len(), depth: open.len() as u32 }
    };
    blocks.map(place).collect()
}

fn take<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T, Error> {
    let map = ebpf.take_map(name).ok_or(MapError::KeyNotFound);
    map.and_then(T::try_from).map_err(failed(format!("open the eBPF map {name}")))
}

fn fill<K: Pod, V: Pod>(
    ebpf: &mut Ebpf,
    name: &str,
    mut entries: impl Iterator<Item = (u32, K, V)>,
) -> Result<LpmTrie<MapData, K, V>, Error> {
    let mut trie: LpmTrie<_, K, V> = take(ebpf, name)?;
    entries
        .try_for_each(|(length, key, value)| trie.insert(&Key::new(length, key), value, 0))
        .map_err(failed("fill the eBPF maps"))?;
    Ok(trie)
}
