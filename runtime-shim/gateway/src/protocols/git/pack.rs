//! Lists the object IDs in a pack: that of each commit, tree and tag, and each that one of those names.
//!
//! The pack comes from a server that the policy allows, and is read from a file since a delta may build on any
//! earlier object. Blobs are passed over.

use std::collections::HashMap;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::rc::Rc;

use data_encoding::HEXLOWER_PERMISSIVE;
use flate2::bufread::ZlibDecoder;
use ring::digest::{Algorithm, Context};

const COMMIT: u8 = 1;
const TREE: u8 = 2;
const BLOB: u8 = 3;
const TAG: u8 = 4;
/// A delta whose base is given by its distance. The server is asked for no other kind.
const OFFSET_DELTA: u8 = 6;
const REFERENCE_DELTA: u8 = 7;
const MAX_OBJECT_BYTES: u64 = 64 << 20;
/// The objects that are kept as bases for later deltas are dropped once they have this many bytes.
const MAX_KEPT_BYTES: usize = 64 << 20;
/// Git makes no longer chain of deltas.
const MAX_CHAIN: usize = 4095;
/// The top bit of a byte says that a number goes on, or in a delta that bytes of the base are copied.
const TOP_BIT: u8 = 0x80;

type Content = Rc<[u8]>;

struct PackReader<R> {
    input: R,
    id_bytes: usize,
    /// The kind of each object but the blobs, by its offset.
    kinds: HashMap<u64, u8>,
    kept: HashMap<u64, Content>,
    kept_bytes: usize,
}

/// The head of an entry. The input stands at its compressed bytes.
enum Entry {
    Whole(u8),
    DeltaOn(u64),
    /// A server that uses this kind unasked has its objects go unlisted.
    DeltaOnId,
}

/// Calls `visit` with each ID, as bytes. `hash` is the repository's hash function.
pub fn list_ids(
    mut input: impl BufRead + Seek,
    hash: &'static Algorithm,
    mut visit: impl FnMut(&[u8]),
) -> io::Result<()> {
    let mut header = [[0; 4]; 3];
    input.read_exact(header.as_flattened_mut())?;
    let [[b'P', b'A', b'C', b'K'], _version, count] = header else { return Err(damaged()) };
    let id_bytes = hash.output_len();
    let mut pack = PackReader { input, id_bytes, kinds: HashMap::new(), kept: HashMap::new(), kept_bytes: 0 };
    for _ in 0..u32::from_be_bytes(count) {
        let Some((kind, content)) = pack.next_object()? else { continue };
        let name = match kind {
            COMMIT => "commit",
            TREE => "tree",
            _ => "tag",
        };
        let mut id = Context::new(hash);
        id.update(format!("{name} {}\0", content.len()).as_bytes());
        id.update(&content);
        visit(id.finish().as_ref());
        match kind {
            TREE => ids_in_tree(&content, id_bytes, &mut visit),
            _ => ids_in_headers(&content, &mut visit),
        }
    }
    Ok(())
}

impl<R: BufRead + Seek> PackReader<R> {
    /// Reads one entry, and returns its kind and content unless it is passed over.
    fn next_object(&mut self) -> io::Result<Option<(u8, Content)>> {
        let offset = self.input.stream_position()?;
        let (kind, content) = match self.entry(offset)? {
            Entry::Whole(kind) if kind != BLOB => (kind, self.inflate()?),
            Entry::DeltaOn(base) if let Some(&kind) = self.kinds.get(&base) => {
                let delta = self.inflate()?;
                (kind, apply_delta(&self.content_at(base)?, &delta).ok_or_else(damaged)?)
            }
            _ => return io::copy(&mut ZlibDecoder::new(&mut self.input), &mut io::sink()).map(|_| None),
        };
        self.kinds.insert(offset, kind);
        Ok(Some((kind, self.keep(offset, content))))
    }

    /// Returns an earlier object, and leaves the input where it was.
    fn content_at(&mut self, wanted: u64) -> io::Result<Content> {
        if let Some(content) = self.kept.get(&wanted) {
            return Ok(Rc::clone(content));
        }
        let resume = self.input.stream_position()?;
        let mut chain = Vec::new();
        let mut offset = wanted;
        let mut content = loop {
            if let Some(content) = self.kept.get(&offset) {
                break content.to_vec();
            }
            self.input.seek(SeekFrom::Start(offset))?;
            match self.entry(offset)? {
                Entry::Whole(_) => break self.inflate()?,
                Entry::DeltaOn(base) if chain.len() < MAX_CHAIN => {
                    chain.push(self.input.stream_position()?);
                    offset = base;
                }
                _ => return Err(damaged()),
            }
        };
        for delta in chain.into_iter().rev() {
            self.input.seek(SeekFrom::Start(delta))?;
            content = apply_delta(&content, &self.inflate()?).ok_or_else(damaged)?;
        }
        self.input.seek(SeekFrom::Start(resume))?;
        Ok(self.keep(wanted, content))
    }

