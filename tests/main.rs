//! End-to-end tests of the built programs, on the real kernel and with real tools.
//!
//! A test that something is blocked runs the same action with and without the rule, judges
//! by the effect, and proves that the command ran.

#![cfg(test)]

mod compiler;
mod controls;
mod files;
mod git;
mod hosts;
mod kernel_agreement;
mod links;
mod network;
mod process;
mod protect;
mod support;
mod terminal;
mod tools;
mod watching;
