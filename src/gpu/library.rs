//! Loads and opens cuFile or hipFile, explains its codes, and tells it of buffers and streams.
#![allow(unsafe_code, reason = "calls the vendor's library")]

use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::abi::{self, Code, FileSettings, FileStreams, Files, flavour};
use super::abi::{CuFileP2p, HipFileStreams, HipFileVersion, HipLookup};
use super::error::{Error, ErrorKind};
use super::order::RawStream;
use super::runtime::Runtime;
use super::settings::CompatMode;
use crate::dynamic::Library;
use crate::pending::exit;
use crate::storage::{KernelSupport, Vendor};

const LIBRARIES: [&[&str]; 2] = [
    &["libcufile.so.0", "/usr/local/cuda/lib64/libcufile.so.0"],
    &["libhipfile.so.0", "libhipfile.so", "/opt/rocm/lib/libhipfile.so.0"],
];
const FIXES: [&str; 2] = ["install NVIDIA's libcufile", "install ROCm's hipFile"];
/// Half of what cuFile pins by default. Its bounce buffers, which serve all unregistered memory, and the
/// rest of the program need room under the same cap.
const MAX_REGISTERED: usize = 16 << 30;

pub(super) struct FileLibrary {
    pub vendor: Vendor,
    pub calls: Files,
    pub streams: Option<FileStreams>,
    /// hipFile's major and minor version. It is zero for cuFile, and for a hipFile that does not say.
    pub hipfile_version: (u32, u32),
    library: Library,
    registered_bytes: AtomicUsize,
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

/// Checks that AMD's runtime has the calls that hipFile goes direct with, in the way that hipFile finds them.
fn check_file_calls(runtime: &Runtime) -> Result<(), String> {
    // SAFETY: the library is HIP.
    let lookup = unsafe { HipLookup::load(&runtime.library, 0) }?;
    for name in abi::HIP_FILE_CALLS {
        let (mut version, mut found) = (0, ptr::null_mut());
        // SAFETY: the name is a C string, the outputs are live, and the status is optional.
        let is_known = unsafe {
            (lookup.version)(&raw mut version) == 0
                && (lookup.find)(name.as_ptr(), &raw mut found, version, 0, ptr::null_mut()) == 0
        };
        if !is_known || found.is_null() {
            let (runtime, name) = (runtime.library.name, name.to_string_lossy());
            return Err(format!("{runtime} is too old to have {name}; install a ROCm that has hipFile"));
        }
    }
    Ok(())
}

impl FileLibrary {
    pub fn of(vendor: Vendor) -> Result<&'static Self, &'static str> {
        static LOADED: [OnceLock<Result<FileLibrary, String>>; 2] = [const { OnceLock::new() }; 2];
        LOADED[flavour(vendor)].get_or_init(|| Self::load(vendor)).as_ref().map_err(String::as_str)
    }

