//! Each target on its seeds, and on seeded changes to them.

#![cfg(test)]

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

#[derive(Clone, Debug)]
enum Change {
    Set(Index, u8),
    Remove(Index, Index),
    Repeat(Index, Index),
}

fn changed(seed: &[u8], changes: Vec<Change>) -> Vec<u8> {
    let mut bytes = seed.to_vec();
    for change in changes {
        let piece = |at: Index, length: Index| {
            let start = at.index(bytes.len() + 1);
            start..bytes.len().min(start + length.index(24))
        };
        match change {
            Change::Set(at, byte) => {
                let at = at.index(bytes.len() + 1);
                bytes.splice(at..bytes.len().min(at + 1), [byte]);
            }
            Change::Remove(at, length) => drop(bytes.drain(piece(at, length))),
            Change::Repeat(at, length) => {
                let piece = piece(at, length);
                let twice = bytes[piece.clone()].repeat(2);
                bytes.splice(piece, twice);
            }
        }
    }
    bytes
}

#[test]
fn no_small_change_to_a_seed_breaks_a_parser() {
    for (name, check) in aee_fuzz::TARGETS {
        let folder = std::fs::read_dir(format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let mut seeds: Vec<_> = folder.map(|seed| std::fs::read(seed.unwrap().path()).unwrap()).collect();
        seeds.sort();
        seeds.iter().for_each(|seed| check(seed));
        let change = prop_oneof![
            any::<(Index, u8)>().prop_map(|(at, byte)| Change::Set(at, byte)),
            any::<(Index, Index)>().prop_map(|(at, length)| Change::Remove(at, length)),
            any::<(Index, Index)>().prop_map(|(at, length)| Change::Repeat(at, length)),
        ];
        let inputs = (any::<Index>(), prop::collection::vec(change, 1..4));
        let config = Config {
            cases: 200,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let outcome = TestRunner::new(config).run(&inputs, |(seed, changes)| {
            check(&changed(&seeds[seed.index(seeds.len())], changes));
            Ok(())
        });
        assert!(outcome.is_ok(), "{name}: {outcome:?}");
    }
}
