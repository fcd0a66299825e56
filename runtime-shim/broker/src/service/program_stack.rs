//! Rebuilds the stack that a program starts with, so that a redirected `execve` does not show.
//!
//! That stack holds `argc`, the pointers to the arguments and to the environment, and the auxiliary vector.
//! The strings lie above those.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use rustix::io::Errno;

use crate::memory::Memory;

/// The entry of the auxiliary vector that points at the name which was given to `execve`.
const AT_EXECFN: u64 = 31;
const AT_NULL: u64 = 0;
/// The ABI demands this alignment of a program's first stack pointer.
const STACK_ALIGNMENT: u64 = 16;
const CHUNK_BYTES: usize = 16 << 10;
/// This is more than the kernel allows for arguments and environment.
const MAX_BYTES: usize = 16 << 20;

/// Builds a new start for the stack at `pointer`, to be put below it, in which `AT_EXECFN` is `name`. Returns
/// its address and its bytes.
///
/// If there are `words`, they and `name` replace the first argument, as the kernel does for a script.
pub fn rebuilt(
    memory: &Memory,
    pointer: u64,
    name: &OsStr,
    words: &[OsString],
) -> Result<(u64, Vec<u8>), Errno> {
    let old = read_to_the_top(memory, pointer);
    let mut vector = old.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).skip(1);
    let mut pointers = || Vec::from_iter(vector.by_ref().take_while(|word| *word != 0));
    let mut arguments = pointers();
    let environment = pointers();
    let auxiliary: Vec<_> =
        std::iter::from_fn(|| Some([vector.next().filter(|kind| *kind != AT_NULL)?, vector.next()?]))
            .collect();

    let string_at = |address: &u64| {
        let rest = old.get(address.checked_sub(pointer)? as usize..)?;
        rest.split(|byte| *byte == 0).next()
    };
    // Programs that set their title write over their arguments, and count on those lying side by side.
    let mut strings = vec![name.as_bytes()];
    if !words.is_empty() {
        strings.extend(words.iter().map(|word| word.as_bytes()).chain([name.as_bytes()]));
        strings
            .extend(arguments.iter().skip(1).map(string_at).collect::<Option<Vec<_>>>().ok_or(Errno::FAULT)?);
        arguments.clear();
    }
    let text = [strings.join(&0), vec![0]].concat();
    let text_address = pointer.checked_sub(text.len() as u64).ok_or(Errno::FAULT)?;
    let starts = strings
        .iter()
        .scan(text_address, |next, string| Some(std::mem::replace(next, *next + string.len() as u64 + 1)));
    arguments.extend(starts.skip(1));

    let mut vector = [&[arguments.len() as u64], &arguments[..], &[0], &environment, &[0]].concat();
    for [kind, value] in auxiliary.into_iter().chain([[AT_NULL, 0]]) {
        vector.extend([kind, if kind == AT_EXECFN { text_address } else { value }]);
    }
    let mut bytes: Vec<_> = vector.into_iter().flat_map(u64::to_ne_bytes).collect();
    let bottom = text_address.checked_sub(bytes.len() as u64).ok_or(Errno::FAULT)? & !(STACK_ALIGNMENT - 1);
    bytes.resize((text_address - bottom) as usize, 0);
    Ok((bottom, [bytes, text].concat()))
}

fn read_to_the_top(memory: &Memory, pointer: u64) -> Vec<u8> {
    let mut all = Vec::new();
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        let length = memory.read_some(pointer + all.len() as u64, &mut chunk).unwrap_or(0);
        all.extend(chunk.iter().take(length));
        if length < CHUNK_BYTES || all.len() >= MAX_BYTES {
            return all;
        }
    }
}
