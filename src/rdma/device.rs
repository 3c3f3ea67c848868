//! The RDMA devices, and their limits.
#![allow(unsafe_code, reason = "queries devices")]

use std::ffi::CStr;
use std::path::Path;

use super::abi::{self, Context, DeviceAttr, PortAttr};
use super::error::check;
use super::library::{INSTALL, Libraries};
use super::raw::Raw;
use super::{Error, ErrorKind};

/// An RDMA device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Such as `mlx5_0`. It suits [`PoolBuilder::node_of`](crate::dma::PoolBuilder::node_of).
    pub name: String,
    /// Its NUMA node, unless it is no nearer to one than to another.
    pub node: Option<u32>,
    /// Whether the CPU does its work, as with Soft-RoCE and Soft-iWARP.
    pub is_software: bool,
    /// Whether it speaks iWARP, which has no immediate data.
    pub is_iwarp: bool,
    /// Whether grants use memory windows. If not, each is a registration of its own.
    pub has_windows: bool,
    /// The most bytes in one registration, and so in a pool's region.
    pub max_region_size: u64,
    /// Its ports, which are numbered from 1.
    pub ports: Vec<PortInfo>,
}

/// A port of a device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PortInfo {
    /// Whether its link is up and ready.
    pub is_active: bool,
    /// Whether it is on Ethernet rather than InfiniBand.
    pub is_ethernet: bool,
    /// The most bytes in one packet.
    pub mtu: usize,
    /// The most bytes in one operation.
    pub max_message: usize,
}

/// A device as librdmacm has it open.
pub(super) struct Device {
    pub libraries: &'static Libraries,
    pub context: Raw<Context>,
    pub info: DeviceInfo,
    pub limits: DeviceAttr,
    /// A test's replacement for the library's call.
    #[cfg(megablock_pretend)]
    pub register_dma_buf: Option<abi::RegisterDmaBuf>,
}

/// Lists the RDMA devices.
///
/// # Errors
///
/// If the libraries are missing, or there is no device that this process may use.
pub fn devices() -> Result<Vec<DeviceInfo>, Error> {
    Ok(Device::all()?.into_iter().map(|device| device.info).collect())
}

fn why_no_device(libraries: &Libraries) -> Error {
    let mut with_driver = 0;
    // SAFETY: the output is live, and the list is freed once.
    unsafe {
        Some((libraries.verbs.device_list)(&raw mut with_driver))
            .filter(|list| !list.is_null())
            .map(|list| (libraries.verbs.free_device_list)(list))
    };
    let in_kernel =
        std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut entries| entries.next().is_some());
    let problem = match (in_kernel, with_driver) {
        (false, _) => "there is no RDMA device; load its driver, or make a software one with \
                       `rdma link add rxe0 type rxe netdev INTERFACE`"
            .into(),
        (true, 0) => format!("no device has a user-space driver and a node in /dev/infiniband; {INSTALL}"),
        (true, _) => "no device can be opened; allow access to /dev/infiniband".into(),
    };
    Error::new(ErrorKind::NoDevice, "use RDMA", problem)
}

impl Device {
    /// Opens every device, for the life of the process. The list is freed with `free`, because
    /// `rdma_free_devices` would let librdmacm close an unplugged device whose domains are still in
    /// use.
    pub fn all() -> Result<Vec<Self>, Error> {
        let (libraries, mut count) = (Libraries::get()?, 0);
        // SAFETY: the output is live, the list has that many entries, and it came from `malloc`.
        let contexts = unsafe {
            let list = (libraries.cm.devices)(&raw mut count);
            if list.is_null() {
                return Err(why_no_device(libraries));
            }
            let contexts = std::slice::from_raw_parts(list, count as usize).to_vec();
            libc::free(list.cast());
            contexts
        };
        // SAFETY: they are open.
        let devices: Vec<_> = contexts
            .into_iter()
            .map(|context| unsafe { Self::new(libraries, context) })
            .collect::<Result<_, _>>()?;
        if devices.is_empty() { Err(why_no_device(libraries)) } else { Ok(devices) }
    }

    /// # Safety
    ///
    /// The context stays open.
    unsafe fn new(libraries: &'static Libraries, context: *mut Context) -> Result<Self, Error> {
        let mut limits = DeviceAttr::default();
        // SAFETY: the caller keeps the context open, and the output is live.
        let (code, device) =
            unsafe { ((libraries.verbs.query_device)(context, &raw mut limits), *(*context).device) };
        check(code, "query an RDMA device")?;
        let name: String =
            CStr::from_bytes_until_nul(&device.name).unwrap_or_default().to_string_lossy().into();
        let folder = Path::new("/sys/class/infiniband").join(&name);
        let description = std::fs::read_to_string(folder.join("node_desc")).unwrap_or_default();
        let is_software = folder.join("parent").exists()
            || !folder.join("device").exists()
            || description.starts_with("Software iWARP");
        let windows = abi::IBV_DEVICE_MEM_WINDOW_TYPE_2A | abi::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let info = DeviceInfo {
            node: crate::dma::node_of(&folder).ok().flatten(),
            name,
            is_software,
            is_iwarp: device.transport_type == abi::IBV_TRANSPORT_IWARP,
            // Soft-RoCE has windows, but checks a peer's range only against the whole registration.
            has_windows: limits.device_cap_flags & windows != 0 && !is_software,
            max_region_size: limits.max_mr_size,
            ports: Vec::new(),
        };
        let mut device = Self {
            libraries,
            context: Raw(context),
            info,
            limits,
            #[cfg(megablock_pretend)]
            register_dma_buf: None,
        };
        for number in 1..=limits.phys_port_cnt {
            let port = device.port(number)?;
            device.info.ports.push(PortInfo {
                is_active: port.state == abi::IBV_PORT_ACTIVE,
                is_ethernet: u32::from(port.link_layer) == abi::IBV_LINK_LAYER_ETHERNET,
                mtu: 128 << port.active_mtu.min(16),
                max_message: port.max_msg_sz as usize,
            });
        }
        Ok(device)
    }

    pub fn port(&self, number: u8) -> Result<PortAttr, Error> {
        let mut port = PortAttr::default();
        // SAFETY: the device is open, and the output is live.
        let code = unsafe { (self.libraries.verbs.query_port)(self.context.0, number, &raw mut port) };
        check(code, "query an RDMA port").map(|()| port)
    }

    /// The context, whose table of operations has the functions that the library does not export.
    #[inline]
    pub fn table(&self) -> &Context {
        // SAFETY: the device is open, and this part of it never changes.
        unsafe { &*self.context.0 }
    }
}
