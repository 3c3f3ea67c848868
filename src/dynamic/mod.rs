//! Loads a vendor's library at run time, and fills a table of its functions.
#![allow(unsafe_code, reason = "loads libraries and takes their symbols on trust")]

#[cfg(test)]
pub(crate) mod conformance;

use std::error::Error;
use std::mem::ManuallyDrop;

/// It is never unloaded: these libraries have threads and exit handlers of their own.
pub(crate) struct Library {
    loaded: ManuallyDrop<libloading::Library>,
    pub name: &'static str,
}

impl Library {
    /// Loads the first that is there. The error names all that were looked for.
    ///
    /// # Safety
    ///
    /// Any library of these names is safe to load.
    pub unsafe fn open(names: &[&'static str]) -> Result<Self, String> {
        let mut telling = None;
        for &name in names {
            // SAFETY: the caller names only libraries that are safe to load.
            match unsafe { libloading::Library::new(name) } {
                Ok(loaded) => return Ok(Self { loaded: ManuallyDrop::new(loaded), name }),
                Err(error) => {
                    let text = error.source().map_or_else(|| error.to_string(), ToString::to_string);
                    let is_just_missing = text.starts_with(name) && text.contains("No such file");
                    telling = telling.or((!is_just_missing).then_some(text));
                }
            }
        }
        let names = names.join(", ");
        Err(telling
            .map_or(format!("looked in vain for {names}"), |text| format!("looked for {names}, but {text}")))
    }

    /// # Safety
    ///
    /// `F` is the symbol's type.
    pub unsafe fn find<F: Copy>(&self, symbol: &str) -> Result<F, String> {
        // SAFETY: the caller gives the symbol's type as `F`, and the library stays loaded.
        let found = unsafe { self.loaded.get::<F>(symbol) };
        found.map(|function| *function).map_err(|_| format!("{} is too old to have {symbol}", self.name))
    }
}

/// Declares a table of C functions. Each lists its symbol in every flavour of the library.
macro_rules! functions {
    ($visibility:vis struct $table:ident {
        $($field:ident = [$($symbol:literal),+]: fn($($argument:ty),*) $(-> $answer:ty)?;)*
    }) => {
        $visibility struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) $(-> $answer)?,)*
        }

        impl $table {
            /// # Safety
            ///
            /// The library is the one that the table describes, in that flavour.
            pub unsafe fn load(library: &$crate::dynamic::Library, flavour: usize) -> Result<Self, String> {
                // SAFETY: the caller passes the library that the table describes, in this flavour.
                // `tests/scripts/check-abi` compares the types with the headers.
                unsafe { Ok(Self { $($field: library.find([$($symbol),+][flavour])?,)* }) }
            }

            #[cfg(test)]
            pub fn describe(claims: &mut $crate::dynamic::conformance::Claims, flavour: usize) {
                $(claims.function([$($symbol),+][flavour], &[0 $(+ size_of::<$answer>())?, $(size_of::<$argument>()),*]);)*
            }
        }
    };
}

pub(crate) use functions;
