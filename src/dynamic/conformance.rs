//! Writes what our bindings assume as C++ assertions, and compiles them against the real headers.

use std::fmt::{Display, Write};
use std::process::Command;

const PRELUDE: &str = "#include <array>\n#include <cstddef>\n\
    template <class T> constexpr size_t size = sizeof(T);\n\
    template <> constexpr size_t size<void> = 0;\n\
    template <class R, class... A> constexpr auto sizes(R (*)(A...)) { return std::array{size<R>, size<A>...}; }\n";

#[derive(Default)]
pub(crate) struct Claims {
    assertions: String,
    symbols: Vec<&'static str>,
}

/// A path that `tests/scripts/check-abi` has set.
pub(crate) fn fetched(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; run tests/scripts/check-abi"))
}

impl Claims {
    pub fn equal(&mut self, theirs: impl Display, ours: impl Display) {
        writeln!(self.assertions, "static_assert((long long)({theirs}) == {ours});").unwrap();
    }

    /// `sizes` are those of the answer and of each argument.
    pub fn pointer(&mut self, of_type: impl Display, sizes: &[usize]) {
        let sizes: String = sizes.iter().map(|size| format!("size_t({size}),")).collect();
        self.equal(format_args!("sizes(({of_type})nullptr) == std::array{{{sizes}}}"), 1);
    }

    pub fn function(&mut self, symbol: &'static str, sizes: &[usize]) {
        self.pointer(format_args!("decltype(&::{symbol})"), sizes);
        self.symbols.push(symbol);
    }

    pub fn assert_none_is_renamed(&mut self) {
        self.symbols
            .iter()
            .for_each(|name| writeln!(self.assertions, "#ifdef {name}\n#error {name}\n#endif").unwrap());
    }

    pub fn except(&mut self, symbols: &[&str]) {
        let kept = self.assertions.lines().filter(|line| !symbols.iter().any(|symbol| line.contains(symbol)));
        self.assertions = kept.collect::<Vec<_>>().join("\n");
    }

    pub fn assert_exported_by(&self, library: &str) {
        let listing = Command::new("nm").args(["-D", "--defined-only", library]).output().unwrap().stdout;
        let listing = String::from_utf8(listing).unwrap();
        let exports: Vec<_> = listing.split(|letter: char| letter.is_whitespace() || letter == '@').collect();
        let missing: Vec<_> = self.symbols.iter().filter(|symbol| !exports.contains(symbol)).collect();
        assert!(!self.symbols.is_empty() && missing.is_empty(), "{library} lacks {missing:?}");
    }

    /// `head` has the includes. `folders` is a list of where they are, like `PATH`.
    pub fn assert_true_of(&self, head: &str, folders: &str) {
        let source = tempfile::NamedTempFile::with_suffix(".cpp").unwrap();
        std::fs::write(&source, format!("{head}\n{PRELUDE}{}", self.assertions)).unwrap();
        let mut compiler = Command::new("c++");
        compiler
            .args(["-std=c++20", "-fsyntax-only", "-w", "-D__HIP_DISABLE_CPP_FUNCTIONS__"])
            .arg(source.path())
            .env("CPATH", folders);
        let output = compiler.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

/// Claims the offset and size of each field but filler, and the size of a struct that is `whole`.
macro_rules! layout {
    ($claims:expr, $extent:ident $ours:ty = $theirs:expr, { $($field:ident $(= $name:literal)?),* }) => {{
        fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
            size_of::<F>()
        }
        if stringify!($extent) == "whole" {
            $claims.equal(format_args!("sizeof({})", $theirs), size_of::<$ours>());
        }
        $(if let Some(name) = [stringify!($field) $(, $name)?].last().filter(|name| !name.starts_with('_')) {
            $claims.equal(format_args!("offsetof({}, {name})", $theirs), std::mem::offset_of!($ours, $field));
            $claims.equal(format_args!("sizeof((({}*)0)->{name})", $theirs), size_of_field(|it: &$ours| &it.$field));
        })*
    }};
}

pub(crate) use layout;
