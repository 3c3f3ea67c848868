//! CUDA or HIP behind one set of calls: the GPUs and their contexts.
#![allow(unsafe_code, reason = "calls the runtime")]

use std::ffi::{CStr, c_char, c_int};
use std::fmt::{self, Display, Formatter};
use std::marker::PhantomData;
use std::ptr;
use std::sync::{Once, OnceLock};

use super::abi::{self, Code, CudaContexts, Driver, Handle, HipDevices, flavour};
use super::error::{Error, ErrorKind};
use crate::dma::Generation;
use crate::dynamic::Library;
use crate::pending::exit;
use crate::storage::Vendor;

const LIBRARIES: [&[&str]; 2] = [
    &["libcuda.so.1"],
    &[
        "libamdhip64.so",
        "libamdhip64.so.7",
        "libamdhip64.so.6",
        "libamdhip64.so.5",
        "/opt/rocm/lib/libamdhip64.so",
    ],
];
const FIXES: [&str; 2] = ["install NVIDIA's driver", "install ROCm's HIP runtime"];

/// A GPU.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its maker.
    pub vendor: Vendor,
    /// Its number among that vendor's GPUs.
    pub index: usize,
    /// Its model.
    pub name: String,
    /// Such as `0000:3b:00.0`. It suits [`PoolBuilder::node_of`](crate::dma::PoolBuilder::node_of).
    pub pci_address: String,
    pub(super) device: i32,
}

impl Display for DeviceInfo {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.index, self.name)
    }
}

enum Switch {
    Contexts(CudaContexts),
    Devices(HipDevices),
}

pub(super) struct Runtime {
    pub vendor: Vendor,
    pub library: Library,
    pub calls: Driver,
    pub devices: Vec<DeviceInfo>,
    switch: Switch,
    generation: Generation,
    first_context: Once,
}

impl Runtime {
    /// Returns the vendor's runtime if it has a GPU. Loading is tried once, and a failure is
    /// remembered.
    pub fn of(vendor: Vendor) -> Result<&'static Self, &'static str> {
        static LOADED: [OnceLock<Result<Runtime, String>>; 2] = [const { OnceLock::new() }; 2];
        LOADED[flavour(vendor)].get_or_init(|| Self::load(vendor)).as_ref().map_err(String::as_str)
    }

    fn load(vendor: Vendor) -> Result<Self, String> {
        let flavour = flavour(vendor);
        // SAFETY: these are the vendor's names for the library that the tables describe.
        let mut runtime = unsafe {
            let library = Library::open(LIBRARIES[flavour])
                .map_err(|problem| format!("{problem}; {}, or set LD_LIBRARY_PATH", FIXES[flavour]))?;
            let switch = match vendor {
                Vendor::Nvidia => Switch::Contexts(CudaContexts::load(&library, 0)?),
                Vendor::Amd => Switch::Devices(HipDevices::load(&library, 0)?),
            };
            let calls = Driver::load(&library, flavour)?;
            Self {
                vendor,
                library,
                calls,
                devices: Vec::new(),
                switch,
                generation: Generation::current(),
                first_context: Once::new(),
            }
        };
        let (name, mut count) = (runtime.library.name, 0);
        // SAFETY: the output is live.
        let code = unsafe {
            Some((runtime.calls.init)(0))
                .filter(|&code| code != 0)
                .unwrap_or_else(|| (runtime.calls.count)(&raw mut count))
        };
        if code != 0 || count <= 0 {
            let detail = if code == 0 { String::new() } else { format!(" ({})", runtime.explain(code)) };
            return Err(format!(
                "{name} finds no GPU{detail}; check the driver, the device nodes and *_VISIBLE_DEVICES"
            ));
        }
        runtime.devices = (0..count)
            .map(|ordinal| runtime.describe(ordinal))
            .collect::<Result<_, _>>()
            .map_err(|error| error.to_string())?;
        Ok(runtime)
    }

    fn describe(&self, ordinal: c_int) -> Result<DeviceInfo, Error> {
        let mut device = 0;
        // SAFETY: the output is live.
        self.check(unsafe { (self.calls.device)(&raw mut device, ordinal) }, "find a GPU")?;
        let ask = |call: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Code| {
            let mut text = [0u8; 256];
            // SAFETY: the output has more room than is stated.
            self.check(unsafe { call(text.as_mut_ptr().cast(), 255, device) }, "describe a GPU")?;
            Ok::<String, Error>(
                CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into(),
            )
        };
        let (name, pci_address) = (ask(self.calls.name)?, ask(self.calls.pci_address)?.to_ascii_lowercase());
        Ok(DeviceInfo { vendor: self.vendor, index: ordinal as usize, name, pci_address, device })
    }

    pub fn explain(&self, code: Code) -> String {
        let mut text = ptr::null();
        // SAFETY: the output is live.
        let is_known = unsafe { (self.calls.error_text)(code, &raw mut text) } == 0 && !text.is_null();
        // SAFETY: on success it is a static C string.
        let text = is_known.then(|| unsafe { CStr::from_ptr(text) });
        format!("{}, code {code}", text.unwrap_or(c"unknown error").to_string_lossy())
    }

