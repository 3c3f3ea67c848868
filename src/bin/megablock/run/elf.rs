//! What the dynamic loader would see in a file.

use std::fs::File;

use object::elf::{ET_DYN, FileHeader64, Machine, SHT_DYNSYM};
use object::read::elf::{FileHeader, ProgramHeader, Sym};
use object::{NativeEndian, ReadCache};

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
        let (data, endian) = (&ReadCache::new(file), NativeEndian);
        let header =
            FileHeader64::<NativeEndian>::parse(data).ok().filter(|header| header.endian().is_ok())?;
        let mut segments = header.program_headers(endian, data).ok()?.iter();
        let loader = segments.find_map(|segment| segment.interpreter(endian, data).ok()?);
        let symbols = header.sections(endian, data).and_then(|all| all.symbols(endian, data, SHT_DYNSYM));
        let symbols = symbols.unwrap_or_default();
        let defines = |name: &[u8]| {
            let mut defined = symbols.iter().filter(|symbol| !symbol.is_undefined(endian));
            defined.any(|symbol| symbols.symbol_name(endian, symbol) == Ok(name))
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
