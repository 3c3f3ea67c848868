//! Whether the loader would preload a library into a program. Where it would not, it mostly says nothing.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{getgid, getuid};

use super::elf::Elf;

/// The kernel's limits on a script's first line, and on scripts that interpret scripts.
const LINE: u64 = 256;
const MOST_SCRIPTS: usize = 5;

/// Gives the reason why it would not.
pub fn examine(program: &Path, library: &Elf) -> Result<(), String> {
    let mut path = program.to_owned();
    for _ in 0..MOST_SCRIPTS {
        let it = if path == program { "it".into() } else { format!("its interpreter {path:?}") };
        let mut start = Vec::new();
        // A program that may be run but not read can still be set-user-ID.
        let file =
            File::open(&path).and_then(|file| (&file).take(LINE).read_to_end(&mut start).map(|_| file));
        if let Some(interpreter) = interpreter_in(&start) {
            path = interpreter;
            if !path.is_file() {
                return Err(format!("its interpreter {path:?} does not exist"));
            }
            continue;
        }
        if let Some(privilege) = privilege_of(&path) {
            return Err(format!(
                "{it} {privilege}, so the loader ignores LD_PRELOAD; start `megablock run` with that privilege, or link \
                 the program with libmegablock_malloc"
            ));
        }
        let Some(file) = file.ok().filter(|_| start.starts_with(b"\x7fELF")) else { break };
        let elf = Elf::read(file).filter(|elf| elf.machine == library.machine);
        let elf =
            elf.ok_or(format!("{it} is cut short, or built for another kind of machine than the library"))?;
        return match elf.loader {
            None if !elf.is_loader => Err(format!(
                "{it} is a static program, which loads no library; link it with libmegablock_malloc.a"
            )),
            Some(loader) if loader.contains("musl") => {
                Err(format!("{it} uses musl, and the library needs glibc"))
            }
            _ if elf.defines_malloc => {
                Err(format!("{it} has a malloc of its own, which comes before any library's"))
            }
            _ => Ok(()),
        };
    }
    Ok(())
}

/// For `#!/usr/bin/env NAME`, that is the program which `env` finds.
fn interpreter_in(start: &[u8]) -> Option<PathBuf> {
    let line = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let mut words = line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty());
    let first = Path::new(OsStr::from_bytes(words.next()?));
    let name = words
        .find(|word| !word.starts_with(b"-") && !word.contains(&b'='))
        .filter(|_| first.ends_with("env"));
    Some(name.and_then(|name| which::which(OsStr::from_bytes(name)).ok()).unwrap_or_else(|| first.into()))
}

/// What would make the kernel start the program in the loader's secure mode.
fn privilege_of(path: &Path) -> Option<&'static str> {
    if statvfs(path).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOSUID)) {
        return None;
    }
    let file = path.metadata().ok()?;
    let may_change_ids = nix::sys::prctl::get_no_new_privs() != Ok(true);
    let has = |bits| may_change_ids && file.mode() & bits == bits;
    if has(libc::S_ISUID) && file.uid() != getuid().as_raw() {
        Some("is set-user-ID")
    } else if has(libc::S_ISGID | libc::S_IXGRP) && file.gid() != getgid().as_raw() {
        Some("is set-group-ID")
    } else {
        let capabilities = xattr::get_deref(path, "security.capability").ok()?;
        capabilities.filter(|_| !getuid().is_root()).map(|_| "has file capabilities")
    }
}
