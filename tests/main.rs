//! End-to-end tests of the built programs, on the real kernel and with real tools.
//!
//! A test that something is blocked runs the same action with and without the rule, judges
//! by the effect, and proves that the command ran.

#![cfg(test)]
#![cfg(target_os = "linux")]

mod access;
mod audit;
mod bench;
mod compiler;
mod contained;
mod controls;
mod cost;
mod direct;
mod direct_agreement;
mod endings;
mod everyday;
mod export;
mod faults;
mod files;
mod git;
mod gpu;
mod hosts;
mod import;
mod kernel_agreement;
mod layers;
mod learn;
mod limits;
mod links;
mod loopback;
mod manual;
mod mcp;
mod meaning;
mod network;
#[expect(clippy::duplicate_mod, reason = "the same tests, in the other mode")]
#[path = "network.rs"]
mod network_direct;
mod private_files;
mod process;
mod protect;
mod review;
mod speed;
mod steering;
mod stored;
mod support;
mod terminal;
mod tooling;
mod tools;
mod trace;
mod verify;
mod web;
