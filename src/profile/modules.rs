//! The program and the libraries that sampled stacks have passed through.
#![allow(unsafe_code, reason = "reads the loaded ELF images")]

use std::ffi::{CStr, OsStr};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use addr2line::gimli::{self, BaseAddresses, EhFrameHdr};
use framehop::ExplicitModuleSectionInfo;
use libc::Elf64_Phdr;
use object::NativeEndian;
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::NoteIterator;
use once_cell::race::OnceBox;

use super::chain::Chain;
use super::fallible;
use crate::process;
use crate::sys::process::auxiliary_value;
use crate::sys::{elf, memory};

static MODULES: Chain<Module> = Chain::new();
/// It is set before the first sample. A sample must not wait for the loader, whose lock a thread may hold while it waits
/// for the sampled one.
static FINDER: OnceBox<elf::ImageFinder> = OnceBox::new();

#[derive(Clone)]
pub(super) struct Module {
    pub path: PathBuf,
    pub is_program: bool,
    pub build_id: Vec<u8>,
    /// What is added to the file's addresses.
    pub bias: u64,
    /// The pages of its code, and where they start in the file.
    pub code: Range<u64>,
    pub offset: u64,
    pub tables: framehop::Module<&'static [u8]>,
}

pub(super) fn all() -> impl Iterator<Item = &'static Module> {
    MODULES.iter()
}

/// pprof takes the first mapping for the program.
pub(super) fn register_program() {
    FINDER.get_or_init(|| Box::new(elf::ImageFinder::new()));
    containing(auxiliary_value(libc::AT_ENTRY) as u64);
}

/// The module whose code has this address. It is registered if need be.
pub(super) fn containing(address: u64) -> Option<&'static Module> {
    let is_it = |module: &&Module| module.code.contains(&address);
    all().find(is_it).or_else(|| {
        let module = process::unless_forking(|| find_loaded(address))??;
        MODULES.find_or_add(|known| Some(known).filter(is_it), || Some(module.clone()))
    })
}

fn find_loaded(address: u64) -> Option<Module> {
    let program_headers = auxiliary_value(libc::AT_PHDR);
    let to_module = |elf::Image { bias, segments, path: name }: elf::Image<'_>| {
        let is_program = name.is_empty() || segments.as_ptr().addr() == program_headers;
        let image = Image { bias: bias as u64, segments, name, is_program };
        image.code().filter(|(code, _)| code.contains(&address)).map(|code| image.to_module(code))
    };
    // SAFETY: the address is the program's entry, or that of a call which is under way on this thread.
    unsafe { FINDER.get()?.with_image_at(address as usize, to_module) }
}

/// A file that stays loaded for `'a`.
struct Image<'a> {
    bias: u64,
    segments: &'a [Elf64_Phdr],
    name: &'a CStr,
    is_program: bool,
}

impl<'a> Image<'a> {
    fn of_type(&self, kind: u32) -> impl DoubleEndedIterator<Item = &'a Elf64_Phdr> + Clone {
        self.segments.iter().filter(move |segment| segment.p_type == kind)
    }

    fn code(&self) -> Option<(Range<u64>, u64)> {
        let mut code = self.of_type(libc::PT_LOAD).filter(|segment| segment.p_flags & libc::PF_X != 0);
        let (first, last, page) = (code.clone().next()?, code.next_back()?, memory::page_size() as u64);
        let [start, end] = [first.p_vaddr, last.p_vaddr + last.p_memsz].map(|at| self.bias.wrapping_add(at));
        Some((start / page * page..end.next_multiple_of(page), first.p_offset / page * page))
    }

    /// The bytes from one of the file's addresses to the end of its segment, unless those may change.
    fn bytes_from(&self, start: u64) -> Option<&'a [u8]> {
        let mut constant =
            self.of_type(libc::PT_LOAD).filter(|one| one.p_flags & (libc::PF_R | libc::PF_W) == libc::PF_R);
        let segment = constant.find(|one| start.wrapping_sub(one.p_vaddr) < one.p_filesz)?;
        let len = (segment.p_vaddr + segment.p_filesz - start) as usize;
        // SAFETY: the bytes lie in a segment that is loaded and read-only.
        Some(unsafe { std::slice::from_raw_parts(self.bias.wrapping_add(start) as *const u8, len) })
    }

    fn contents(&self, segment: &Elf64_Phdr) -> Option<&'a [u8]> {
        self.bytes_from(segment.p_vaddr)?.get(..segment.p_filesz as usize)
    }

    fn build_id(&self) -> Option<&'a [u8]> {
        self.of_type(libc::PT_NOTE).find_map(|segment| {
            let notes =
                NoteIterator::<FileHeader64<_>>::new(NativeEndian, segment.p_align, self.contents(segment)?);
            let mut notes = notes.ok()?.map_while(Result::ok);
            let id = notes
                .find(|note| note.name() == ELF_NOTE_GNU && note.n_type(NativeEndian) == NT_GNU_BUILD_ID);
            id.map(|note| note.desc())
        })
    }

    /// A library may be unloaded, so its bytes are copied.
    fn keep(&self, bytes: &'a [u8]) -> Option<&'static [u8]> {
        Some(if self.is_program {
            // SAFETY: the program is never unloaded.
            unsafe { &*std::ptr::from_ref(bytes) }
        } else {
            fallible::copy(bytes)?.leak()
        })
    }

    fn unwind_tables(&self) -> Option<ExplicitModuleSectionInfo<&'static [u8]>> {
        let segment = self.of_type(libc::PT_GNU_EH_FRAME).next()?;
        let (index, bases) =
            (self.contents(segment)?, BaseAddresses::default().set_eh_frame_hdr(segment.p_vaddr));
        let start = EhFrameHdr::new(index, gimli::NativeEndian)
            .parse(&bases, 8)
            .ok()?
            .eh_frame_ptr()
            .direct()
            .ok()?;
        // The tables' length is recorded nowhere in memory, and their index leads only to real entries.
        let tables = self.bytes_from(start)?;
        Some(ExplicitModuleSectionInfo {
            eh_frame_hdr_svma: Some(segment.p_vaddr..segment.p_vaddr + segment.p_filesz),
            eh_frame_hdr: Some(self.keep(index)?),
            eh_frame_svma: Some(start..start + tables.len() as u64),
            eh_frame: Some(self.keep(tables)?),
            ..Default::default()
        })
    }

    fn to_module(&self, (code, offset): (Range<u64>, u64)) -> Module {
        let name = OsStr::from_bytes(self.name.to_bytes());
        let path = if self.is_program { std::env::current_exe() } else { std::path::absolute(name) };
        let tables = self.unwind_tables().unwrap_or_default();
        Module {
            path: path.unwrap_or_else(|_| name.into()),
            is_program: self.is_program,
            build_id: self.build_id().unwrap_or_default().into(),
            bias: self.bias,
            tables: framehop::Module::new(String::new(), code.clone(), self.bias, tables),
            code,
            offset,
        }
    }
}
