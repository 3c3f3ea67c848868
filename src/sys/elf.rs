//! The program and its libraries as they lie in memory, and their dynamic symbols.
//!
//! Unlike `dlsym`, a look-up here searches one file alone, allocates nothing and leaves `dlerror` as it was.
#![allow(unsafe_code, reason = "reads the loaded ELF images")]

use core::ffi::CStr;
use core::ops::Range;

use libc::{Elf64_Phdr, Elf64_Sym};

const DT_NULL: usize = 0;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const SHN_UNDEF: u16 = 0;
const STT_OBJECT: u8 = 1;
const STT_FUNC: u8 = 2;

/// A file that stays loaded for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct Image<'a> {
    /// What is added to the file's addresses.
    pub(crate) bias: usize,
    pub(crate) segments: &'a [Elf64_Phdr],
    /// The program's own is empty.
    pub(crate) path: &'a CStr,
}

/// Calls `visit` with each loaded file in the order of loading, the program first, until it gives an answer.
/// This takes a lock of the loader's.
pub fn find_image<R>(mut visit: impl FnMut(Image<'_>) -> Option<R>) -> Option<R> {
    type Visitor<'v> = &'v mut dyn FnMut(Image<'_>) -> bool;
    unsafe extern "C" fn callback(info: *mut libc::dl_phdr_info, _: usize, visit: *mut libc::c_void) -> i32 {
        // SAFETY: the loader passes a record of a file that it cannot unload during the callback, and the
        // argument that it was given.
        unsafe {
            let info = &*info;
            // A static program allocates before it has filled in its own record.
            if info.dlpi_phdr.is_null() {
                return 0;
            }
            let image = Image {
                bias: info.dlpi_addr as usize,
                segments: core::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
                path: if info.dlpi_name.is_null() { c"" } else { CStr::from_ptr(info.dlpi_name) },
            };
            (*visit.cast::<Visitor<'_>>())(image).into()
        }
    }
    let mut answer = None;
    let mut visitor: Visitor<'_> = &mut |image| {
        answer = visit(image);
        answer.is_some()
    };
    // SAFETY: the argument has the type that the callback expects, and outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(callback), (&raw mut visitor).cast()) };
    answer
}

/// Finds the file that an address lies in.
#[cfg(feature = "profile")]
#[derive(Clone, Copy)]
pub(crate) struct ImageFinder {
    /// `_dl_find_object`, which takes no lock. glibc has it from 2.35.
    find_object: Option<FindObject>,
}

#[cfg(feature = "profile")]
type FindObject = unsafe extern "C" fn(usize, *mut FoundObject) -> libc::c_int;

/// glibc's `struct dl_find_object`, and the public start of its `struct link_map`.
#[cfg(feature = "profile")]
#[repr(C)]
struct FoundObject {
    flags: u64,
    start: *const libc::Elf64_Ehdr,
    end: usize,
    link_map: *const LinkMap,
    rest: [u64; 12],
}

#[cfg(feature = "profile")]
#[repr(C)]
struct LinkMap {
    bias: usize,
    path: *const libc::c_char,
}

#[cfg(feature = "profile")]
impl ImageFinder {
    /// This takes a lock of the loader's.
    pub fn new() -> Self {
        let found = find_image(|image| image.is_glibc().then(|| image.address_of(c"_dl_find_object")));
        let address = found.flatten().unwrap_or(0);
        // SAFETY: the function has this type, and zero is `None`.
        let find_object = unsafe { core::mem::transmute::<usize, Option<FindObject>>(address) };
        Self { find_object }
    }

    /// Calls `visit` with the file. For the program itself, and with an older C library, this takes the loader's lock.
    ///
    /// # Safety
    ///
    /// The file stays loaded meanwhile, as one does that has a frame on the calling thread's stack.
    pub unsafe fn with_image_at<R>(
        self,
        addr: usize,
        mut visit: impl FnMut(Image<'_>) -> Option<R>,
    ) -> Option<R> {
        if let Some(find_object) = self.find_object {
            // SAFETY: the record may be zeroed, and is at least as long as glibc's. The loader fills it in with the
            // start of a loaded segment and with its own record of the file, which both stay while the file does.
            unsafe {
                let mut found: FoundObject = core::mem::zeroed();
                if find_object(addr, &raw mut found) != 0 {
                    return None;
                }
                if let Some(image) = found.library() {
                    return visit(image);
                }
            }
        }
        find_image(|image| image.segment_at(addr).and_then(|_| visit(image)))
    }
}

#[cfg(feature = "profile")]
impl FoundObject {
    /// The file, if it is a library whose first page has its headers.
    ///
    /// # Safety
    ///
    /// The loader has filled this in, and the file stays loaded for as long as this is borrowed.
    unsafe fn library(&self) -> Option<Image<'_>> {
        const SMALLEST_PAGE: usize = 4096;
        // SAFETY: the link map and its path are the loader's, and a segment starts with a page that can be read.
        let (link_map, path, header) =
            unsafe { (&*self.link_map, CStr::from_ptr((*self.link_map).path), self.start.read_unaligned()) };
        let (offset, count) = (header.e_phoff as usize, usize::from(header.e_phnum));
        let has_headers = header.e_ident.starts_with(b"\x7fELF")
            && offset.saturating_add(count * size_of::<Elf64_Phdr>()) <= SMALLEST_PAGE;
        if path.is_empty() || !has_headers {
            return None;
        }
        // SAFETY: the headers lie in that first page.
        let segments = unsafe { core::slice::from_raw_parts(self.start.byte_add(offset).cast(), count) };
        Some(Image { bias: link_map.bias, segments, path })
    }
}

impl<'a> Image<'a> {
    /// Whether the file's name, without its folders, starts with `prefix`.
    pub(crate) fn is_named(&self, prefix: &[u8]) -> bool {
        self.path.to_bytes().rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(prefix))
    }

    pub(crate) fn is_glibc(&self) -> bool {
        self.is_named(b"libc.so.")
    }

    /// Whether this crate's code lies in the file.
    pub(crate) fn is_ours(&self) -> bool {
        self.segment_at(Self::is_ours as *const () as usize).is_some()
    }

    pub(crate) fn addresses_of(&self, segment: &Elf64_Phdr) -> Range<usize> {
        let start = self.bias.wrapping_add(segment.p_vaddr as usize);
        start..start + segment.p_memsz as usize
    }

    pub(crate) fn segment_at(&self, addr: usize) -> Option<&'a Elf64_Phdr> {
        let is_it = |one: &&Elf64_Phdr| one.p_type == libc::PT_LOAD && self.addresses_of(one).contains(&addr);
        self.segments.iter().find(is_it)
    }

    /// The address of a table that the dynamic section names.
    fn table(&self, tag: usize) -> Option<usize> {
        let dynamic = self.segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC)?;
        let entries = self.addresses_of(dynamic).step_by(size_of::<[usize; 2]>());
        // SAFETY: the segment is loaded, and consists of pairs of a tag and a value.
        let entries = entries.map(|entry| unsafe { (entry as *const [usize; 2]).read() });
        let [_, value] = entries.take_while(|entry| entry[0] != DT_NULL).find(|entry| entry[0] == tag)?;
        // The loader has added the bias only where the section is writable.
        [value, value.wrapping_add(self.bias)].into_iter().find(|&addr| self.segment_at(addr).is_some())
    }

    /// Calls `visit` with the file's definition of a name, in each of its versions. A file without GNU's hash
    /// table seems to define nothing.
    pub(crate) fn for_each_definition(&self, name: &CStr, mut visit: impl FnMut(*const Elf64_Sym)) {
        let [Some(hashes), Some(symbols), Some(names)] =
            [DT_GNU_HASH, DT_SYMTAB, DT_STRTAB].map(|tag| self.table(tag))
        else {
            return;
        };
        let step = |hash: u32, &byte: &u8| hash.wrapping_mul(33).wrapping_add(byte.into());
        let hash = name.to_bytes().iter().fold(5381, step);
        // SAFETY: these are the reads by which the loader itself searches the file. The table is four words, a
        // filter, the first symbol of each bucket, and each symbol's hash, which is odd at a bucket's end.
        unsafe {
            let [bucket_count, first_hashed, filter_len, _] = (hashes as *const [u32; 4]).read();
            let buckets = (hashes as *const u32).add(4 + 2 * filter_len as usize);
            let Some(bucket) = hash.checked_rem(bucket_count) else { return };
            let first = buckets.add(bucket as usize).read();
            if first == 0 {
                return;
            }
            for index in first.. {
                let its_hash = buckets.add((bucket_count + index - first_hashed) as usize).read();
                let symbol = (symbols as *const Elf64_Sym).add(index as usize);
                if its_hash | 1 == hash | 1
                    && (*symbol).st_shndx != SHN_UNDEF
                    && CStr::from_ptr((names + (*symbol).st_name as usize) as *const _) == name
                {
                    visit(symbol);
                }
                if its_hash & 1 == 1 {
                    break;
                }
            }
        }
    }

    /// The address of a plain function or a variable that the file itself defines and exports.
    #[must_use]
    pub fn address_of(&self, name: &CStr) -> Option<usize> {
        let mut found = None;
        self.for_each_definition(name, |symbol| {
            // SAFETY: it is an entry of the file's symbol table.
            let symbol = unsafe { symbol.read() };
            if matches!(symbol.st_info & 0xf, STT_FUNC | STT_OBJECT) {
                found = Some(self.bias.wrapping_add(symbol.st_value as usize));
            }
        });
        found
    }
}
