//! The cache server on megablock.

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

fn main() -> std::io::Result<()> {
    megablock_peers::cache::serve()
}
