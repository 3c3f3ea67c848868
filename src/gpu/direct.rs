//! A file that cuFile or hipFile knows, and the calls that move its bytes: the direct route.
#![allow(unsafe_code, reason = "calls the vendor's library")]

use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use nix::errno::Errno;

use super::abi::{self, Code, Status};
use super::error::{Error, ErrorKind};
use super::library::{DirectError, FileLibrary};
use super::order::RawStream;
use super::plan::Direction;
use super::runtime::{Context, Raw};
use crate::storage::{self, DirectFile, KernelSupport, Vendor};

/// One call moves at most 0x7ffff000 bytes.
pub(super) const MAX_CALL: usize = 1 << 30;
/// cuFile's largest single I/O. A threshold for small I/O is taken to lie below it.
const LARGE_IO: usize = 16 << 20;
const HIPFILE_WITH_DIRECT_STREAMS: (u32, u32) = (0, 5);

/// The arguments and result of one library call. On a stream, the library reads and writes these fields
/// in place when the stream reaches the call.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub direction: Direction,
    pub base: u64,
    pub skip: i64,
    pub len: usize,
    pub offset: i64,
    pub answer: isize,
}

/// A file that the vendor's library knows.
pub(super) struct Registered {
    pub library: &'static FileLibrary,
    /// Whether the library's own fallback is off.
    is_strict: bool,
    /// The type of the file system, which is empty for a block device.
    file_system: String,
    context: Arc<Context>,
    raw: Raw,
    /// It is `None` only during the drop.
    fd: Option<OwnedFd>,
}

/// Whether settings in `cufile.json` can send a call through POSIX I/O although the fallback is off.
fn may_use_posix(file_system: &str, direction: Direction, len: usize) -> bool {
    match file_system {
        "wekafs" | "gpfs" => direction == Direction::Write,
        "lustre" | "beegfs" | "scatefs" => len < LARGE_IO,
        _ => false,
    }
}

/// Whether the library goes direct on streams, given hipFile's version. Elsewhere it falls back in silence.
fn has_direct_streams(vendor: Vendor, hipfile_version: (u32, u32), file_system: &str) -> bool {
    match vendor {
        Vendor::Nvidia => !matches!(file_system, "wekafs" | "gpfs"),
        Vendor::Amd => hipfile_version >= HIPFILE_WITH_DIRECT_STREAMS,
    }
}

impl Registered {
    pub fn new(
        library: &'static FileLibrary,
        context: &Arc<Context>,
        kernel: &KernelSupport,
        file: &DirectFile,
        file_system: String,
    ) -> Result<Self, DirectError> {
        let _current = context.enter().map_err(DirectError::Failed)?;
        let is_strict = library.open(kernel).map_err(DirectError::Refused)?;
        let failed =
            |error| DirectError::Failed(storage::Error::on_file("register", file.path(), error).into());
        // The descriptor is duplicated, because the library refuses one that is already registered.
        let fd = file.direct_fd().ok_or_else(|| DirectError::Refused("the file has no direct I/O".into()))?;
        let fd = fd.try_clone_to_owned().map_err(failed)?;
        let mut descriptor = abi::Descriptor {
            kind: abi::OPAQUE_FD,
            _padding: 0,
            fd: fd.as_raw_fd(),
            _rest_of_union: 0,
            operations: 0,
        };
        let (mut raw, context) = (ptr::null_mut(), Arc::clone(context));
        // SAFETY: both are live, and the descriptor stays open while it is registered.
        match unsafe { (library.calls.add_file)(&raw mut raw, &raw mut descriptor) }.code {
            0 => Ok(Self { library, is_strict, file_system, context, raw: Raw(raw), fd: Some(fd) }),
            abi::NO_DESCRIPTOR => Err(failed(io::Error::from_raw_os_error(libc::EMFILE))),
            code => Err(DirectError::Refused(library.explain(code))),
        }
    }

    /// Whether this call's success means that it went direct.
    pub fn confirms(&self, call: &Call) -> bool {
        self.is_strict && !may_use_posix(&self.file_system, call.direction, call.len)
    }

