//! cuFile or hipFile: the direct route.
#![allow(unsafe_code, reason = "calls the vendor's library")]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;

use super::abi::{self, Code, FileSettings, FileStreams, Files, Status, flavour};
use super::order::RawStream;
use super::plan::Direction;
use super::runtime::{Context, Raw, Runtime};
use super::settings::CompatMode;
use super::{Error, ErrorKind, Vendor};
use crate::dynamic::Library;
use crate::storage::{self, DirectFile, KernelSupport};

const LIBRARIES: [&[&str]; 2] = [
    &["libcufile.so.0", "/usr/local/cuda/lib64/libcufile.so.0"],
    &["libhipfile.so.0", "libhipfile.so", "/opt/rocm/lib/libhipfile.so.0"],
];
const FIXES: [&str; 2] = ["install NVIDIA's libcufile", "install ROCm's hipFile"];
/// One call moves at most 0x7ffff000 bytes.
pub(super) const MAX_CALL: usize = 1 << 30;

pub(super) struct VendorFiles {
    vendor: Vendor,
    library: Library,
    calls: Files,
    streams: Option<FileStreams>,
    /// The result of opening the library: whether its own fallback is off. The library is never closed,
    /// because cuFile may crash on closing.
    opened: OnceLock<Result<bool, String>>,
}

/// Why a call did not move its bytes.
pub(super) enum DirectError {
    /// The library or the kernel refused the direct route. The staged route may still work.
    Refused(String),
    Failed(Error),
}

/// Runs `call`, and restores standard input if `call` closed it.
fn keeping_descriptor_0<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: the call takes no pointer, and its result is a new descriptor or -1.
    let copy = unsafe {
        Some(libc::fcntl(0, libc::F_DUPFD_CLOEXEC, 3))
            .filter(|&fd| fd >= 0)
            .map(|fd| OwnedFd::from_raw_fd(fd))
    };
    let answer = call();
    // SAFETY: F_DUPFD takes the lowest free number, so it replaces no descriptor.
    let restore = |copy: OwnedFd| unsafe {
        Some(libc::fcntl(copy.as_raw_fd(), libc::F_DUPFD, 0))
            .filter(|&fd| fd >= 0)
            .map(|fd| OwnedFd::from_raw_fd(fd))
    };
    let _ = copy.and_then(restore).filter(|fd| fd.as_raw_fd() == 0).map(OwnedFd::into_raw_fd);
    answer
}

impl VendorFiles {
    pub fn of(vendor: Vendor) -> Result<&'static Self, &'static str> {
        static LOADED: [OnceLock<Result<VendorFiles, String>>; 2] = [const { OnceLock::new() }; 2];
        LOADED[flavour(vendor)].get_or_init(|| Self::load(vendor)).as_ref().map_err(String::as_str)
    }

    fn load(vendor: Vendor) -> Result<Self, String> {
        let flavour = flavour(vendor);
        // SAFETY: these are the vendor's names for the libraries, and the two symbols are never called.
        unsafe {
            let library = Library::open(LIBRARIES[flavour])
                .map_err(|problem| format!("{problem}; {}, or set LD_LIBRARY_PATH", FIXES[flavour]))?;
            if let Some(runtime) = (vendor == Vendor::Amd).then(|| Runtime::of(vendor).ok()).flatten() {
                abi::HIP_FILE_CALLS
                    .iter()
                    .try_for_each(|name| runtime.library.find::<fn()>(name).map(drop))?;
            }
            let (calls, streams) =
                (Files::load(&library, flavour)?, FileStreams::load(&library, flavour).ok());
            Ok(Self { vendor, library, calls, streams, opened: OnceLock::new() })
        }
    }

