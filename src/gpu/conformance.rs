//! Checks `abi` against the vendors' own headers and libraries, which `tests/abi/check` fetches.

use super::abi::*;
use crate::dynamic::conformance::{Claims, fetched, layout};

const HIP: &str = "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>\n";

fn driver(flavour: usize) -> Claims {
    let mut claims = Claims::default();
    Driver::describe(&mut claims, flavour);
    for (names, ours) in [
        (["CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory"], OUT_OF_MEMORY),
        (["CUDA_ERROR_NOT_READY", "hipErrorNotReady"], NOT_READY),
        (
            ["CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", "hipErrorHostMemoryAlreadyRegistered"],
            ALREADY_PINNED,
        ),
        (["CU_MEMHOSTREGISTER_PORTABLE", "hipHostRegisterPortable"], PIN_PORTABLE as Code),
        (["CU_STREAM_NON_BLOCKING", "hipStreamNonBlocking"], STREAM_NON_BLOCKING as Code),
        (["CU_EVENT_DISABLE_TIMING", "hipEventDisableTiming"], EVENT_DISABLE_TIMING as Code),
        (["CU_STREAM_CAPTURE_MODE_RELAXED", "hipStreamCaptureModeRelaxed"], CAPTURE_RELAXED),
        (["CU_STREAM_PER_THREAD", "hipStreamPerThread"], STREAM_PER_THREAD as Code),
    ] {
        claims.equal(names[flavour], ours);
    }
    claims
}

/// Defines the stream type as an integer, so that the per-thread stream's macro is a constant
/// expression.
fn with_streams_as_numbers(head: &str, stream: &str) -> String {
    format!("{head}\n#define {stream} long\n")
}

fn files(flavour: usize) -> Claims {
    let mut claims = Claims::default();
    Files::describe(&mut claims, flavour);
    FileStreams::describe(&mut claims, flavour);
    FileSettings::describe(&mut claims, flavour);
    let descriptor = ["CUfileDescr_t", "hipFileDescr_t"][flavour];
    layout!(claims, whole Descriptor = descriptor, { kind = "type", fd = "handle.fd", operations = "fs_ops" });
    layout!(claims, whole Status = ["CUfileError_t", "hipFileError_t"][flavour], { code = "err" });
    for (names, ours) in [
        (["CU_FILE_HANDLE_TYPE_OPAQUE_FD", "hipFileHandleTypeOpaqueFD"], OPAQUE_FD),
        (
            ["CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE", "hipFileParamPropertiesAllowCompatMode"],
            ALLOW_COMPAT_MODE,
        ),
        (["CUFILE_PARAM_USE_PCIP2PDMA", "hipFileParamUsePcip2pdma"], USE_P2PDMA),
        (["CU_FILE_DRIVER_NOT_INITIALIZED", "hipFileDriverNotInitialized"], NOT_INITIALIZED),
        (["CU_FILE_PLATFORM_NOT_SUPPORTED", "hipFilePlatformNotSupported"], PLATFORM_NOT_SUPPORTED),
        (["CU_FILE_IO_NOT_SUPPORTED", "hipFileIONotSupported"], IO_NOT_SUPPORTED),
        (["CU_FILE_DEVICE_NOT_SUPPORTED", "hipFileDeviceNotSupported"], DEVICE_NOT_SUPPORTED),
        (["CU_FILE_INTERNAL_ERROR", "hipFileInternalError"], INTERNAL),
        (["CU_FILE_GETNEWFD_FAILED", "hipFileGetNewFDFailed"], NO_DESCRIPTOR),
        (["CU_FILE_IO_DISABLED", "hipFileIODisabled"], IO_DISABLED),
        (["CU_FILE_NVFS_DRIVER_ERROR", "hipFileDriverError"], DRIVER_FAILED),
        (["CU_FILE_NVFS_SETUP_ERROR", "hipFileDriverSetupError"], SETUP_FAILED),
        (["CU_FILE_GPU_MEMORY_PINNING_FAILED", "hipFileGPUMemoryPinningFailed"], PINNING_FAILED),
        (["CU_FILE_ASYNC_NOT_SUPPORTED", "hipFileAsyncNotSupported"], NO_STREAMS),
    ] {
        claims.equal(names[flavour], ours);
    }
    claims
}

#[test]
#[ignore = "needs NVIDIA's headers: run tests/abi/check"]
fn cuda_and_cufile() {
    let (folders, mut cuda) = (fetched("CUDA_INCLUDE"), driver(0));
    CudaContexts::describe(&mut cuda, 0);
    Export::describe(&mut cuda, 0);
    cuda.equal("CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD", HANDLE_DMA_BUF);
    // The header renames a call that has a newer form, so a name that is a macro is a stale one.
    cuda.assert_none_is_renamed();
    cuda.assert_true_of(&with_streams_as_numbers("#include <cuda.h>", "CUstream"), &folders);
    files(0).assert_true_of("#include <cufile.h>", &folders);
    files(0).assert_exported_by(&fetched("CUFILE_LIBRARY"));
}

#[test]
#[ignore = "needs AMD's runtime: run tests/abi/check"]
fn hip() {
    let mut claims = driver(1);
    HipDevices::describe(&mut claims, 0);
    claims.assert_exported_by(&fetched("HIP_LIBRARY"));
    // Debian's header is older than these two calls, which have the types of CUDA's.
    claims.except(&["hipDrvGetErrorString", "hipLaunchHostFunc"]);

    claims.assert_true_of(&with_streams_as_numbers(HIP, "hipStream_t"), &fetched("HIP_INCLUDE"));
}

#[test]
#[ignore = "needs AMD's hipfile.h: see tests/abi/check"]
fn hipfile() {
    let folders = [fetched("HIP_INCLUDE"), fetched("HIPFILE_INCLUDE")].join(":");
    files(1).assert_true_of(&format!("{HIP}#include <hipfile.h>"), &folders);
}