    fn load(vendor: Vendor) -> Result<Self, String> {
        let flavour = flavour(vendor);
        // SAFETY: these are the vendor's names for the library.
        let library = unsafe { Library::open(LIBRARIES[flavour]) }
            .map_err(|problem| format!("{problem}; {}, or set LD_LIBRARY_PATH", FIXES[flavour]))?;
        let (mut major, mut minor) = (0, 0);
        if vendor == Vendor::Amd {
            Runtime::of(vendor).map_or(Ok(()), check_file_calls)?;
            // SAFETY: the library is hipFile, two outputs are live, and the third is optional.
            let _ = unsafe {
                HipFileVersion::load(&library, 0)
                    .map(|version| (version.get)(&raw mut major, &raw mut minor, ptr::null_mut()))
            };
        }
        // SAFETY: the library is the one that the tables describe.
        let (calls, streams) =
            unsafe { (Files::load(&library, flavour)?, FileStreams::load(&library, flavour).ok()) };
        let (registered_bytes, opened) = Default::default();
        Ok(Self {
            vendor,
            calls,
            streams,
            hipfile_version: (major, minor),
            library,
            registered_bytes,
            opened,
        })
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
            abi::RUNTIME_FAILED => "a call of the GPU's runtime failed inside it",
            // Up to 0.6, hipFile passes on the runtime's own code.
            1..=abi::FILE_CODES if !is_nvidia => "that is HIP's code for a call that failed inside it",
            abi::NO_MEMORY | abi::BUFFER_REGISTRATION_FAILED if is_nvidia => {
                "it has no room to pin GPU memory; raise max_device_pinned_mem_size_kb in cufile.json"
            }
            abi::NVIDIA_FS_FAILED | abi::FALLBACK_IS_OFF if is_nvidia => {
                "only its own fallback could do this"
            }
            abi::INTERNAL if is_nvidia => "an internal error; in a container, mount /run/udev",
            abi::INTERNAL => "an internal error, or no way to do this directly",
            _ => return None,
        })
    }

    pub fn explain(&self, code: Code) -> String {
        format!("{} gives code {code}: {}", self.name(), self.refusal(code).unwrap_or("see its header"))
    }

    pub fn direct_error(&self, code: Code, action: impl std::fmt::Display) -> DirectError {
        match self.refusal(code) {
            Some(_) => DirectError::Refused(self.explain(code)),
            None => DirectError::Failed(Error::new(ErrorKind::Driver, action, self.explain(code))),
        }
    }

    /// hipFile serves a stream that it does not know on the thread that all host callbacks share.
    pub fn add_stream(&self, stream: &RawStream) {
        if let Some(Ok(_current)) = (self.vendor == Vendor::Amd).then(|| stream.context.enter()) {
            // SAFETY: the library is hipFile, and the stream is live. It works unregistered too.
            let _ = unsafe {
                HipFileStreams::load(&self.library, 0).map(|streams| (streams.add)(stream.raw.0, 0))
            };
        }
    }

    /// Frees what the library keeps for a stream that is idle, and about to be destroyed.
    pub fn forget_stream(&self, stream: &RawStream) {
        if let Some((streams, _current)) = self.streams.as_ref().zip(stream.context.enter().ok()) {
            // SAFETY: the stream is live.
            unsafe { (streams.forget)(stream.raw.0) };
        }
    }

    /// Opens the library once, with a context current. Returns whether its own fallback is off.
    pub fn open(&self, kernel: &KernelSupport) -> Result<bool, String> {
        self.opened.get_or_init(|| self.configure_and_open(kernel)).clone()
    }

    fn configure_and_open(&self, kernel: &KernelSupport) -> Result<bool, String> {
        let needs_p2pdma = self.vendor == Vendor::Nvidia && !kernel.nvidia_fs_serves_nvme();
        // SAFETY: the library is the table's, and the calls take no pointer.
        unsafe {
            let settings = FileSettings::load(&self.library, flavour(self.vendor));
            let set =
                |which, value| settings.as_ref().is_ok_and(|settings| (settings.set)(which, value).code == 0);
            if needs_p2pdma {
                set(abi::USE_P2PDMA, true);
            }
            // This setting overrides the environment variable, which the latest cuFile no longer reads.
            let is_strict = set(abi::ALLOW_COMPAT_MODE, false)
                || (self.vendor == Vendor::Amd && CompatMode::is_off_for_hipfile());
            let code = keeping_descriptor_0(|| (self.calls.open)()).code;
            if code != 0 {
                return Err(self.explain(code));
            }
            exit::run_before_current_handlers();
            // From 1.16 each kind of storage has a switch too. The call would open the library by itself,
            // so it comes last. If it fails, files are refused, and their results say so.
            if needs_p2pdma && let Ok(p2p) = CuFileP2p::load(&self.library, 0) {
                (p2p.set)(abi::STORAGE_NVME, abi::P2P_FLAG);
            }
            Ok(is_strict)
        }
    }

    /// Registers GPU memory with the library. For unregistered memory the library copies through its
    /// own GPU buffer, which still avoids the host.
    ///
    /// # Safety
    ///
    /// The range is GPU memory, its context is current, and on success `remove_buffer` precedes its end.
    pub unsafe fn add_buffer(&self, start: u64, len: usize) -> bool {
        let reserve = |bytes: usize| bytes.checked_add(len).filter(|&bytes| bytes <= MAX_REGISTERED);
        if self.registered_bytes.fetch_update(Relaxed, Relaxed, reserve).is_err() {
            return false;
        }
        // SAFETY: the caller passes GPU memory of the current context, and removes the buffer before freeing it.
        let is_added = unsafe { (self.calls.add_buffer)(start, len, 0) }.code == 0;
        self.registered_bytes.fetch_sub(if is_added { 0 } else { len }, Relaxed);
        is_added
    }

    /// Returns whether the library has let go of the buffer.
    ///
    /// # Safety
    ///
    /// The buffer was added, its context is current, and nothing is using it.
    pub unsafe fn remove_buffer(&self, start: u64, len: usize) -> bool {
        // SAFETY: the caller passes an added buffer that nothing is using, and its context is current.
        let is_removed = unsafe { (self.calls.remove_buffer)(start) }.code == 0;
        self.registered_bytes.fetch_sub(if is_removed { len } else { 0 }, Relaxed);
        is_removed
    }
}
