//! Names the addresses of one module, from its file.

use std::fs::File;
use std::path::Path;

use addr2line::Loader;
use object::{Object, ReadCache};

use super::modules::Module;

/// One function at an address. There are several where calls were inlined.
#[derive(Clone, Default)]
pub(super) struct Frame {
    pub name: String,
    /// The name as the linker has it.
    pub symbol: String,
    pub file: String,
    pub line: u32,
    pub is_inlined: bool,
}

pub(super) struct Symbols {
    loader: Loader,
    bias: u64,
}

impl Symbols {
    /// Gives `None` if the file has gone, or has been replaced by another build.
    pub fn of(module: &Module) -> Option<Self> {
        let is_same = |path: &&Path| build_id_of(path).is_some_and(|id| id == module.build_id);
        // That link still leads to the program after a deployment has replaced it.
        let running = module.is_program.then_some(Path::new("/proc/self/exe"));
        let path = running.into_iter().chain([&*module.path]).find(is_same)?;
        Some(Self { loader: Loader::new(path).ok()?, bias: module.bias })
    }

    /// Innermost first. It is empty if the address has no name.
    pub fn frames(&self, address: u64) -> Vec<Frame> {
        let (address, mut frames) = (address.wrapping_sub(self.bias), Vec::new());
        let mut found = self.loader.find_frames(address).ok();
        while let Some(Ok(Some(frame))) = found.as_mut().map(|found| found.next()) {
            let symbol = frame.function.as_ref().and_then(|function| function.raw_name().ok());
            let (file, line) = frame.location.map_or((None, None), |location| (location.file, location.line));
            let (file, line) = (file.unwrap_or_default().into(), line.unwrap_or(0));
            frames.push(Frame {
                symbol: symbol.unwrap_or_default().into(),
                file,
                line,
                is_inlined: true,
                ..Frame::default()
            });
        }
        // Line tables alone have only short names, and a plain release build has none at all.
        let outermost = frames.pop().unwrap_or_default();
        let symbol = self.loader.find_symbol(address).map_or(outermost.symbol, String::from);
        frames.push(Frame { symbol, is_inlined: false, ..outermost });
        frames.retain(|frame| !frame.symbol.is_empty());
        for frame in &mut frames {
            frame.name = addr2line::demangle_auto(frame.symbol.as_str().into(), None).into();
        }
        frames
    }
}

/// It is empty for a file that has none.
fn build_id_of(path: &Path) -> Option<Vec<u8>> {
    let file = ReadCache::new(File::open(path).ok()?);
    Some(object::File::parse(&file).ok()?.build_id().ok()?.unwrap_or_default().into())
}
