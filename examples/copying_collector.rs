//! A copying collector for pairs, on MBlocks. It uses Cheney's algorithm.
//!
//! Objects are made in a list of MBlocks. A collection copies the live ones to a new list and drops the old one,
//! whose MBlocks wait on the free list for the next cycle. So a steady program takes no more pages.

use std::mem;

use megablock::HeapError;
use megablock::mblock::{MBLOCK_SIZE, MBlockAllocator, MBlockRun};

const PAIRS_IN_AN_MBLOCK: usize = MBLOCK_SIZE / size_of::<Pair>();
const LEAST_MBLOCKS: usize = 4;

/// A number if its lowest bit is set, and otherwise the address of a pair.
#[derive(Clone, Copy, PartialEq)]
struct Value(*mut Pair);

type Pair = [Value; 2];

impl Value {
    /// In a pair's first field, this says that the second has the pair's new address.
    const MOVED: Self = Self(std::ptr::null_mut());

    fn number(number: usize) -> Self {
        Self(std::ptr::without_provenance_mut(number << 1 | 1))
    }

    fn as_number(self) -> Option<usize> {
        (self.0.addr() & 1 == 1).then_some(self.0.addr() >> 1)
    }
}

/// Pairs in the order of their making.
#[derive(Default)]
struct Space {
    mblocks: Vec<MBlockRun>,
    len: usize,
}

impl Space {
    fn at(&self, index: usize) -> *mut Pair {
        self.mblocks[index / PAIRS_IN_AN_MBLOCK]
            .as_ptr()
            .cast::<Pair>()
            .wrapping_add(index % PAIRS_IN_AN_MBLOCK)
    }

    fn push(&mut self, allocator: &MBlockAllocator, pair: Pair) -> Result<Value, HeapError> {
        if self.len == self.mblocks.len() * PAIRS_IN_AN_MBLOCK {
            self.mblocks.push(allocator.allocate(1)?);
        }
        let place = self.at(self.len);
        self.len += 1;
        // SAFETY: the place lies in one of this space's MBlocks, and is aligned.
        unsafe { place.write(pair) };
        Ok(Value(place))
    }

    /// Copies a pair here, unless that has been done.
    ///
    /// # Safety
    ///
    /// The value is a number, or a pair of another space that still exists.
    unsafe fn evacuate(&mut self, allocator: &MBlockAllocator, value: Value) -> Result<Value, HeapError> {
        if value.as_number().is_some() {
            return Ok(value);
        }
        // SAFETY: the caller's promise.
        let pair = unsafe { &mut *value.0 };
        if pair[0] != Value::MOVED {
            *pair = [Value::MOVED, self.push(allocator, *pair)?];
        }
        Ok(pair[1])
    }
}

/// A stack machine. The stack has all of the roots, so each value on it is a number or a pair of `space`.
struct Machine {
    allocator: MBlockAllocator,
    space: Space,
    stack: Vec<Value>,
    collect_at: usize,
    collections: usize,
}

impl Machine {
    /// Replaces the top two values by their pair. After an error the stack is empty.
    fn cons(&mut self) -> Result<(), HeapError> {
        if self.space.len >= self.collect_at {
            self.collect().inspect_err(|_| self.stack.clear())?;
        }
        let [second, first] = [(); 2].map(|()| self.stack.pop().expect("the stack has two values"));
        self.stack.push(self.space.push(&self.allocator, [first, second])?);
        Ok(())
    }

    fn collect(&mut self) -> Result<(), HeapError> {
        let (_old, new) = (mem::take(&mut self.space), &mut self.space);
        for root in &mut self.stack {
            // SAFETY: a root is of the old space, which lives until the end of this function.
            *root = unsafe { new.evacuate(&self.allocator, *root)? };
        }
        // The copies are the queue of work: those from `scanned` on still point into the old space.
        let mut scanned = 0;
        while scanned < new.len {
            let place = new.at(scanned);
            // SAFETY: the place has been written, and its fields are of the old space.
            unsafe {
                let [first, second] = place.read();
                place.write([new.evacuate(&self.allocator, first)?, new.evacuate(&self.allocator, second)?]);
            }
            scanned += 1;
        }
        self.collect_at = (2 * new.len).max(LEAST_MBLOCKS * PAIRS_IN_AN_MBLOCK);
        self.collections += 1;
        Ok(())
    }

    /// Pushes a full tree whose leaves are all one.
    fn push_tree(&mut self, depth: u32) -> Result<(), HeapError> {
        let Some(below) = depth.checked_sub(1) else {
            self.stack.push(Value::number(1));
            return Ok(());
        };
        self.push_tree(below)?;
        self.push_tree(below)?;
        self.cons()
    }

    /// Pops a tree, and returns the sum of its leaves.
    fn pop_sum(&mut self) -> usize {
        let top = self.stack.pop().expect("the stack has a value");
        top.as_number().unwrap_or_else(|| {
            // SAFETY: a value from the stack that is no number is a live pair.
            self.stack.extend(unsafe { top.0.read() });
            self.pop_sum() + self.pop_sum()
        })
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let allocator = MBlockAllocator::builder().limit(256 * MBLOCK_SIZE).build()?;
    let mut machine =
        Machine { allocator, space: Space::default(), stack: Vec::new(), collect_at: 0, collections: 0 };

    // One tree of 16 MiB survives every collection, and 400 of 1 MiB die young.
    machine.push_tree(20)?;
    for _ in 0..400 {
        machine.push_tree(16)?;
        assert_eq!(machine.pop_sum(), 1 << 16);
    }
    assert_eq!(machine.pop_sum(), 1 << 20);

    let stats = machine.allocator.stats();
    println!("{stats}\n");
    println!(
        "After {} collections, {} MBlocks are in use and {} wait on the free lists.",
        machine.collections,
        stats.total.in_use / MBLOCK_SIZE,
        stats.total.cached / MBLOCK_SIZE
    );
    Ok(())
}
