//! `AsRawFd` for the types that event loops watch. mio and tokio's `AsyncFd` ask for it.

macro_rules! raw_fd_from_as_fd {
    ($($type:ty),*) => {$(
        /// As [`AsFd`](std::os::fd::AsFd).
        impl std::os::fd::AsRawFd for $type {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                std::os::fd::AsRawFd::as_raw_fd(&std::os::fd::AsFd::as_fd(self))
            }
        }
    )*};
}

pub(crate) use raw_fd_from_as_fd;
