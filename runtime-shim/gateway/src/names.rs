//! The made-up addresses that stand for names inside the sandbox.
//!
//! An address grants nothing: each connection is decided by its name and port.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use aee_plan::NAME_BLOCKS;

const V4: u32 = NAME_BLOCKS.0.to_bits();
const V6: u128 = NAME_BLOCKS.1.to_bits();
/// This many slots can be pinned, and about as many remain for names that were only looked up.
const SLOTS: usize = 32_768;

/// Maps names to made-up addresses and back. When it is full, an unpinned name loses its address.
#[derive(Default)]
pub struct NameTable {
    slots: Vec<Slot>,
    by_name: HashMap<String, usize>,
    /// The slot that was reused last. The search for the next one starts behind it.
    clock_hand: usize,
    pinned_count: usize,
}

struct Slot {
    name: String,
    /// A connection to the name was allowed, so a flood of other names must not take its address.
    is_pinned: bool,
}

impl NameTable {
    /// Returns the addresses of `name`, and assigns them if it has none.
    pub fn addresses(&mut self, name: &str) -> (Ipv4Addr, Ipv6Addr) {
        let slot = self.by_name.get(name).copied().unwrap_or_else(|| self.assign(name)) as u32 + 1;
        ((V4 + slot).into(), (V6 + u128::from(slot)).into())
    }

    fn assign(&mut self, name: &str) -> usize {
        let new = Slot { name: name.to_owned(), is_pinned: false };
        let index = if self.slots.len() < 2 * SLOTS - 2 {
            self.slots.push(new);
            self.slots.len() - 1
        } else {
            // At most half of the slots are pinned, so this soon finds one that is not.
            loop {
                self.clock_hand = (self.clock_hand + 1) % self.slots.len();
                if let Some(slot) = self.slots.get_mut(self.clock_hand).filter(|slot| !slot.is_pinned) {
                    self.by_name.remove(&std::mem::replace(slot, new).name);
                    break self.clock_hand;
                }
            }
        };
        self.by_name.insert(name.to_owned(), index);
        index
    }

    pub fn name(&self, address: IpAddr) -> Option<String> {
        let offset = match address.to_canonical() {
            IpAddr::V4(address) => address.to_bits().checked_sub(V4 + 1)?.into(),
            IpAddr::V6(address) => address.to_bits().checked_sub(V6 + 1)?,
        };
        self.slots.get(usize::try_from(offset).ok()?).map(|slot| slot.name.clone())
    }

    /// Keeps the name's addresses from being reused, unless too many names are pinned already.
    pub fn pin(&mut self, name: &str) {
        let slot = self.by_name.get(name).and_then(|index| self.slots.get_mut(*index));
        if let Some(slot) = slot.filter(|slot| !slot.is_pinned && self.pinned_count < SLOTS) {
            slot.is_pinned = true;
            self.pinned_count += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_stays_bounded_and_leaves_used_names_their_addresses() {
        let mut names = NameTable::default();
        let (used, used_v6) = names.addresses("used.test");
        let (idle, _) = names.addresses("idle.test");
        names.pin("used.test");
        for n in 0..5 * SLOTS {
            let name = format!("n{n}.test");
            let (address, _) = names.addresses(&name);
            assert_eq!(address.octets()[..2], NAME_BLOCKS.0.octets()[..2]);
            assert_eq!(names.name(address.into()), Some(name));
        }
        assert!(names.by_name.len() < 2 * SLOTS);
        assert_eq!(names.name(used.into()).as_deref(), Some("used.test"));
        assert_eq!(names.name(used_v6.into()).as_deref(), Some("used.test"));
        assert_ne!(names.name(idle.into()).as_deref(), Some("idle.test"));
    }
}
