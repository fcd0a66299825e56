//! Writes the compiled rules into the kernel's longest-prefix-match tries.
//!
//! Each trie has two banks of entries. New rules go into the bank that is not in force, and one store then
//! switches banks, so that no packet meets a mixture.

use aee_plan::{Maps, Mark, Ports, Protocol};
use aya::maps::lpm_trie::Key;
use aya::maps::{Array, LpmTrie, MapData};
use aya::{Ebpf, Pod};
use ipnet::IpNet;

use crate::{Error, failed, layout, take_map};

/// The class of the `listen` ports, which is `LISTENING` in `../bpf/maps.h`.
const LISTENING_CLASS: u32 = 0x7fff_ffff;
/// A class has its bank in the top bit.
const BANK_SHIFT: u32 = 31;
/// The key of an address block starts with its bank, as a `u32`.
const BANK_KEY_BITS: u32 = u32::BITS;

/// The maps that hold the rules.
pub struct Rules {
    blocks4: BankedTrie<[u8; 8], [u8; 8]>,
    blocks6: BankedTrie<[u8; 20], [u8; 8]>,
    ports: BankedTrie<[u8; 8], u8>,
    switch: Array<MapData, u32>,
    /// The generation of the rules that are written next. Its lowest bit is their bank.
    generation: u32,
    /// The most nested blocks around one address that the programs look at.
    depth: u32,
}

/// A trie, with the keys that each of its two banks holds.
struct BankedTrie<K: Pod, V: Pod>(LpmTrie<MapData, K, V>, [Vec<Key<K>>; 2]);

impl<K: Pod, V: Pod> BankedTrie<K, V> {
    /// Replaces a bank's entries. The old ones are removed only at this point, long after any program has
    /// read them.
    fn fill(&mut self, bank: u32, mut entries: impl Iterator<Item = (u32, K, V)>) -> Result<(), Error> {
        let Self(trie, [even, odd]) = self;
        let keys = if bank == 0 { even } else { odd };
        while let Some(key) = keys.last() {
            trie.remove(key).map_err(failed("empty the eBPF maps"))?;
            keys.pop();
        }
        let add = |(length, key, value)| {
            trie.insert(&Key::new(length, key), value, 0).map(|()| keys.push(Key::new(length, key)))
        };
        entries.try_for_each(add).map_err(failed("fill the eBPF maps"))
    }
}

impl Rules {
    pub(crate) fn open(ebpf: &mut Ebpf, depth: u32) -> Result<Self, Error> {
        Ok(Self {
            blocks4: BankedTrie(take_map(ebpf, "blocks4")?, Default::default()),
            blocks6: BankedTrie(take_map(ebpf, "blocks6")?, Default::default()),
            ports: BankedTrie(take_map(ebpf, "ports")?, Default::default()),
            switch: take_map(ebpf, "reloads")?,
            generation: 0,
            depth,
        })
    }

    /// Writes `maps` into the bank that is not in force. No verdict changes until `switch`.
    pub fn write(&mut self, maps: &Maps) -> Result<(), Error> {
        if depth(maps) > self.depth {
            let reason = format!("more than {} address blocks lie inside one another", self.depth);
            return Err(Error::Step { step: "take these rules without a restart".to_owned(), reason });
        }
        let bank = self.generation & 1;
        let [ipv4, ipv6] = nested_blocks(maps);
        let entry = |block: &NestedBlock| {
            layout::block(bank << BANK_SHIFT | block.class, block.length, block.depth > 1)
        };
        let key_bits = |block: &NestedBlock| BANK_KEY_BITS + u32::from(block.length);
        let v4 = maps.ipv4.keys().zip(&ipv4).map(|(key, block)| {
            (key_bits(block), layout::join(&[&bank.to_ne_bytes(), &key.addr().octets()]), entry(block))
        });
        let v6 = maps.ipv6.keys().zip(&ipv6).map(|(key, block)| {
            (key_bits(block), layout::join(&[&bank.to_ne_bytes(), &key.addr().octets()]), entry(block))
        });
        let spans = (0..).zip(&maps.classes).flat_map(|(class, spans)| {
            spans.iter().map(move |span| {
                (class, span.protocol, span.ports, span.marks.iter().fold(0, |all, mark| all | *mark as u8))
            })
        });
        let listening = maps
            .listen
            .iter()
            .map(|port| (LISTENING_CLASS, Protocol::Tcp, Ports(*port, *port), Mark::Allow as u8));
        let marked = spans.chain(listening).flat_map(|(class, protocol, ports, marks)| {
            layout::port_keys(bank << BANK_SHIFT | class, protocol, ports)
                .map(move |(length, key)| (length, key, marks))
        });
        self.blocks4.fill(bank, v4)?;
        self.blocks6.fill(bank, v6)?;
        self.ports.fill(bank, marked)
    }

    /// Puts in force what was last written.
    pub fn switch(&mut self) -> Result<(), Error> {
        self.switch.set(0, self.generation, 0).map_err(failed("switch the eBPF maps"))?;
        self.generation += 1;
        Ok(())
    }
}

/// Returns the most blocks that contain any one address.
pub(crate) fn depth(maps: &Maps) -> u32 {
    nested_blocks(maps).iter().flatten().map(|block| block.depth).max().unwrap_or(1)
}

fn nested_blocks(maps: &Maps) -> [Vec<NestedBlock>; 2] {
    [
        nest(maps.ipv4.iter().map(|(block, class)| ((*block).into(), *class))),
        nest(maps.ipv6.iter().map(|(block, class)| ((*block).into(), *class))),
    ]
}

struct NestedBlock {
    class: u32,
    length: u8,
    /// How many blocks contain this one, itself included.
    depth: u32,
}

/// Finds the depth of each block. `blocks` must be sorted, so that each comes after those that contain it.
fn nest(blocks: impl Iterator<Item = (IpNet, u32)>) -> Vec<NestedBlock> {
    let mut open: Vec<IpNet> = Vec::new();
    let place = |(block, class): (IpNet, u32)| {
        while open.pop_if(|outer| !outer.contains(&block)).is_some() {}
        open.push(block);
        NestedBlock { class, length: block.prefix_len(), depth: open.len() as u32 }
    };
    blocks.map(place).collect()
}
