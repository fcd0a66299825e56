//! Filters the tables of sockets in /proc/net down to the sandbox's own, at the addresses that it knows them
//! by.
//!
//! Tools such as `lsof` and `ss` read these to find the process that holds a port.

use std::collections::HashSet;
use std::ffi::OsStr;

use super::accepted::ListenerAddresses;
use super::inode_column;

/// Keeps the heading, and the lines of the sockets whose inodes are in `own`.
pub fn filter_table(table: &OsStr, text: &str, own: &HashSet<u64>, listeners: &ListenerAddresses) -> String {
    let own_line = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let inode = words
            .get(inode_column(table)?)
            .filter(|word| word.parse().is_ok_and(|inode| own.contains(&inode)))?;
        Some(match table.to_str()? {
            "unix" => with_shown_name(line, inode, listeners).unwrap_or_else(|| line.to_owned()),
            // The second and third words are the two ends.
            "tcp" | "tcp6" => words.iter().skip(1).take(2).fold(line.to_owned(), |line, end| {
                with_shown_port(end, listeners).map(|shown| line.replacen(end, &shown, 1)).unwrap_or(line)
            }),
            _ => line.to_owned(),
        })
    };
    let mut lines = text.lines();
    lines
        .next()
        .map(str::to_owned)
        .into_iter()
        .chain(lines.filter_map(own_line))
        .map(|line| line + "\n")
        .collect()
}

fn with_shown_port(end: &str, listeners: &ListenerAddresses) -> Option<String> {
    let (address, port) = end.split_once(':')?;
    Some(format!("{address}:{:04X}", listeners.shown_port(u16::from_str_radix(port, 16).ok()?)?))
}

fn with_shown_name(line: &str, inode: &str, listeners: &ListenerAddresses) -> Option<String> {
    let (start, real) = line.split_once(&format!(" {inode} "))?;
    Some(format!("{start} {inode} {}", listeners.shown_name(real.as_bytes())?))
}
