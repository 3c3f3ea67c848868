//! cuFile 1.20 and hipFile, with their quirks: hipFile takes no setting, and a failed open closes descriptor 0.
//!
//! hipFile is 0.2, or has the minor version in `STAND_IN_HIPFILE`.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use crate::control::{Answer, count, enter, require, setting};
use crate::memory::memory;
use crate::runtime::{current, is_hip};
use crate::streams::enqueue;
use crate::{get, put};

const MAX_CALL: usize = 0x7fff_f000;
/// What cuFile pins at most, by default. Unregistered memory needs a bounce buffer under the same cap.
const MAX_PINNED: i64 = 32 << 30;
const BOUNCE_BUFFER: i64 = 1 << 20;
const O_DIRECT: u32 = if cfg!(target_arch = "aarch64") { 0o200_000 } else { 0o40_000 };

/// Maps each registered descriptor to a second one, for the same file, without O_DIRECT.
static FILES: Mutex<BTreeMap<usize, File>> = Mutex::new(BTreeMap::new());

#[repr(C)]
struct Status(i32, i32);

impl Answer for Status {
    fn from_code(code: i32) -> Self {
        Self(code, 0)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Descriptor {
    kind: i32,
    handle: u64,
    operations: usize,
}

/// cuFile needs `nvidia-fs` and a patched NVMe driver, or else both of its switches for P2PDMA.
fn cufile_has_route() -> bool {
    let is_patched = || std::fs::read_to_string("/proc/kallsyms").unwrap().contains("register_nvfs_dma_ops");
    (count("setting 7 true", 0) > 0 && count("P2PDMA for storage 4", 0) > 0)
        || (std::path::Path::new("/proc/driver/nvidia-fs").exists() && is_patched())
}

fn transfer(
    gpu: i32,
    is_read: bool,
    (handle, base): (usize, u64),
    len: usize,
    offset: i64,
    skip: i64,
) -> isize {
    let address = base + skip as u64;
    require(
        len <= MAX_CALL && (len as u64 | offset as u64).is_multiple_of(4096) && address.is_multiple_of(4),
        "an unaligned call",
    );
    if count(&format!("registered {base}"), 0) == 0
        && count("pinned by cuFile", 0) + BOUNCE_BUFFER > MAX_PINNED
    {
        return isize::from_code(5036);
    }
    let (mut memory, files) = (memory(), FILES.lock().unwrap());
    let (bytes, file) = (memory.on_gpu(gpu, address, len), &files[&handle]);
    let moved =
        if is_read { file.read_at(bytes, offset as u64) } else { file.write_at(bytes, offset as u64) };
    count("bytes moved by cuFile", *moved.as_ref().unwrap_or(&0) as i64);
    moved.map_or_else(|error| isize::from_code(error.raw_os_error().unwrap()), |count| count as isize)
}

/// The arguments are read, and the answer written, only when the stream gets there.
fn transfer_later(
    is_read: bool,
    target: (usize, u64),
    [len, offset, skip, answer]: [usize; 4],
    stream: usize,
) -> Status {
    require(!is_hip() || setting("HIPFILE", 2) >= 5, "this hipFile serves streams only by its fallback");
    let (gpu, fault) = (current(), enter("a transfer on a stream"));
    let run = move || {
        transfer(gpu, is_read, target, get(len as *const _), get(offset as *const _), get(skip as *const _))
    };
    Status(
        enqueue(stream, move || _ = put(answer as *mut isize, fault.map_or_else(run, isize::from_code))),
        0,
    )
}

#[unsafe(no_mangle)]
extern "C" fn cuFileDriverOpen() -> Status {
    // SAFETY: none; this is the hazard that the caller must survive.
    let close_0 = |_: &i32| drop(unsafe { OwnedFd::from_raw_fd(0) });
    Status(enter("cuFileDriverOpen").inspect(close_0).unwrap_or(0), 0)
}

export! {
    hipFileDriverOpen () -> Status { Status(0, 0) }
    cuFileSetParameterBool (which: i32, value: bool) -> Status {
        require(count("cuFileDriverOpen", 0) + count("cuFileDriverSetP2PFlags", 0) == 0, "a setting came after the open");
        count(&format!("setting {which} {value}"), 1);
        Status(0, 0)
    }
    cuFileDriverSetP2PFlags (storage: i32, flags: i32) -> Status {
        let is_allowed = flags == if cfg!(target_arch = "aarch64") { 8 } else { 1 };
        count(&format!("P2PDMA for storage {storage}"), is_allowed.into());
        Status(if is_allowed { 0 } else { 5022 }, 0)
    }
    hipFileGetVersion (major: *mut i32, minor: *mut i32, patch: *mut i32) -> Status {
        let parts = [(major, 0), (minor, setting("HIPFILE", 2)), (patch, 0)];
        Status(parts.into_iter().filter(|(place, _)| !place.is_null()).map(|(place, value)| put(place, value)).sum(), 0)
    }
    hipFileStreamRegister (_stream: usize, _flags: u32) -> Status { Status(0, 0) }
    cuFileStreamDeregister | hipFileStreamDeregister (_stream: usize) -> Status { Status(0, 0) }
    hipFileSetParameterBool (_which: i32, _value: bool) -> Status { Status(5030, 0) }
    cuFileHandleRegister | hipFileHandleRegister (handle: *mut usize, descriptor: *const Descriptor) -> Status {
        let Descriptor { kind, handle: fd, operations } = get(descriptor);
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap();
        let flags = u32::from_str_radix(info.lines().find_map(|line| line.strip_prefix("flags:")).unwrap().trim(), 8).unwrap();
        require(kind == 1 && operations == 0 && flags & O_DIRECT != 0, "a bad descriptor");
        if !is_hip() && !cufile_has_route() {
            return Status(5008, 0);
        }
        let Ok(second) = File::options().read(true).write(flags & 3 != 0).open(format!("/proc/self/fd/{fd}")) else { return Status(5031, 0) };
        require(FILES.lock().unwrap().insert(fd as usize, second).is_none(), "a descriptor was registered twice");
        count("live", 1);
        Status(put(handle, fd as usize), 0)
    }
    cuFileHandleDeregister | hipFileHandleDeregister (handle: usize) -> () {
        require(FILES.lock().unwrap().remove(&handle).is_some(), "a bad handle");
        count("live", -1);
    }
    cuFileBufRegister | hipFileBufRegister (base: u64, len: usize, _flags: i32) -> Status {
        memory().on_gpu(current(), base, len);
        if count(&format!("registered {base}"), 0) > 0 {
            return Status(5023, 0);
        } else if count("pinned by cuFile", 0) + len as i64 > MAX_PINNED {
            return Status(5036, 0);
        }
        count("pinned by cuFile", count(&format!("registered {base}"), len as i64));
        Status(0, 0)
    }
    cuFileBufDeregister | hipFileBufDeregister (base: u64) -> Status {
        let len = count(&format!("registered {base}"), 0);
        require(len > 0, "a buffer was not registered");
        count(&format!("registered {base}"), -len);
        count("pinned by cuFile", -len);
        Status(0, 0)
    }
    cuFileRead | hipFileRead (handle: usize, base: u64, len: usize, offset: i64, skip: i64) -> isize {
        transfer(current(), true, (handle, base), len, offset, skip)
    }
    cuFileWrite | hipFileWrite (handle: usize, base: u64, len: usize, offset: i64, skip: i64) -> isize {
        transfer(current(), false, (handle, base), len, offset, skip)
    }
    cuFileReadAsync | hipFileReadAsync (handle: usize, base: u64, len: usize, offset: usize, skip: usize, answer: usize, stream: usize) -> Status {
        transfer_later(true, (handle, base), [len, offset, skip, answer], stream)
    }
    cuFileWriteAsync | hipFileWriteAsync (handle: usize, base: u64, len: usize, offset: usize, skip: usize, answer: usize, stream: usize) -> Status {
        transfer_later(false, (handle, base), [len, offset, skip, answer], stream)
    }
}
