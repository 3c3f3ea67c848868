//! Takes one server through the phases, and measures it.

use std::io::{Error, Result};
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use crate::client::Client;
use crate::figures::{Figures, MIB, Point, Run};
use crate::phases::{EVICTED_PERCENT, EVICTION, LOAD, QUIET, wait_until};
use crate::server::Server;
use crate::traffic::{self, CLIENTS, Log};

const SAMPLING_PERIOD: Duration = Duration::from_millis(100);

fn watch(server: &Server, start: Instant) -> Result<Vec<Point>> {
    let mut client = Client::connect(server.port)?;
    let sample = |time| {
        wait_until(start, time);
        Ok(Point {
            seconds: start.elapsed().min(QUIET.end).as_secs_f64(),
            resident_mib: server.memory()?.resident as f64 / MIB,
            live_mib: client.live_bytes()? as f64 / MIB,
        })
    };
    (0..).map(|tick| tick * SAMPLING_PERIOD).take_while(|&time| time <= QUIET.end).map(sample).collect()
}

/// The requests that were sent during a period.
struct Served {
    per_second: f64,
    p99_micros: f64,
}

fn served(logs: &[Log], period: Range<Duration>) -> Option<Served> {
    let requests = logs.iter().flat_map(|log| &log.requests).filter(|request| period.contains(&request.sent));
    let mut latencies: Vec<_> = requests.map(|request| request.latency).collect();
    latencies.sort_unstable();
    Some(Served {
        p99_micros: latencies.get(latencies.len() * 99 / 100)?.as_secs_f64() * 1e6,
        per_second: latencies.len() as f64 / (period.end - period.start).as_secs_f64(),
    })
}

pub fn measure(server: &Server) -> Result<Run> {
    let (noise, start) = (&traffic::noise(), Instant::now());
    let (curve, logs) = thread::scope(|scope| -> Result<_> {
        let send =
            |index| scope.spawn(move || traffic::send(Client::connect(server.port)?, index, noise, start));
        let clients: Vec<_> = (0..CLIENTS).map(send).collect();
        let watcher = scope.spawn(|| watch(server, start));
        wait_until(start, EVICTION.start);
        Client::connect(server.port)?.evict(EVICTED_PERCENT)?;
        let logs = clients.into_iter().map(|client| client.join().unwrap()).collect::<Result<Vec<_>>>()?;
        Ok((watcher.join().unwrap()?, logs))
    })?;
    server.check_background_thread()?;
    // The load is steady once the last client has filled its share.
    let filled = logs.iter().map(|log| log.filled).max().unwrap_or_default();
    let load = served(&logs, filled..LOAD.end).ok_or_else(|| {
        Error::other("the cache was not full by the end of the load phase; use an idle machine")
    })?;
    let quiet = served(&logs, QUIET).ok_or_else(|| Error::other("nothing was served in the quiet period"))?;
    let (end, kernel_peak) = (&curve[curve.len() - 1], server.memory()?.peak_without_hugetlb as f64 / MIB);
    let figures = Figures {
        peak_mib: curve.iter().map(|point| point.resident_mib).fold(kernel_peak, f64::max),
        final_mib: end.resident_mib,
        live_mib: end.live_mib,
        requests_per_second: load.per_second,
        load_p99_micros: load.p99_micros,
        quiet_p99_micros: quiet.p99_micros,
    };
    Ok(Run { figures, curve })
}