    fn error(&self, code: Code, action: impl Display) -> Error {
        let kind = if code == abi::OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Driver };
        Error::new(kind, action, format_args!("{} says {}", self.library.name, self.explain(code)))
    }

    pub fn check(&self, code: Code, action: impl Display) -> Result<(), Error> {
        if code == 0 { Ok(()) } else { Err(self.error(code, action)) }
    }

    pub fn check_process(&self) -> Result<(), Error> {
        let problem = "its runtime does not survive fork; open the GPU only after forking";
        if self.generation.is_inherited() {
            Err(Error::new(ErrorKind::Forked, "use the GPU", problem))
        } else {
            Ok(())
        }
    }
}

/// A pointer that the runtime has given out, and that any thread may pass back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Raw(pub Handle);

// SAFETY: it is never dereferenced, and the vendors' calls are thread-safe.
unsafe impl Send for Raw {}
// SAFETY: the pointer is never dereferenced, and the vendors' calls are thread-safe.
unsafe impl Sync for Raw {}

/// One GPU's primary context, which other libraries in the process share.
pub(super) struct Context {
    pub runtime: &'static Runtime,
    pub info: &'static DeviceInfo,
    primary: Raw,
}

/// A guard that makes a GPU current on this thread. Dropping it restores the previous one.
pub(super) struct Current<'a> {
    context: &'a Context,
    previous_device: c_int,
    previous_capture_mode: Option<c_int>,
    _stays_on_thread: PhantomData<Handle>,
}

impl Context {
    pub fn new(runtime: &'static Runtime, info: &'static DeviceInfo) -> Result<Self, Error> {
        runtime.check_process()?;
        let mut primary = ptr::null_mut();
        if let Switch::Contexts(contexts) = &runtime.switch {
            // SAFETY: the output is live.
            let code = unsafe { (contexts.retain)(&raw mut primary, info.device) };
            runtime.check(code, format_args!("open {info}"))?;
        }
        // By now the driver has registered the exit handler in which it shuts down.
        runtime.first_context.call_once(exit::run_before_current_handlers);
        Ok(Self { runtime, info, primary: Raw(primary) })
    }

    pub fn enter(&self) -> Result<Current<'_>, Error> {
        self.runtime.check_process()?;
        self.switch().map_err(|code| self.runtime.error(code, format_args!("switch to {}", self.info)))
    }

    fn switch(&self) -> Result<Current<'_>, Code> {
        let (mut previous_device, checked) = (0, |code| if code == 0 { Ok(()) } else { Err(code) });
        // SAFETY: the context is retained, and the output is live.
        let code = unsafe {
            match &self.runtime.switch {
                Switch::Contexts(contexts) => (contexts.push)(self.primary.0),
                Switch::Devices(devices) => match (devices.get)(&raw mut previous_device) {
                    0 => (devices.set)(self.info.index as c_int),
                    code => code,
                },
            }
        };
        checked(code)?;
        let mut current = Current {
            context: self,
            previous_device,
            previous_capture_mode: None,
            _stays_on_thread: PhantomData,
        };
        // Relax the capture mode. Otherwise, while any thread captures a graph, a wait fails although
        // its copies are still running.
        let mut mode = abi::CAPTURE_RELAXED;
        // SAFETY: the mode is live.
        let code = unsafe { (self.runtime.calls.exchange_capture_mode)(&raw mut mode) };
        checked(code)?;
        current.previous_capture_mode = Some(mode);
        Ok(current)
    }

    /// Makes one call on this GPU.
    pub fn call(&self, action: impl Display, call: impl FnOnce(&Driver) -> Code) -> Result<(), Error> {
        let _current = self.enter()?;
        self.runtime.check(call(&self.runtime.calls), action)
    }

    /// Like `call`, but gives the bare code of the switch or of the call. A forked child gets `None`.
    pub fn code_of(&self, call: impl FnOnce(&Driver) -> Code) -> Option<Code> {
        self.runtime.check_process().ok()?;
        Some(self.switch().map_or_else(|code| code, |_current| call(&self.runtime.calls)))
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: this undoes `enter`, on the same thread.
        unsafe {
            if let Some(mode) = &mut self.previous_capture_mode {
                (self.context.runtime.calls.exchange_capture_mode)(mode);
            }
            match &self.context.runtime.switch {
                Switch::Contexts(contexts) => (contexts.pop)(&mut ptr::null_mut()),
                Switch::Devices(devices) => (devices.set)(self.previous_device),
            }
        };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let (Switch::Contexts(contexts), Ok(())) = (&self.runtime.switch, self.runtime.check_process()) {
            // SAFETY: `new` retained it, and all that was made in it kept this alive.
            unsafe { (contexts.release)(self.info.device) };
        }
    }
}
