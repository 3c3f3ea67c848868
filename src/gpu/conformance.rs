//! Checks `abi` against the vendors' own headers and libraries, which `tests/scripts/check-abi` fetches.

use super::abi::*;
use crate::dynamic::conformance::{Claims, fetched, layout};

const HIP: &str = "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>\n";

fn driver(flavour: usize) -> Claims {
    let mut claims = Claims::default();
    Driver::describe(&mut claims, flavour);
    PointerAttributes::describe(&mut claims, flavour);
    for (names, ours) in [
        (["CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory"], OUT_OF_MEMORY),
        (["CUDA_ERROR_NOT_READY", "hipErrorNotReady"], NOT_READY),
        (
            ["CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", "hipErrorHostMemoryAlreadyRegistered"],
            ALREADY_PINNED,
        ),
        (["CU_MEMHOSTREGISTER_PORTABLE", "hipHostRegisterPortable"], PIN_PORTABLE as Code),
        (["CU_STREAM_NON_BLOCKING", "hipStreamNonBlocking"], STREAM_NON_BLOCKING as Code),
        (["CU_EVENT_BLOCKING_SYNC", "hipEventBlockingSync"], EVENT_BLOCKING_SYNC as Code),
        (["CU_EVENT_DISABLE_TIMING", "hipEventDisableTiming"], EVENT_DISABLE_TIMING as Code),
        (["CU_STREAM_CAPTURE_MODE_RELAXED", "hipStreamCaptureModeRelaxed"], CAPTURE_RELAXED),
        (["CUDA_ERROR_NOT_SUPPORTED", "hipErrorNotSupported"], NOT_SUPPORTED),
        (["CU_POINTER_ATTRIBUTE_SYNC_MEMOPS", "HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS"], POINTER_SYNC_MEMOPS),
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
        (["CU_FILE_CUDA_DRIVER_ERROR", "hipFileHipDriverError"], RUNTIME_FAILED),
        (["CUFILEOP_BASE_ERR", "HIPFILE_BASE_ERR"], FILE_CODES),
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
#[ignore = "needs NVIDIA's headers: run tests/scripts/check-abi"]
fn cuda_and_cufile() {
    let (folders, mut cuda) = (fetched("CUDA_INCLUDE"), driver(0));
    CudaContexts::describe(&mut cuda, 0);
    CudaAttributes::describe(&mut cuda, 0);
    CudaExport::describe(&mut cuda, 0);
    CudaContextFlags::describe(&mut cuda, 0);
    cuda.equal("CU_CTX_SYNC_MEMOPS", CONTEXT_SYNC_MEMOPS);
    cuda.equal("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR", COMPUTE_CAPABILITY_MAJOR);
    let fatal = "DEINITIALIZED ECC_UNCORRECTABLE NVLINK_UNCORRECTABLE CONTAINED ILLEGAL_ADDRESS LAUNCH_TIMEOUT \
        CONTEXT_IS_DESTROYED ASSERT HARDWARE_STACK_ERROR ILLEGAL_INSTRUCTION MISALIGNED_ADDRESS \
        INVALID_ADDRESS_SPACE INVALID_PC LAUNCH_FAILED TENSOR_MEMORY_LEAK MPS_CLIENT_TERMINATED EXTERNAL_DEVICE";
    cuda.equal("CUDA_ERROR_UNKNOWN", UNKNOWN);
    fatal.split(' ').zip(FATAL).for_each(|(name, ours)| cuda.equal(format_args!("CUDA_ERROR_{name}"), ours));
    cuda.equal("CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD", HANDLE_DMA_BUF);
    // The header renames a call that has a newer form, so a name that is a macro is a stale one.
    cuda.assert_none_is_renamed();
    cuda.assert_true_of(&with_streams_as_numbers("#include <cuda.h>", "CUstream"), &folders);

    let mut cufile = files(0);
    CuFileP2p::describe(&mut cufile, 0);
    for (name, ours) in [
        ("CU_FILE_NVME_SUPPORTED", STORAGE_NVME),
        (
            if cfg!(target_arch = "aarch64") {
                "CU_FILE_P2P_FLAG_C2C"
            } else {
                "CU_FILE_P2P_FLAG_PCI_P2PDMA"
            },
            P2P_FLAG,
        ),
        ("CU_FILE_NOMEM_ERROR", NO_MEMORY),
        ("CU_FILE_INTERNAL_BUF_REGISTER_ERROR", BUFFER_REGISTRATION_FAILED),
        ("CU_FILE_NVFS_INTERNAL_DRIVER_ERROR", NVIDIA_FS_FAILED),
        ("CU_FILE_BATCH_NOCOMPAT_ERROR", FALLBACK_IS_OFF),
    ] {
        cufile.equal(name, ours);
    }
    cufile.assert_true_of("#include <cufile.h>", &folders);
    cufile.assert_exported_by(&fetched("CUFILE_LIBRARY"));
}

#[test]
#[ignore = "needs AMD's runtime: run tests/scripts/check-abi"]
fn hip() {
    let mut claims = driver(1);
    HipDevices::describe(&mut claims, 0);
    HipSignals::describe(&mut claims, 0);
    HipLookup::describe(&mut claims, 0);
    claims.equal("hipMallocSignalMemory", SIGNAL_MEMORY);
    claims.equal("hipStreamWaitValueGte", WAIT_AT_LEAST);
    claims.assert_exported_by(&fetched("HIP_LIBRARY"));
    // Debian's header is older than these calls, which have the types of CUDA's.
    claims.except(&[
        "hipDrvGetErrorString",
        "hipLaunchHostFunc",
        "hipPointerSetAttribute",
        "hipGetProcAddress",
    ]);
    claims.assert_true_of(&with_streams_as_numbers(HIP, "hipStream_t"), &fetched("HIP_INCLUDE"));
}

#[test]
#[ignore = "needs AMD's runtime: run tests/scripts/check-abi"]
fn hsa() {
    let (mut claims, prefix) = (Claims::default(), fetched("HSA_PREFIX"));
    HsaExport::describe(&mut claims, 0);
    claims.assert_exported_by(&format!("{prefix}/lib/libhsa-runtime64.so.1"));
    claims.assert_true_of("#include <hsa/hsa_ext_amd.h>", &format!("{prefix}/include"));
}

#[test]
#[ignore = "needs AMD's hipfile.h: see tests/scripts/check-abi"]
fn hipfile() {
    let folders = [fetched("HIP_INCLUDE"), fetched("HIPFILE_INCLUDE")].join(":");
    let mut claims = files(1);
    HipFileVersion::describe(&mut claims, 0);
    HipFileStreams::describe(&mut claims, 0);
    claims.assert_true_of(&format!("{HIP}#include <hipfile.h>"), &folders);
}
