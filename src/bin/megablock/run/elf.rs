//! What the dynamic loader would see in a file.
#![allow(unsafe_code, reason = "maps the file")]

use std::fs::File;

use object::NativeEndian;
use object::elf::{ET_DYN, FileHeader64, Machine, SHT_DYNSYM, gnu_hash, hash};
use object::read::elf::{FileHeader, ProgramHeader, Sym, VersionTable};

pub struct Elf {
    pub machine: Machine,
    pub is_shared: bool,
    pub loader: Option<String>,
    pub defines_malloc: bool,
    /// Only the loader itself does.
    pub is_loader: bool,
}

impl Elf {
    /// `None` for anything but a whole 64-bit file in this machine's byte order.
    pub fn read(file: File) -> Option<Self> {
        // SAFETY: the bytes are only parsed, with every bound checked. A program that is rewritten meanwhile could not start either.
        let mapped = unsafe { memmap2::Mmap::map(&file) }.ok()?;
        let data = &*mapped;
        let endian = NativeEndian;
        let header =
            FileHeader64::<NativeEndian>::parse(data).ok().filter(|header| header.endian().is_ok())?;
        let mut segments = header.program_headers(endian, data).ok()?.iter();
        let loader = segments.find_map(|segment| segment.interpreter(endian, data).ok()?);
        let sections = header.sections(endian, data).unwrap_or_default();
        let symbols = sections.symbols(endian, data, SHT_DYNSYM).unwrap_or_default();
        // A program may have hundreds of thousands of symbols, so this asks its hash table, as the loader does.
        let defines = |name: &[u8]| {
            let any = &VersionTable::default();
            let found = if let Ok(Some((table, _))) = sections.gnu_hash(endian, data) {
                table.find(endian, name, gnu_hash(name), None, &symbols, any)
            } else if let Ok(Some((table, _))) = sections.hash(endian, data) {
                table.find(endian, name, hash(name), None, &symbols, any)
            } else {
                None
            };
            found.is_some_and(|(_, symbol)| !symbol.is_undefined(endian))
        };
        Some(Self {
            machine: header.e_machine(endian),
            is_shared: header.e_type(endian) == ET_DYN,
            loader: loader.map(|path| String::from_utf8_lossy(path).into()),
            defines_malloc: defines(b"malloc"),
            is_loader: loader.is_none() && defines(b"_rtld_global"),
        })
    }
}
