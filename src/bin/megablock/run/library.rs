//! Finds the library to preload. The loader would only warn of a bad one, and run the program without it.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::elf::Elf;
use crate::output::Failure;

const NAME: &str = "libmegablock_malloc.so";

pub struct Library {
    path: PathBuf,
    pub elf: Elf,
}

pub fn find(given: Option<&Path>) -> Result<Library, Failure> {
    let path = match given {
        Some(folder) if folder.is_dir() => folder.join(NAME),
        Some(file) => file.into(),
        None => search()?,
    };
    let refusal = |why: &dyn std::fmt::Display| format!("cannot preload {}: {why}", path.display());
    let absolute = path.canonicalize().map_err(|error| refusal(&error))?;
    let file =
        absolute.is_file().then(|| File::open(&absolute)).transpose().map_err(|error| refusal(&error))?;
    let elf =
        file.and_then(Elf::read).filter(|elf| elf.is_shared && elf.loader.is_none() && elf.defines_malloc);
    let elf = elf
        .ok_or_else(|| refusal(&format_args!("it is no 64-bit shared library with a malloc; name {NAME}")))?;
    if absolute.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte)) {
        return Err(refusal(
            &"LD_PRELOAD takes no path with a space, a colon or a dollar sign; copy it elsewhere",
        )
        .into());
    }
    Ok(Library { path: absolute, elf })
}

fn search() -> Result<PathBuf, Failure> {
    let beside = std::env::current_exe()?.with_file_name(NAME);
    let in_prefix = beside.ancestors().nth(2).map(|prefix| prefix.join("lib").join(NAME));
    let system = ["/usr/local/lib", "/usr/lib"].map(|folder| Path::new(folder).join(NAME));
    [beside.clone()].into_iter().chain(in_prefix).chain(system).find(|path| path.exists()).ok_or_else(|| {
        format!(
            "cannot find {NAME}: build it with `cargo build --release -p megablock-malloc`, and copy it to {} or name \
             it with --library",
            beside.display()
        )
        .into()
    })
}

impl Library {
    /// The first library that has a `malloc` wins.
    pub fn before_other_preloads(&self) -> OsString {
        let mut all = OsString::from(&self.path);
        if let Some(others) = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
            all.push(":");
            all.push(others);
        }
        all
    }
}
