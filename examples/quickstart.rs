//! Indexes a few hundred MiB of generated text, and shows where that memory lies. Then reads a
//! file through a DMA pool, where the platform has pools.

use std::collections::HashMap;
use std::time::{Duration, Instant};

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

const MIB: usize = 1 << 20;

/// Sixteen words, of which the short ones are common and the long ones rare.
fn line(number: u64) -> String {
    let word = |position: u64| {
        let hash = (number * 16 + position).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        format!("w{:x}", hash >> (45 + position))
    };
    (0..16).map(word).collect::<Vec<_>>().join(" ")
}

fn main() {
    index_text();
    #[cfg(all(feature = "dma", target_os = "linux", target_pointer_width = "64"))]
    if let Err(error) = read_through_a_pool() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn index_text() {
    let start = Instant::now();
    let lines: Vec<String> = (0..1_000_000).map(line).collect();
    let mut index: HashMap<&str, Vec<usize>> = HashMap::new();
    for (number, line) in lines.iter().enumerate() {
        line.split(' ').for_each(|word| index.entry(word).or_default().push(number));
    }
    println!("Indexed {} words of {} lines in {:.1?}.\n", index.len(), lines.len(), start.elapsed());

    let stats = megablock::stats();
    println!("{stats}\n");
    if let Some(resident) = stats.kernel {
        println!(
            "{:.1}% of {} MiB lies on hugepages.",
            100.0 * resident.hugepage_share(),
            resident.total() / MIB
        );
    }

    drop(index);
    drop(lines);
    std::thread::sleep(Duration::from_secs(3));
    if let Some(resident) = megablock::stats().kernel {
        println!("Three seconds after it was dropped, {} MiB is resident.", resident.total() / MIB);
    }
}

/// 2 MiB fits the usual locked-memory limit of 8 MiB.
#[cfg(all(feature = "dma", target_os = "linux", target_pointer_width = "64"))]
fn read_through_a_pool() -> Result<(), Box<dyn std::error::Error>> {
    let pool = megablock::dma::DmaPool::builder().capacity(2 * MIB).build()?;
    let (mut buf, path) = (pool.get(256 << 10)?, std::env::current_exe()?);

    #[cfg(feature = "storage")]
    let read = megablock::storage::DirectFile::open(path)?.read_at(&mut buf, 0)?;
    #[cfg(not(feature = "storage"))]
    let read = {
        let bytes = std::io::Read::read(&mut std::fs::File::open(path)?, &mut buf)?;
        format!("{bytes} bytes through the page cache; `--features storage` reads them direct")
    };

    println!("\nRead the start of this {} program: {read}.\n\n{}", str::from_utf8(&buf[1..4])?, pool.stats());
    Ok(())
}
