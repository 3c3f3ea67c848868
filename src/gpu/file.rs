//! A file that is registered with a GPU, and the choice of its route.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::device::Gpu;
use super::direct::Registered;
use super::error::{Error, ErrorKind};
use super::library::{DirectError, FileLibrary};
use super::settings::Policy;
use super::transfer::StagedCause;
use crate::storage::{DirectFile, KernelSupport, Verdict};

/// How to register a file. The defaults are those of [`Gpu::register`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FileOptions {
    policy: Policy,
    page_cache: bool,
    skip_checks: bool,
}

pub(super) struct Shared {
    pub gpu: Gpu,
    pub file: DirectFile,
    pub is_direct_only: bool,
    pub uses_page_cache: bool,
    direct_route: Result<Registered, StagedCause>,
    refusal: OnceLock<StagedCause>,
    /// Set once the vendor's library has moved some bytes.
    pub proven: OnceLock<()>,
}

/// A file that moves to and from one GPU's memory. Clones share it, and any thread may use it.
#[derive(Clone)]
pub struct GpuFile(pub(super) Arc<Shared>);

impl FileOptions {
    /// Which routes are allowed.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Stages everything through the page cache, which is quicker for a file that is there already.
    pub fn page_cache(self, page_cache: bool) -> Self {
        Self { page_cache, ..self }
    }

    /// Asks the vendor's library even if the storage or the kernel fails our checks, as for a file
    /// system that a later release supports.
    pub fn skip_checks(self, skip_checks: bool) -> Self {
        Self { skip_checks, ..self }
    }

    /// Chooses the file's route, and tells the vendor's library of the file if that is direct.
    ///
    /// # Errors
    ///
    /// If no descriptor is left, or the policy is direct only and there is no direct route.
    pub fn register(&self, gpu: &Gpu, file: &DirectFile) -> Result<GpuFile, Error> {
        gpu.0.context.runtime.check_process()?;
        let is_direct_only = match self.policy {
            Policy::Automatic => !gpu.0.compat.is_allowed && !self.page_cache,
            policy => policy == Policy::DirectOnly,
        };
        let direct_route = self.find_route(gpu, file, is_direct_only)?;
        let (gpu, file, refusal, proven) = (gpu.clone(), file.clone(), OnceLock::new(), OnceLock::new());
        let shared = Shared {
            gpu,
            file,
            is_direct_only,
            uses_page_cache: self.page_cache,
            direct_route,
            refusal,
            proven,
        };
        shared.direct_route().map(drop).or_else(|cause| shared.allow_staging(cause))?;
        Ok(GpuFile(Arc::new(shared)))
    }

    fn find_route(
        &self,
        gpu: &Gpu,
        file: &DirectFile,
        is_direct_only: bool,
    ) -> Result<Result<Registered, StagedCause>, Error> {
        if self.policy == Policy::StagedOnly || self.page_cache {
            return Ok(Err(StagedCause::Policy));
        } else if let Some(variable) = &gpu.0.compat.forced_by {
            return Ok(Err(StagedCause::Variable { name: variable.clone() }));
        }
        let (vendor, check) = (gpu.info().vendor, file.check()?);
        let storage = check.judge(vendor);
        let worst_to_try = if is_direct_only { Verdict::Unverified } else { Verdict::Direct };
        if storage.verdict > worst_to_try && !self.skip_checks {
            return Ok(Err(StagedCause::Storage { reason: storage.reasons.join(". ") }));
        }
        // Reading the kernel's symbols takes a tenth of a second.
        static KERNEL: OnceLock<KernelSupport> = OnceLock::new();
        let kernel = KERNEL.get_or_init(KernelSupport::read);
        if !self.skip_checks
            && let Some(cause) = gpu.info().obstacle(kernel, &storage)
        {
            return Ok(Err(cause));
        }
        let file_system = check.file_system.map(|system| system.name).unwrap_or_default();
        match FileLibrary::of(vendor)
            .map(|library| Registered::new(library, &gpu.0.context, kernel, file, file_system))
        {
            Err(problem) => Ok(Err(StagedCause::Library { reason: problem.into() })),
            Ok(Err(DirectError::Refused(reason))) => Ok(Err(StagedCause::Refused { reason })),
            Ok(Err(DirectError::Failed(error))) => Err(error),
            Ok(Ok(registered)) => Ok(Ok(registered)),
        }
    }
}

impl Shared {
    pub fn direct_route(&self) -> Result<&Registered, &StagedCause> {
        self.refusal.get().map_or(self.direct_route.as_ref(), Err)
    }

    /// Returns the registration, even if the direct route was refused after a transfer chose it.
    pub fn registered(&self) -> &Registered {
        self.direct_route.as_ref().expect("a transfer has chosen the direct route")
    }

    pub fn remember(&self, refusal: String) -> &StagedCause {
        self.refusal.get_or_init(|| StagedCause::Refused { reason: refusal })
    }

    pub fn allow_staging(&self, cause: &StagedCause) -> Result<(), Error> {
        if !self.is_direct_only {
            return Ok(());
        }
        let action = format_args!("use the direct route for {}", self.file.path().display());
        let fix = "to allow staging, choose the automatic policy and unset *_ALLOW_COMPAT_MODE";
        Err(Error::new(ErrorKind::NoDirectRoute, action, format_args!("{cause} ({fix})")))
    }
}

impl Gpu {
    /// Registers a file with the automatic policy. [`GpuFile::options`] has the other ways.
    ///
    /// # Errors
    ///
    /// As for [`FileOptions::register`].
    pub fn register(&self, file: &DirectFile) -> Result<GpuFile, Error> {
        GpuFile::options().register(self, file)
    }
}

impl GpuFile {
    /// The ways to register a file.
    pub fn options() -> FileOptions {
        FileOptions::default()
    }

    /// The file itself, for its size and for syncing.
    #[must_use]
    pub fn file(&self) -> &DirectFile {
        &self.0.file
    }

    /// What the offset and the length of a request must be multiples of for all of it to go direct.
    #[must_use]
    pub fn alignment(&self) -> usize {
        self.file().block_size()
    }

    /// What the GPU address of such a request must be a multiple of. [`read_scatter`](Self::read_scatter) needs
    /// neither alignment.
    #[must_use]
    pub fn memory_alignment(&self) -> usize {
        self.file().memory_alignment()
    }

    /// Why even aligned transfers are staged, if they are.
    #[must_use]
    pub fn staged_cause(&self) -> Option<&StagedCause> {
        self.0.direct_route().err()
    }
}

impl fmt::Debug for GpuFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuFile")
            .field("path", &self.file().path())
            .field("staged_cause", &self.staged_cause())
            .finish()
    }
}
