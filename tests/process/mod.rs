//! The command as a process: its start, limits, terminal and end, on each kind of host.

mod command;
mod command_rules;
mod endings;
mod faults;
mod hosts;
mod limits;
mod terminal;
