//! Puts the sites, the modules and their symbols together as a pprof file.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::time::UNIX_EPOCH;

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::symbols::{Frame, Symbols};
use super::{leaf, modules, proto, sites};

/// In the order of `Site::figures`, and with the names of Go's heap profiles.
const SAMPLE_TYPES: [(&str, &str); 4] = [
    ("alloc_objects", "count"),
    ("alloc_space", "bytes"),
    ("inuse_objects", "count"),
    ("inuse_space", "bytes"),
];
const UNKNOWN: &str = "[unknown stack]";

/// What is known of an address.
#[derive(Default)]
struct Place {
    mapping: u64,
    frames: Vec<Frame>,
}

#[derive(Default)]
struct Builder {
    profile: proto::Profile,
    strings: HashMap<String, i64>,
    /// By symbol and file.
    functions: HashMap<(i64, i64), u64>,
    /// By address, and by how many of its inlined frames are left out.
    locations: HashMap<(u64, usize), u64>,
}

pub(super) fn gzipped(interval: usize) -> io::Result<Vec<u8>> {
    // Naming takes a while, so all figures are read first.
    let mut sites: Vec<_> = sites::all().map(|site| (&*site.stack, site.figures())).collect();
    sites.retain(|(_, figures)| *figures != [0; 4]);
    let addresses = sites.iter().flat_map(|(stack, _)| stack.iter());
    let mut places: BTreeMap<_, _> = addresses.map(|&address| (address, Place::default())).collect();
    let mut builder = Builder::new(interval);
    modules::all().for_each(|module| builder.add_module(module, &mut places));
    for (stack, figures) in sites {
        let locations = builder.locations_of(stack, &places);
        builder.profile.samples.push(proto::Sample { locations, values: figures.into() });
    }
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(&builder.profile.encode_to_vec())?;
    gzip.finish()
}

impl Builder {
    fn new(interval: usize) -> Self {
        let mut this = Self::default();
        this.string("");
        let mut value_type =
            |(name, unit)| proto::ValueType { name: this.string(name), unit: this.string(unit) };
        let (sample_types, period_type) = (SAMPLE_TYPES.map(&mut value_type), value_type(("space", "bytes")));
        (this.profile.sample_types, this.profile.period_type) = (sample_types.into(), Some(period_type));
        this.profile.period = interval as i64;
        this.profile.default_sample_type = this.string("inuse_space");
        this.profile.drop_frames = this.string(leaf::ALLOCATOR_PATTERN);
        this.profile.time_nanos = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64;
        this
    }

    fn string(&mut self, text: &str) -> i64 {
        self.strings.get(text).copied().unwrap_or_else(|| {
            self.profile.strings.push(text.into());
            *self.strings.entry(text.into()).or_insert(self.profile.strings.len() as i64 - 1)
        })
    }

    /// Adds its mapping, and names its addresses.
    fn add_module(&mut self, module: &modules::Module, places: &mut BTreeMap<u64, Place>) {
        let (id, symbols) = (self.profile.mappings.len() as u64 + 1, Symbols::of(module));
        // Otherwise pprof asks a server for the missing names, and gives up if that has none. The C library
        // always lacks a few, so only a stripped program is left to pprof.
        let mut has_functions = !module.is_program;
        for (&address, place) in places.range_mut(module.code.clone()) {
            let frames = symbols.as_ref().map(|symbols| symbols.frames(address)).unwrap_or_default();
            has_functions |= !frames.is_empty();
            *place = Place { mapping: id, frames };
        }
        let build_id: String = module.build_id.iter().map(|byte| format!("{byte:02x}")).collect();
        let mapping = proto::Mapping {
            id,
            start: module.code.start,
            end: module.code.end,
            offset: module.offset,
            file: self.string(&module.path.to_string_lossy()),
            build_id: self.string(&build_id),
            has_functions,
        };
        self.profile.mappings.push(mapping);
    }

    fn locations_of(&mut self, stack: &[u64], places: &BTreeMap<u64, Place>) -> Vec<u64> {
        let stack = stack.iter().map(|address| (*address, &places[address]));
        let depths = |place: &Place| 0..place.frames.len().max(1);
        let frames = stack.clone().flat_map(|(_, place)| depths(place).map(|depth| place.frames.get(depth)));
        let (mut skip, mut locations) = (leaf::frames_to_skip(&frames.collect::<Vec<_>>()), Vec::new());
        for (address, place) in stack {
            if depths(place).contains(&skip) {
                locations.push(self.location(address, place, skip));
            }
            skip = skip.saturating_sub(depths(place).len());
        }
        if locations.is_empty() {
            let frame = Frame { name: UNKNOWN.into(), ..Frame::default() };
            locations.push(self.location(0, &Place { mapping: 0, frames: vec![frame] }, 0));
        }
        locations
    }

    fn location(&mut self, address: u64, place: &Place, skip: usize) -> u64 {
        self.locations.get(&(address, skip)).copied().unwrap_or_else(|| {
            let line =
                |frame: &Frame| proto::Line { function: self.function(frame), line: frame.line.into() };
            let lines = place.frames.iter().skip(skip).map(line).collect();
            let id = self.profile.locations.len() as u64 + 1;
            self.profile.locations.push(proto::Location { id, mapping: place.mapping, address, lines });
            *self.locations.entry((address, skip)).or_insert(id)
        })
    }

    fn function(&mut self, frame: &Frame) -> u64 {
        let [name, system_name, file] =
            [&frame.name, &frame.symbol, &frame.file].map(|text| self.string(text));
        let functions = &mut self.profile.functions;
        *self.functions.entry((system_name, file)).or_insert_with(|| {
            functions.push(proto::Function { id: functions.len() as u64 + 1, name, system_name, file });
            functions.len() as u64
        })
    }
}
