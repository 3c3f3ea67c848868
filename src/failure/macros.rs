//! The macros that write the error types.
//!
//! `error_interface!` gives a type its methods and conversions. `error_type!` declares a layer's opaque type,
//! around a [`Report`](super::Report), and gives it that interface.

/// Gives an error type `kind`, `raw_os_error`, `source`, `Debug` and its conversion to `io::Error`.
macro_rules! error_interface {
    ($error:ty, $this:ident => kind: $kind_type:ty = $kind:expr, io_kind: $io_kind:expr, source: $source:expr) => {
        impl $error {
            /// The kind of error.
            #[must_use]
            pub fn kind(&self) -> $kind_type {
                let $this = self;
                $kind
            }

            /// The kernel's error number, if one is among the error's sources.
            #[must_use]
            pub fn raw_os_error(&self) -> Option<i32> {
                crate::failure::io_error_in(self)?.raw_os_error()
            }
        }

        /// The kind and the message. An error that leaves `main` is printed in this form, and must name its fix.
        impl std::fmt::Debug for $error {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{:?}: {self}", self.kind())
            }
        }

        impl crate::failure::Cause for $error {
            fn io_kind(&self) -> std::io::ErrorKind {
                let $this = self;
                $io_kind
            }
        }

        impl std::error::Error for $error {
            fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
                #[allow(unused_variables, reason = "a type may have no source")]
                let $this = self;
                $source
            }
        }

        impl From<$error> for std::io::Error {
            /// Keeps the kind. `get_ref` and `downcast` give the error itself back.
            fn from(error: $error) -> Self {
                Self::new(crate::failure::Cause::io_kind(&error), error)
            }
        }
    };
}

/// Declares `Error`, for the `ErrorKind` in scope. That has a method `io_kind`, which gives `Other` to leave
/// the choice to the source.
macro_rules! error_type {
    ($(#[$doc:meta])*) => {
        $(#[$doc])*
        /// `Display` says what was tried, what stopped it and what to change.
        #[derive(Clone)]
        pub struct Error(std::sync::Arc<crate::failure::Report<ErrorKind>>);

        #[allow(dead_code, reason = "not every layer needs each")]
        impl Error {
            pub(crate) fn new(
                kind: ErrorKind,
                action: impl std::fmt::Display,
                problem: impl std::fmt::Display,
            ) -> Self {
                Self::told(kind, format_args!("cannot {action}: {problem}"))
            }

            /// For a message that is a whole sentence already.
            pub(crate) fn told(kind: ErrorKind, message: impl std::fmt::Display) -> Self {
                Self(crate::failure::Report::new(kind, kind.io_kind(), message).into())
            }

            /// For an error of a lower layer, whose message and `io::ErrorKind` it keeps.
            pub(crate) fn wrapping(kind: ErrorKind, lower: impl crate::failure::Cause) -> Self {
                let (mut error, io_kind) = (Self::told(kind, &lower), lower.io_kind());
                if io_kind != std::io::ErrorKind::Other {
                    error.report_mut().io_kind = io_kind;
                }
                error.caused_by(lower)
            }

            pub(crate) fn caused_by(mut self, source: impl crate::failure::Cause) -> Self {
                let report = self.report_mut();
                if report.io_kind == std::io::ErrorKind::Other {
                    report.io_kind = source.io_kind();
                }
                report.source = Some(std::sync::Arc::new(source));
                self
            }

            /// Adds a clause to the message.
            pub(crate) fn advising(mut self, fix: &str) -> Self {
                self.report_mut().message.extend(["; ", fix]);
                self
            }

            fn report_mut(&mut self) -> &mut crate::failure::Report<ErrorKind> {
                std::sync::Arc::make_mut(&mut self.0)
            }
        }

        impl std::fmt::Display for Error {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&self.0.message)
            }
        }

        crate::failure::error_interface!(Error, this =>
            kind: ErrorKind = this.0.kind,
            io_kind: this.0.io_kind,
            source: this.0.source.as_deref().map(|source| source as _)
        );
    };
}

pub(crate) use {error_interface, error_type};
