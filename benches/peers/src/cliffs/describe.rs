//! Describes a pattern in one line.

use std::fmt::{Display, Formatter, Result};

use crate::pattern::{Call, Freer, KIB, Lifetime, MIB, Moment, Pattern, Phase, Schedule, Sizes, Writing};

struct Bytes(usize);

impl Display for Bytes {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let (unit, name) = match self.0 {
            MIB.. => (MIB, "MiB"),
            KIB.. => (KIB, "KiB"),
            _ => (1, "B"),
        };
        let decimals = usize::from(!self.0.is_multiple_of(unit));
        write!(out, "{:.decimals$} {name}", self.0 as f64 / unit as f64)
    }
}

impl Display for Call {
    fn fmt(&self, out: &mut Formatter) -> Result {
        match *self {
            Self::Malloc => write!(out, "malloc"),
            Self::Calloc => write!(out, "calloc"),
            Self::Aligned(alignment) => write!(out, "aligned({})", Bytes(alignment)),
            Self::ReallocBySteps(steps) => write!(out, "realloc in {steps} steps to"),
            Self::ReallocByDoubling => write!(out, "realloc by doubling to"),
        }
    }
}

impl Display for Sizes {
    fn fmt(&self, out: &mut Formatter) -> Result {
        if self.least < self.most {
            write!(out, "{}..", Bytes(self.least))?;
        }
        Bytes(self.most).fmt(out)
    }
}

impl Display for Writing {
    fn fmt(&self, out: &mut Formatter) -> Result {
        match *self {
            Self::Nothing => write!(out, "nothing"),
            Self::FirstByte => write!(out, "the first byte"),
            Self::Header => write!(out, "a header"),
            Self::Prefix(percent) => write!(out, "the first {percent}%"),
            Self::Stride(_) => write!(out, "a byte in each {}", Bytes(self.stride())),
            Self::All => write!(out, "all"),
        }
    }
}

impl Display for Phase {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let Self { call, sizes, writing, threads, forks, objects, rounds, .. } = *self;
        if !self.pause.is_zero() {
            write!(out, "pause {} ms, ", self.pause.as_millis())?;
        }
        write!(out, "{call} {sizes}, write {writing}")?;
        match self.moment {
            Moment::AtOnce => {}
            Moment::AfterBatch => write!(out, " after the batch")?,
            Moment::AtExit => write!(out, " at exit")?,
        }
        match self.lifetime {
            Lifetime::FreedAtOnce => write!(out, ", {rounds} freed at once")?,
            Lifetime::Fifo => write!(out, ", FIFO window of {objects} x {rounds}")?,
            Lifetime::Random => write!(out, ", random window of {objects} x {rounds}")?,
            Lifetime::Rounds => write!(out, ", {rounds} rounds of {objects}")?,
            Lifetime::Kept => write!(out, ", {objects} kept")?,
            Lifetime::Survivors(one_in) => write!(out, ", {rounds} rounds of {objects}, 1 in {one_in} kept")?,
        }
        match self.schedule {
            _ if threads == 1 => {}
            Schedule::Concurrent => write!(out, ", on each of {threads} threads")?,
            Schedule::InTurn => write!(out, ", on each of {threads} threads in turn")?,
        }
        match self.freer {
            Freer::Owner => {}
            Freer::Consumer => write!(out, ", freed by a consumer")?,
            Freer::Heir => write!(out, ", the last freed by the main thread")?,
        }
        if forks > 0 {
            write!(out, ", in each of {forks} forks")?;
        }
        Ok(())
    }
}

impl Display for Pattern {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let phases: Vec<_> = self.phases.iter().map(Phase::to_string).collect();
        write!(out, "{}", phases.join("; then "))?;
        if let Some(limit) = self.limit {
            write!(out, "; limit {}", Bytes(limit))?;
        }
        Ok(())
    }
}