    fn keep(&mut self, offset: u64, content: Vec<u8>) -> Content {
        self.kept_bytes += content.len();
        if self.kept_bytes > MAX_KEPT_BYTES {
            self.kept.clear();
            self.kept_bytes = content.len();
        }
        Rc::clone(self.kept.entry(offset).or_insert(content.into()))
    }

    /// Reads the head of the entry at `offset`, where the input stands.
    fn entry(&mut self, offset: u64) -> io::Result<Entry> {
        let mut byte = self.byte()?;
        let kind = (byte & !TOP_BIT) >> 4;
        // The rest of the head is the object's size, which its compressed bytes also tell.
        while byte & TOP_BIT != 0 {
            byte = self.byte()?;
        }
        match kind {
            COMMIT | TREE | BLOB | TAG => Ok(Entry::Whole(kind)),
            REFERENCE_DELTA => self.input.read_exact(&mut vec![0; self.id_bytes]).map(|()| Entry::DeltaOnId),
            OFFSET_DELTA => {
                byte = self.byte()?;
                let mut distance = u64::from(byte & !TOP_BIT);
                while byte & TOP_BIT != 0 && distance <= offset {
                    byte = self.byte()?;
                    distance = (distance + 1) << 7 | u64::from(byte & !TOP_BIT);
                }
                offset.checked_sub(distance).filter(|_| distance > 0).map(Entry::DeltaOn).ok_or_else(damaged)
            }
            _ => Err(damaged()),
        }
    }

    fn byte(&mut self) -> io::Result<u8> {
        let mut byte = 0;
        self.input.read_exact(std::slice::from_mut(&mut byte)).map(|()| byte)
    }

    fn inflate(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let length = ZlibDecoder::new(&mut self.input).take(MAX_OBJECT_BYTES).read_to_end(&mut bytes)?;
        if (length as u64) < MAX_OBJECT_BYTES { Ok(bytes) } else { Err(damaged()) }
    }
}

/// A delta has two sizes, and then orders that each copy a part of the base or insert bytes.
fn apply_delta(base: &[u8], mut delta: &[u8]) -> Option<Vec<u8>> {
    /// A copy whose length is given as zero has this many bytes.
    const LONGEST_COPY: usize = 0x10000;
    for _size in 0..2 {
        while delta.split_off_first()? & TOP_BIT != 0 {}
    }
    let mut result = Vec::new();
    while let Some(&order) = delta.split_off_first() {
        if order & TOP_BIT == 0 {
            result.extend(delta.split_off(..usize::from(order))?);
            continue;
        }
        // The order has a bit for each byte of the start and of the length that is not zero.
        let mut number = |bits: std::ops::Range<u8>| {
            let mut present = bits.enumerate().filter(|(_, bit)| order >> bit & 1 != 0);
            present.try_fold(0, |number, (place, _)| {
                Some(number | usize::from(*delta.split_off_first()?) << (8 * place))
            })
        };
        let (start, length) = (number(0..4)?, number(4..7)?);
        result.extend(base.get(start..)?.get(..if length == 0 { LONGEST_COPY } else { length })?);
        if result.len() as u64 > MAX_OBJECT_BYTES {
            return None;
        }
    }
    Some(result)
}

/// Each entry of a tree is a mode, a name, a NUL and an ID.
fn ids_in_tree(mut tree: &[u8], id_bytes: usize, visit: &mut impl FnMut(&[u8])) {
    while let Some((id, rest)) =
        memchr::memchr(0, tree).and_then(|end| tree.get(end + 1..)?.split_at_checked(id_bytes))
    {
        visit(id);
        tree = rest;
    }
}

/// A commit or a tag starts with the lines that name other objects.
fn ids_in_headers(text: &[u8], visit: &mut impl FnMut(&[u8])) {
    let named = text.split(|byte| *byte == b'\n').map_while(|line| {
        ["tree ", "parent ", "object "].into_iter().find_map(|header| line.strip_prefix(header.as_bytes()))
    });
    for id in named.filter_map(|digits| HEXLOWER_PERMISSIVE.decode(digits).ok()) {
        visit(&id);
    }
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its pack is damaged, or has an object that is too large")
}
