//! Asks Linux for huge pages for large buffers, as NumPy does.
//!
//! A round makes several buffers of the model's size. With small pages, their page faults take more
//! time than the work that fills them.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

/// From this size on, glibc maps each buffer anew. It reuses the pages of smaller ones.
const LARGE: usize = 32 << 20;

#[global_allocator]
static ALLOCATOR: HugePages = HugePages;

struct HugePages;

/// The advice covers whole pages, so that the buffer stays one mapping and can grow without a copy.
fn advised(buffer: *mut u8, size: usize) -> *mut u8 {
    if size >= LARGE && !buffer.is_null() {
        // SAFETY: this advice changes no memory's contents. If it is refused, the pages stay small.
        unsafe {
            let before = buffer.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            libc::madvise(buffer.wrapping_sub(before).cast(), before + size, libc::MADV_HUGEPAGE);
        }
    }
    buffer
}

// SAFETY: each method gives what the system's allocator does.
unsafe impl GlobalAlloc for HugePages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's duties are the same for both.
        advised(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        advised(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, buffer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above, and the buffer is the system's.
        advised(unsafe { System.realloc(buffer, layout, size) }, size)
    }

    unsafe fn dealloc(&self, buffer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(buffer, layout) }
    }
}
