//! A pool of tiny regions from the ordinary heap, and a device that checks how it is treated.
#![allow(unsafe_code, reason = "vouches for the memory that it supplies")]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::dma::{ALIGNMENT, DmaPool, Error, Memory, Plan, Region, Registrar, RegistrarError, Supplier};
use crate::sys::{Backing, Extent};

#[derive(Default)]
pub(crate) struct Records {
    /// For each region that is mapped, by its address, the devices that have it.
    pub regions: BTreeMap<usize, Vec<u32>>,
    /// The size of each of those.
    pub sizes: BTreeMap<usize, usize>,
    /// Each supply and each registration takes the lowest bit, and fails if it is set.
    pub failures: u64,
}

/// loom does not see its lock, so it orders nothing in a model.
#[derive(Clone, Default)]
pub(crate) struct Rig(Arc<Mutex<Records>>);

impl Rig {
    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn fails(&self) -> bool {
        let records = &mut *self.records();
        let fails = records.failures & 1 == 1;
        records.failures >>= 1;
        fails
    }

    /// A pool that uses its caches from the start. The sizes are in blocks.
    #[cfg(test)]
    pub fn pool(&self, region: usize, capacity: usize, max: usize) -> DmaPool {
        self.packing_pool(region, capacity, max, 0)
    }

    pub fn packing_pool(&self, region: usize, capacity: usize, max: usize, packing_reuses: u32) -> DmaPool {
        let [region_len, capacity, max_capacity] = [region, capacity, max].map(|blocks| blocks * ALIGNMENT);
        let plan = Plan {
            capacity,
            max_capacity,
            region_len,
            first_region_len: region_len.min(capacity),
            is_locked: false,
            packing_reuses,
        };
        DmaPool::new(Box::new(self.clone()), plan).unwrap()
    }

    pub fn device(&self, id: u32) -> Device {
        Device { rig: self.clone(), id }
    }
}

struct Owner {
    rig: Rig,
    addr: usize,
    _bytes: Vec<u8>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.rig.records().sizes.remove(&self.addr);
        assert_eq!(
            self.rig.records().regions.remove(&self.addr),
            Some(Vec::new()),
            "unmapped while registered"
        );
    }
}

// SAFETY: the owner keeps the bytes, and never touches them.
unsafe impl Supplier for Rig {
    fn supply(&self, _least: usize, wanted: usize, total: usize) -> Result<Memory, Error> {
        if self.fails() {
            return Err(Error::LockLimit { needed: total, limit: 0 });
        }
        let mut bytes = vec![0u8; wanted + ALIGNMENT];
        let addr = (bytes.as_mut_ptr() as usize).next_multiple_of(ALIGNMENT);
        self.records().regions.insert(addr, Vec::new());
        self.records().sizes.insert(addr, wanted);
        let owner = Box::new(Owner { rig: self.clone(), addr, _bytes: bytes });
        Ok(Memory {
            extent: Extent::new(addr, wanted),
            backing: Backing::Small,
            node: None,
            fallbacks: Vec::new(),
            owner,
        })
    }
}

pub(crate) struct Device {
    rig: Rig,
    pub id: u32,
}

impl Registrar for Device {
    /// The device and the region's address.
    type Key = (u32, usize);

    fn register(&self, region: &Region) -> Result<Self::Key, RegistrarError> {
        if self.rig.fails() {
            return Err("the device is full".into());
        }
        let (addr, mut records) = (region.as_ptr() as usize, self.rig.records());
        let devices = records.regions.get_mut(&addr).expect("not mapped");
        assert!(!devices.contains(&self.id), "registered twice");
        devices.push(self.id);
        Ok((self.id, addr))
    }

    fn deregister(&self, region: &Region, key: Self::Key) -> Result<(), RegistrarError> {
        assert_eq!(key, (self.id, region.as_ptr() as usize));
        let mut records = self.rig.records();
        let devices = records.regions.get_mut(&key.1).expect("not mapped");
        devices.remove(devices.iter().position(|&id| id == self.id).expect("not registered"));
        Ok(())
    }
}
