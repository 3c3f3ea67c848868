//! Puts the stand-in of `tests/fixtures/stand-in` in the place of a vendor's libraries, and controls it.

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};

use megablock::gpu::Vendor;

use super::child::{Isolated, isolated};
use super::libraries::GPU_STAND_IN;

/// A folder for `LD_LIBRARY_PATH`. The other names there are empty files, which hide any real library.
pub fn folder_with(names: &[&str]) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-in-{}", names.join("-")));
    std::fs::create_dir_all(&folder).unwrap();
    for name in ["libcuda.so.1", "libcufile.so.0", "libamdhip64.so", "libhipfile.so.0"] {
        if names.contains(&name) {
            // Tests run side by side, so a link is replaced in one step.
            let link = tempfile::Builder::new()
                .make_in(&folder, |path| std::os::unix::fs::symlink(GPU_STAND_IN.path(), path));
            link.unwrap().persist(folder.join(name)).unwrap();
        } else {
            std::fs::write(folder.join(name), "").unwrap();
        }
    }
    folder
}

fn libraries_of(vendor: Vendor) -> &'static [&'static str] {
    if vendor == Vendor::Nvidia {
        &["libcuda.so.1", "libcufile.so.0"]
    } else {
        &["libamdhip64.so", "libhipfile.so.0"]
    }
}

pub fn folder_of(vendor: Vendor) -> PathBuf {
    folder_with(libraries_of(vendor))
}

/// A process that finds only these of the vendors' libraries.
pub fn with_only(names: &[&str]) -> Isolated {
    isolated().with_library(&GPU_STAND_IN).env("LD_LIBRARY_PATH", folder_with(names))
}

pub fn with(vendor: Vendor) -> Isolated {
    with_only(libraries_of(vendor))
}

/// Runs `body` once for each vendor, and checks that it gives back all that it took.
pub fn for_each_vendor(body: impl Fn(Vendor)) {
    for &vendor in Vendor::ALL {
        with(vendor).run(|| {
            let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
            let before = descriptors();
            body(vendor);
            assert_eq!((count("live"), count("current"), descriptors()), (0, 0, before), "{vendor}");
        });
    }
}

/// # Safety
///
/// `F` is the symbol's type.
pub unsafe fn symbol<F: Copy>(name: &str) -> F {
    // SAFETY: the library is ours and stays loaded, and the type is the caller's promise.
    unsafe { *Box::leak(Box::new(libloading::Library::new(GPU_STAND_IN.path()).unwrap())).get(name).unwrap() }
}

/// After `successes` more calls, one fails with `code`. A function goes by NVIDIA's name.
pub fn fail(function: &str, successes: u32, code: i32) {
    fail_times(function, successes, 1, code);
}

/// Like `fail`, for this many calls in a row.
pub fn fail_times(function: &str, successes: u32, failures: u32, code: i32) {
    // SAFETY: that is its type.
    let set = unsafe { symbol::<extern "C" fn(*const c_char, u32, u32, i32)>("stand_in_fail_times") };
    set(CString::new(function).unwrap().as_ptr(), successes, failures, code);
}

/// The calls of a function so far, or one of the stand-in's other counts.
pub fn count(name: &str) -> i64 {
    // SAFETY: that is its type.
    let get = unsafe { symbol::<extern "C" fn(*const c_char) -> i64>("stand_in_count") };
    get(CString::new(name).unwrap().as_ptr())
}

/// Stops or restarts every stream.
pub fn pause(is_paused: bool) {
    // SAFETY: that is its type.
    let set = unsafe { symbol::<extern "C" fn(bool)>("stand_in_pause") };
    set(is_paused);
}