    /// # Safety
    ///
    /// The call's range is live memory of this GPU.
    pub unsafe fn run(&self, call: Call, file: &DirectFile) -> Result<usize, DirectError> {
        let _current = self.context.enter().map_err(DirectError::Failed)?;
        let function = if call.direction == Direction::Read {
            self.library.calls.read
        } else {
            self.library.calls.write
        };
        loop {
            Errno::clear();
            // SAFETY: the caller passes a range of this GPU's live memory, and the context is current.
            let answer = unsafe { function(self.raw.0, call.base, call.len, call.offset, call.skip) };
            if (answer, Errno::last()) != (-1, Errno::EINTR) {
                return self.interpret(Call { answer, ..call }, Errno::last_raw(), file);
            }
        }
    }

    pub fn interpret(&self, call: Call, errno: i32, file: &DirectFile) -> Result<usize, DirectError> {
        let verb = if call.direction == Direction::Read { "read" } else { "write" };
        let action =
            format_args!("{verb} {} bytes at {} of {}", call.len, call.offset, file.path().display());
        let failed =
            |problem: String| Err(DirectError::Failed(Error::new(ErrorKind::Driver, action, problem)));
        match (call.answer, errno) {
            (0, _) if call.direction == Direction::Write => {
                failed(format!("{} wrote nothing", self.library.name()))
            }
            (count @ 0.., _) => Ok((count as usize).min(call.len)),
            (-1, libc::ENODEV | libc::EREMOTEIO | libc::ENOTTY | libc::EOPNOTSUPP) => {
                Err(DirectError::Refused(format!(
                    "the kernel refused it: {}",
                    io::Error::from_raw_os_error(errno)
                )))
            }
            (-1, 1..) => Err(DirectError::Failed(
                storage::Error::os(action, io::Error::from_raw_os_error(errno)).into(),
            )),
            // A stream has no `errno`. If the disk is at fault, the staged route will say so.
            (-1, _) => {
                Err(DirectError::Refused(format!("the kernel failed a call of {}", self.library.name())))
            }
            (answer, _) => Err(self.library.direct_error(answer.unsigned_abs() as Code, action)),
        }
    }

    pub fn has_streams(&self) -> bool {
        let FileLibrary { streams, vendor, hipfile_version, .. } = self.library;
        streams.is_some() && has_direct_streams(*vendor, *hipfile_version, &self.file_system)
    }

    /// # Safety
    ///
    /// The range is this GPU's memory. It, the call and this file stay in place, untouched, until the stream has passed it.
    pub unsafe fn enqueue(&self, call: *mut Call, stream: &RawStream) -> Result<(), DirectError> {
        let (streams, _current) = (
            self.library.streams.as_ref().expect("`has_streams` was asked"),
            self.context.enter().map_err(DirectError::Failed)?,
        );
        // SAFETY: the caller keeps the call, its range and the file in place until the stream has passed the call.
        let Status { code, .. } = unsafe {
            let function = if (*call).direction == Direction::Read { streams.read } else { streams.write };
            let (len, offset, skip) = (&raw mut (*call).len, &raw mut (*call).offset, &raw mut (*call).skip);
            function(self.raw.0, (*call).base, len, offset, skip, &raw mut (*call).answer, stream.raw.0)
        };
        if code == 0 { Ok(()) } else { Err(self.library.direct_error(code, "add a transfer to a stream")) }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: whatever used the handle kept this alive.
            unsafe { (self.library.calls.remove_file)(self.raw.0) };
        } else {
            // The library still knows the number, so no other file may get it.
            let _ = self.fd.take().map(OwnedFd::into_raw_fd);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cufile_is_not_trusted_where_it_may_use_posix_io() {
        let names = ["xfs", "lustre", "wekafs", "gpfs"];
        let posix = |direction, len| names.map(|name| may_use_posix(name, direction, len));
        assert_eq!(posix(Direction::Read, 4096), [false, true, false, false]);
        assert_eq!(posix(Direction::Write, MAX_CALL), [false, false, true, true]);
        assert_eq!(
            names.map(|name| has_direct_streams(Vendor::Nvidia, (0, 0), name)),
            [true, true, false, false]
        );
    }
}
