//! Reads back the parts of a profile that the tests look at. It shares no code with the crate.

use std::io::Read;

use prost::Message;

#[derive(Message)]
pub struct Profile {
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    pub strings: Vec<String>,
    #[prost(int64, tag = "12")]
    pub period: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
}

#[derive(Message)]
struct Location {
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
}

#[derive(Message)]
struct Function {
    #[prost(int64, tag = "2")]
    name: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Figures {
    pub objects: usize,
    pub bytes: usize,
    pub live_objects: usize,
    pub live_bytes: usize,
}

impl Profile {
    pub fn parse(gzipped: &[u8]) -> Self {
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(gzipped).read_to_end(&mut bytes).unwrap();
        Self::decode(&*bytes).unwrap()
    }

    pub fn now() -> Self {
        let mut gzipped = Vec::new();
        megablock::profile::dump(&mut gzipped).unwrap();
        Self::parse(&gzipped)
    }

    /// The names of each sample's functions, innermost first.
    pub fn stacks(&self) -> impl Iterator<Item = Vec<&str>> {
        self.samples.iter().map(|sample| {
            let lines = sample.locations.iter().flat_map(|&id| &self.locations[id as usize - 1].lines);
            lines
                .map(|line| &*self.strings[self.functions[line.function as usize - 1].name as usize])
                .collect()
        })
    }

    /// The sum of the samples that have a function with this in its name.
    pub fn under(&self, name: &str) -> Figures {
        let is_under = |stack: &Vec<&str>| stack.iter().any(|function| function.contains(name));
        let samples: Vec<_> = self.stacks().zip(&self.samples).filter(|(stack, _)| is_under(stack)).collect();
        let sum = |index| {
            samples.iter().map(|(_, sample)| usize::try_from(sample.values[index as usize]).unwrap()).sum()
        };
        Figures { objects: sum(0), bytes: sum(1), live_objects: sum(2), live_bytes: sum(3) }
    }
}

/// With 2,500 samples, this is five standard deviations.
#[track_caller]
pub fn assert_near(found: usize, truth: usize) {
    assert!(found.abs_diff(truth) <= truth / 10, "{found} for {truth}");
}
