//! The guest's odd layout: memory is on nodes 0 and 2, and CPU 1 is on node 1, which has none.

use crate::guest::{assortment, strays};
use crate::support::child::isolated;
use crate::support::limits::run_on_cpu;
use crate::support::{MIB, objects};

guest_tests! {
    fn a_cpu_with_no_memory_uses_the_nearest_node() {
        assert_eq!(std::fs::read_to_string("/sys/devices/system/node/has_memory").unwrap(), "0,2\n");
        for (cpu, node) in [(0, 0), (1, 2)] {
            isolated().before_start(move || run_on_cpu(cpu)).run(|| {
                let held = assortment();
                let stats = megablock::stats();
                assert!(strays(&held, node) == 0 && stats.node(node) == stats.total, "{stats}");
            });
        }
    }

    fn a_reserve_spreads_over_the_nodes_that_have_memory() {
        isolated().env("MEGABLOCK_RESERVE", "64M").run(|| {
            let parts = megablock::stats().parts;
            let held: Vec<_> = parts.iter().map(|part| (part.node, part.usage.in_use + part.usage.cached)).collect();
            assert_eq!(held, [(0, 32 * MIB), (2, 32 * MIB)]);
        });
    }

    fn a_full_node_spills_to_another() {
        isolated().before_start(|| run_on_cpu(1)).run(|| {
            let held = objects(MIB, 800 * MIB);
            assert!((200..600).contains(&strays(&held, 2)), "{} MiB spilled", strays(&held, 2));
        });
    }

    // Only this layout's firmware states no persistence domain.
    #[cfg(feature = "pmem")]
    fn memory_with_no_persistence_domain_is_not_called_durable() {
        assert!(megablock::pmem::Target::open("/dev/pmem0").unwrap_err().to_string().contains("persistence domain"));
        let target = megablock::pmem::Target::options().allow_unknown_durability(true).open("/dev/pmem0").unwrap();
        assert_eq!((target.durability(), target.is_durable()), (megablock::pmem::Durability::Unknown, false));
        assert!(target.durability_reason().unwrap().contains("persistence domain"));
    }
}
