//! Runs many requests at once: their direct ranges on threads, then the rest in one pipeline.

use std::thread;

use parking_lot::Mutex;

use super::request::Routes;
use super::{Error, Gpu, Request, Transfer, staged};

/// Direct ranges run on up to this many threads. The vendors' batch APIs are not used, because
/// hipFile's batches never complete and cuFile's may fall back.
const MAX_DIRECT_THREADS: usize = 8;

type Outcome = Result<Transfer, Error>;

/// Adds the result of one part to the outcome of its request. The first error is kept.
pub(super) fn merge(outcome: &mut Outcome, part: Outcome) {
    match (outcome.as_mut(), part) {
        (Ok(transfer), Ok(part)) => *transfer += part,
        (Ok(_), Err(error)) => *outcome = Err(error),
        (Err(_), _) => {}
    }
}

fn run_direct(work: Vec<(&Request, &mut Routes, &mut Outcome)>) {
    let (helpers, work) =
        (work.len().min(MAX_DIRECT_THREADS).saturating_sub(1), Mutex::new(work.into_iter()));
    let next = || work.lock().next();
    let serve = || {
        while let Some((request, routes, outcome)) = next() {
            *outcome = request.run_direct(routes);
        }
    };
    thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        (0..helpers)
            .for_each(|_| _ = thread::Builder::new().name("megablock-gpu".into()).spawn_scoped(scope, serve));
        serve();
    });
}

impl Gpu {
    /// Runs any number of requests, on any of this GPU's files, together and in no set order. It
    /// waits for all, and gives their results in the order of the requests. One's failure does not
    /// stop the others. Writes to different bytes are safe together, even within one block.
    #[must_use = "any request may have failed"]
    pub fn batch(&self, requests: &[Request]) -> Vec<Result<Transfer, Error>> {
        let plan = |request: &Request| match request.routes(self, None) {
            Ok(routes) => (Some(routes), Ok(Transfer::default())),
            Err(error) => (None, Err(error)),
        };
        let (mut routes, mut outcomes): (Vec<_>, Vec<_>) = requests.iter().map(plan).unzip();
        let each = requests.iter().zip(&mut routes).zip(&mut outcomes);
        let direct = each.filter_map(|((request, routes), outcome)| {
            Some((request, routes.as_mut().filter(|routes| !routes.direct.is_empty())?, outcome))
        });
        run_direct(direct.collect());

        let mut ranges = Vec::new();
        for (index, routes) in routes.iter().enumerate().filter(|&(index, _)| outcomes[index].is_ok()) {
            let own = routes
                .iter()
                .flat_map(|routes| requests[index].staged_ranges(routes, self.0.pipelines.chunk_size()));
            ranges.extend(own.map(|range| staged::BatchRange { owner: index, range }));
        }
        if !ranges.is_empty() {
            let owners: Vec<_> = ranges.iter().map(|range| range.owner).collect();
            if let Err(error) =
                self.0.pipelines.with_one(|pipeline| staged::run(pipeline, ranges, &mut outcomes))
            {
                owners.into_iter().for_each(|index| merge(&mut outcomes[index], Err(error.clone())));
            }
        }
        outcomes
    }
}
