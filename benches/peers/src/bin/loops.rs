//! Loops that do little but allocate. `benches/two-lines` gives a copy of this file each allocator, and times its debug build.

use std::collections::HashMap;
use std::hint::black_box;
use std::time::Instant;

struct Tree {
    _left: Option<Box<Tree>>,
    _right: Option<Box<Tree>>,
}

fn tree(depth: u32) -> Option<Box<Tree>> {
    if depth == 0 { None } else { Some(Box::new(Tree { _left: tree(depth - 1), _right: tree(depth - 1) })) }
}

fn boxes() {
    for number in 0..1_000_000 {
        black_box(Box::new(number));
    }
}

fn trees() {
    for _ in 0..4 {
        black_box(tree(18));
    }
}

fn strings() {
    black_box((0..500_000).map(|number| format!("a{number}-{number}")).collect::<Vec<_>>());
}

fn growing_vectors() {
    for _ in 0..30_000 {
        let mut vector = Vec::new();
        for word in 0..100u64 {
            vector.push(word);
        }
        black_box(vector);
    }
}

fn map_of_vectors() {
    let mut map = HashMap::new();
    for number in 0..200_000usize {
        map.insert(number * 7919 % 50_021, vec![0u8; number % 300 + 1]);
    }
}

fn untouched_buffers() {
    for number in 0..50_000 {
        black_box(Vec::<u8>::with_capacity(2000 + number * 37 % 100_000));
    }
}

fn main() {
    let loops: [(&str, fn()); 6] = [
        ("boxes", boxes),
        ("trees", trees),
        ("strings", strings),
        ("growing vectors", growing_vectors),
        ("a map of vectors", map_of_vectors),
        ("untouched buffers", untouched_buffers),
    ];
    for (name, run) in loops {
        let time = |_| {
            let start = Instant::now();
            run();
            start.elapsed().as_millis()
        };
        println!("  {name}: {} ms", (0..3).map(time).min().unwrap_or(0));
    }
}
