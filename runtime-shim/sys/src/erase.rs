//! Keeps secrets out of the memory that a forked child inherits.
//!
//! Init is forked from the supervisor and executes no program, so it would otherwise keep the supervisor's
//! freed blocks, old stack frames and environment.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_char;
use std::sync::atomic::{AtomicBool, Ordering};

/// Larger blocks are not erased. This is more than any secret, and than any file that is searched for one.
const MAX_ERASED_BYTES: usize = 2 << 20;
const ERASED_STACK_BYTES: usize = 96 << 10;

static ERASES: AtomicBool = AtomicBool::new(false);

fn is_erased(layout: Layout) -> bool {
    ERASES.load(Ordering::Relaxed) && layout.size() <= MAX_ERASED_BYTES
}

/// The system's allocator, which on request overwrites each block as it is freed.
pub struct ErasingAllocator;

impl ErasingAllocator {
    /// Turns the erasing of freed blocks on or off, for the whole process.
    pub fn erase_freed_memory(on: bool) {
        ERASES.store(on, Ordering::Relaxed);
    }

    /// Overwrites the part of the stack that the caller's earlier calls have used.
    #[inline(never)]
    pub fn erase_stack() {
        std::hint::black_box(&mut [0u8; ERASED_STACK_BYTES]);
    }
}

// SAFETY: each block comes from the system's allocator and goes back to it, with the same layout.
unsafe impl GlobalAlloc for ErasingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if is_erased(layout) {
            // SAFETY: the block has this size, and is still ours.
            unsafe { block.write_bytes(0, layout.size()) };
            // Otherwise the compiler would leave out a write to memory that is about to be freed.
            std::hint::black_box(block);
        }
        // SAFETY: the block came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if !is_erased(layout) {
            // SAFETY: the block came from `System`, with this layout.
            return unsafe { System.realloc(block, layout, size) };
        }
        let Ok(resized) = Layout::from_size_align(size, layout.align()) else { return std::ptr::null_mut() };
        // SAFETY: the caller promises that the size is not zero.
        let moved = unsafe { System.alloc(resized) };
        if !moved.is_null() {
            // SAFETY: the new block cannot overlap the old one, which is still allocated, and each has at
            // least this many bytes.
            unsafe { moved.copy_from_nonoverlapping(block, size.min(layout.size())) };
            // SAFETY: the caller gives up the old block.
            unsafe { self.dealloc(block, layout) };
        }
        moved
    }
}

/// Overwrites every environment variable in place, so that `/proc/PID/environ` is blank too. No other thread
/// may be running.
pub fn erase_environment() {
    unsafe extern "C" {
        static mut environ: *mut *mut c_char;
    }
    // SAFETY: no other thread uses the environment.
    let mut entry = unsafe { environ };
    while !entry.is_null() {
        // SAFETY: the list ends in a null pointer, at which the loop returns, so `entry` is still inside it.
        let text = unsafe { entry.read() };
        if text.is_null() {
            return;
        }
        // SAFETY: each entry ends in NUL.
        let length = unsafe { libc::strlen(text) };
        // SAFETY: the kernel put the text on our stack, and nothing borrows it.
        unsafe { text.write_bytes(0, length) };
        entry = entry.wrapping_add(1);
    }
}
