//! Joins orders to customers through a hash table, once in the system allocator and once in a `Heap`.
//! The program's global allocator stays as it is.
//!
//! The optional argument is the number of customers. The default makes a table of 1.2 GiB.

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use allocator_api2::alloc::{Allocator, System};
use hashbrown::{DefaultHashBuilder, HashMap, TryReserveError};
use megablock::Heap;

const MIB: usize = 1 << 20;
const BUDGET: usize = 2048 * MIB;
const ORDERS_FOR_EACH_CUSTOMER: u32 = 2;

type Table<A> = HashMap<u32, Customer, DefaultHashBuilder, A>;

struct Customer {
    discount: u32,
    _name: [u8; 28],
}

struct Joined<A: Allocator> {
    table: Table<A>,
    revenue: u64,
    build: Duration,
    probe: Duration,
}

fn join<A: Allocator>(customers: u32, allocator: A) -> Result<Joined<A>, TryReserveError> {
    let start = Instant::now();
    let mut table = Table::new_in(allocator);
    table.try_reserve(customers as usize)?;
    table.extend((0..customers).map(|id| (id, Customer { discount: id % 20, _name: [b' '; 28] })));
    let build = start.elapsed();

    // A fifth of the orders match no customer.
    let (mut random, ids) = (fastrand::Rng::with_seed(1), customers.saturating_add(customers / 4));
    let orders = (0..u64::from(customers) * u64::from(ORDERS_FOR_EACH_CUSTOMER))
        .map(|_| (random.u32(..ids), random.u32(1..500)));
    let paid = |(id, price): (u32, u32)| Some(u64::from(price * (100 - table.get(&id)?.discount)));
    let revenue = orders.filter_map(paid).sum();
    Ok(Joined { table, revenue, build, probe: start.elapsed() - build })
}

/// Runs a join twice and keeps the second, since a virtual machine's first touch of a page can cost many times more.
fn warmed<R, E>(join: impl Fn() -> Result<R, E>, give_back: impl Fn()) -> Result<R, E> {
    drop(join()?);
    give_back();
    join()
}

fn compare(customers: u32) -> Result<(), Box<dyn Error>> {
    // A database might add `.require_pages(Backing::Huge1G).node(1)`.
    let heap = Heap::builder().limit(BUDGET).build()?;
    let ours =
        warmed(|| join(customers, &heap), || _ = heap.trim()).map_err(|error| match heap.last_failure() {
            Some(cause) => cause.to_string(),
            None => format!("{error:?}"),
        })?;
    let stats = heap.stats();
    drop(ours.table);
    heap.trim();

    // The system allocator unmaps so large a table by itself.
    let theirs = warmed(|| join(customers, System), || ())
        .map_err(|error| format!("the system allocator: {error:?}"))?;
    assert_eq!(ours.revenue, theirs.revenue);

    println!("{stats}\n");
    if let Some(resident) = stats.kernel {
        let share = 100.0 * resident.hugepage_share();
        println!("{share:.1}% of the table's {} MiB lay on hugepages.\n", resident.total() / MIB);
    }
    println!("| Phase | System | Heap | Heap / system |\n|---|--:|--:|--:|");
    for (phase, theirs, ours) in [("build", theirs.build, ours.build), ("probe", theirs.probe, ours.probe)] {
        println!("| {phase} | {theirs:.2?} | {ours:.2?} | {:.2} |", ours.div_duration_f64(theirs));
    }
    Ok(())
}

fn main() -> ExitCode {
    let customers = std::env::args().nth(1).map_or(Ok(20_000_000), |text| {
        text.parse().map_err(|_| format!("`{text}` is no number of customers; write it like 1000000").into())
    });
    let outcome = customers.and_then(compare);
    outcome.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