    pub fn name(&self) -> &'static str {
        self.library.name
    }

    /// Explains a code that rules out only the direct route. Any other code gives `None`.
    fn refusal(&self, code: Code) -> Option<&'static str> {
        let is_nvidia = self.vendor == Vendor::Nvidia;
        Some(match code {
            abi::NOT_INITIALIZED => "its kernel driver is not loaded",
            abi::PLATFORM_NOT_SUPPORTED => "the platform has no direct route; check the IOMMU and ACS",
            abi::IO_NOT_SUPPORTED => {
                "the file has no direct route; on ext4, spell out data=ordered when mounting"
            }
            abi::DEVICE_NOT_SUPPORTED => "this GPU has no direct route",
            abi::DRIVER_FAILED | abi::SETUP_FAILED => "its kernel driver failed; see dmesg",
            abi::IO_DISABLED => "its configuration forbids the direct route for this file",
            abi::PINNING_FAILED => "the GPU's memory cannot be pinned; check the size of its BAR",
            abi::NO_STREAMS => "it has no direct route on streams",
            abi::NVIDIA_FS_FAILED | abi::FALLBACK_IS_OFF if is_nvidia => {
                "only its own fallback could do this"
            }
            abi::INTERNAL if is_nvidia => "an internal error; in a container, mount /run/udev",
            abi::INTERNAL => "an internal error, or no way to do this directly",
            _ => return None,
        })
    }

    fn explain(&self, code: Code) -> String {
        format!("{} gives code {code}: {}", self.name(), self.refusal(code).unwrap_or("see its header"))
    }

    fn direct_error(&self, code: Code, action: impl std::fmt::Display) -> DirectError {
        match self.refusal(code) {
            Some(_) => DirectError::Refused(self.explain(code)),
            None => DirectError::Failed(Error::new(ErrorKind::Driver, action, self.explain(code))),
        }
    }

    /// Frees what the library keeps for a stream that is idle, and about to be destroyed.
    pub fn forget_stream(&self, stream: &RawStream) {
        if let Some((streams, _current)) = self.streams.as_ref().zip(stream.context.enter().ok()) {
            // SAFETY: the stream is live.
            unsafe { (streams.forget)(stream.raw.0) };
        }
    }

    fn open(&self, kernel: &KernelSupport) -> Result<bool, String> {
        // SAFETY: the library is the table's, and the calls take no pointer.
        unsafe {
            let settings = FileSettings::load(&self.library, flavour(self.vendor));
            let set =
                |which, value| settings.as_ref().is_ok_and(|settings| (settings.set)(which, value).code == 0);
            if self.vendor == Vendor::Nvidia && !kernel.nvidia_fs {
                set(abi::USE_P2PDMA, true);
            }
            // This setting overrides the environment variable, which the latest cuFile no longer reads.
            let is_strict = set(abi::ALLOW_COMPAT_MODE, false)
                || (self.vendor == Vendor::Amd && CompatMode::is_off_for_hipfile());
            match keeping_descriptor_0(|| (self.calls.open)()).code {
                0 => Ok(is_strict),
                code => Err(self.explain(code)),
            }
        }
    }

    pub fn register(
        &'static self,
        context: &Arc<Context>,
        kernel: &KernelSupport,
        file: &DirectFile,
    ) -> Result<Registered, DirectError> {
        let _current = context.enter().map_err(DirectError::Failed)?;
        let is_strict =
            self.opened.get_or_init(|| self.open(kernel)).clone().map_err(DirectError::Refused)?;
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
        let mut raw = ptr::null_mut();
        // SAFETY: both are live, and the descriptor stays open while it is registered.
        match unsafe { (self.calls.add_file)(&raw mut raw, &raw mut descriptor) }.code {
            0 => Ok(Registered {
                files: self,
                context: Arc::clone(context),
                raw: Raw(raw),
                is_strict,
                _fd: fd,
            }),
            abi::NO_DESCRIPTOR => Err(failed(io::Error::from_raw_os_error(libc::EMFILE))),
            code => Err(DirectError::Refused(self.explain(code))),
        }
    }

    /// Registers GPU memory with the library. For unregistered memory the library copies through its
    /// own GPU buffer, which still avoids the host.
    ///
    /// # Safety
    ///
    /// The range is GPU memory, its context is current, and on success `remove_buffer` precedes its end.
    pub unsafe fn add_buffer(&self, start: u64, len: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { (self.calls.add_buffer)(start, len, 0) }.code == 0
    }

    /// # Safety
    ///
    /// The buffer was added, and nothing is using it.
    pub unsafe fn remove_buffer(&self, start: u64) {
        // SAFETY: the caller's promise.
        unsafe { (self.calls.remove_buffer)(start) };
    }
}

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
    pub files: &'static VendorFiles,
    /// Whether the library's own fallback is off, so that success means the direct route.
    pub is_strict: bool,
    context: Arc<Context>,
    raw: Raw,
    _fd: OwnedFd,
}

impl Registered {
    /// # Safety
    ///
    /// The call's range is live memory of this GPU.
    pub unsafe fn run(&self, call: Call, file: &DirectFile) -> Result<usize, DirectError> {
        let _current = self.context.enter().map_err(DirectError::Failed)?;
        let function =
            if call.direction == Direction::Read { self.files.calls.read } else { self.files.calls.write };
        loop {
            Errno::clear();
            // SAFETY: the caller's promise.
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
                failed(format!("{} wrote nothing", self.files.name()))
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
                Err(DirectError::Refused(format!("the kernel failed a call of {}", self.files.name())))
            }
            (answer, _) => Err(self.files.direct_error(answer.unsigned_abs() as Code, action)),
        }
    }

    /// hipFile serves streams only by its fallback, which pins the whole length of each call.
    pub fn has_streams(&self) -> bool {
        self.files.streams.is_some() && self.files.vendor == Vendor::Nvidia
    }

    /// # Safety
    ///
    /// The call, its range and this file stay in place, untouched, until the stream has passed it.
    pub unsafe fn enqueue(&self, call: *mut Call, stream: &RawStream) -> Result<(), DirectError> {
        let (streams, _current) = (
            self.files.streams.as_ref().expect("`has_streams` was asked"),
            self.context.enter().map_err(DirectError::Failed)?,
        );
        // SAFETY: the caller's promise.
        let Status { code, .. } = unsafe {
            let function = if (*call).direction == Direction::Read { streams.read } else { streams.write };
            let (len, offset, skip) = (&raw mut (*call).len, &raw mut (*call).offset, &raw mut (*call).skip);
            function(self.raw.0, (*call).base, len, offset, skip, &raw mut (*call).answer, stream.raw.0)
        };
        if code == 0 { Ok(()) } else { Err(self.files.direct_error(code, "add a transfer to a stream")) }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: whatever used the handle kept this alive.
            unsafe { (self.files.calls.remove_file)(self.raw.0) };
        }
    }
}
