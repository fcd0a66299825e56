//! End-to-end tests of the built programs, on the real kernel and with real tools.
//!
//! A test that something is blocked runs the same action with and without the rule, judges
//! by the effect, and proves that the command ran.

#![cfg(test)]
#![cfg(target_os = "linux")]

mod access;
mod agents;
mod bench;
mod compiler;
mod everyday;
mod files;
mod gpu;
mod landlock_only;
mod layers;
mod manual;
mod network;
mod observing;
mod process;
mod programs;
mod support;
mod web;
