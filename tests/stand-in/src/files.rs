//! cuFile and hipFile, with their quirks: hipFile takes no setting, and a failed open closes descriptor 0.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use crate::control::{Answer, count, enter, require};
use crate::memory::memory;
use crate::runtime::current;
use crate::streams::enqueue;
use crate::{get, put};

const MAX_CALL: usize = 0x7fff_f000;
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
    let (mut memory, files) = (memory(), FILES.lock().unwrap());
    let (bytes, file) = (memory.on_gpu(gpu, address, len), &files[&handle]);
    let moved =
        if is_read { file.read_at(bytes, offset as u64) } else { file.write_at(bytes, offset as u64) };
    moved.map_or_else(|error| isize::from_code(error.raw_os_error().unwrap()), |count| count as isize)
}

/// The arguments are read, and the answer written, only when the stream gets there.
fn transfer_later(
    is_read: bool,
    target: (usize, u64),
    [len, offset, skip, answer]: [usize; 4],
    stream: usize,
) -> Status {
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
        require(count("cuFileDriverOpen", 0) == 0, "a setting came after the open");
        count(&format!("setting {which} {value}"), 1);
        Status(0, 0)
    }
    cuFileStreamDeregister | hipFileStreamDeregister (_stream: usize) -> Status { Status(0, 0) }
    hipFileSetParameterBool (_which: i32, _value: bool) -> Status { Status(5030, 0) }
    cuFileHandleRegister | hipFileHandleRegister (handle: *mut usize, descriptor: *const Descriptor) -> Status {
        let Descriptor { kind, handle: fd, operations } = get(descriptor);
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap();
        let flags = u32::from_str_radix(info.lines().find_map(|line| line.strip_prefix("flags:")).unwrap().trim(), 8).unwrap();
        require(kind == 1 && operations == 0 && flags & O_DIRECT != 0, "a bad descriptor");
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
        Status(if count(&format!("registered {base}"), 1) == 1 { 0 } else { 5023 }, 0)
    }
    cuFileBufDeregister | hipFileBufDeregister (base: u64) -> Status {
        require(count(&format!("registered {base}"), -1) == 0, "a buffer was not registered");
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
