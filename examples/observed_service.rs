//! A tokio service that serves `/metrics` and `/debug/pprof/heap`, and that has a leak to find.
//!
//! ```sh
//! cargo run --release --features metrics,profile --example observed_service -- 127.0.0.1:3000
//! ```
//!
//! `docs/leaks.md` follows it from the graph to the line.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    megablock::profile::start()?;
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let metrics = async move || {
        megablock::metrics::record_heap();
        prometheus.render()
    };
    let routes = Router::new().route("/metrics", get(metrics)).route("/debug/pprof/heap", get(heap_profile));

    // A profile shows the program's insides, so serve it only where operators alone can reach it.
    let listener = TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into())).await?;
    println!("http://{}", listener.local_addr()?);
    tokio::spawn(Shop::default().serve_customers());
    Ok(axum::serve(listener, routes).await?)
}

async fn heap_profile() -> Result<Vec<u8>, (StatusCode, String)> {
    // A dump reads the program's symbols, which would hold up other tasks.
    let dumped = tokio::task::spawn_blocking(|| {
        let mut profile = Vec::new();
        megablock::profile::dump(&mut profile).map(|()| profile)
    });
    let profile = dumped.await.unwrap_or_else(|panicked| Err(panicked.into()));
    profile.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

/// Stands for the service's real work.
#[derive(Default)]
struct Shop {
    recent_pages: VecDeque<String>,
    carts: HashMap<u64, Vec<u8>>,
}

impl Shop {
    async fn serve_customers(mut self) {
        let mut arrivals = tokio::time::interval(Duration::from_millis(1));
        for customer in 0..100_000 {
            arrivals.tick().await;
            self.render_page(customer);
            self.open_cart(customer);
            // The bug: the cart of a customer who leaves without paying is never closed.
            if customer % 2 == 0 {
                self.carts.remove(&customer);
            }
        }
        std::future::pending().await
    }

    #[inline(never)]
    fn render_page(&mut self, customer: u64) {
        self.recent_pages.push_front(format!("<p>Welcome, customer {customer}</p>").repeat(1000));
        self.recent_pages.truncate(1000);
    }

    #[inline(never)]
    fn open_cart(&mut self, customer: u64) {
        self.carts.insert(customer, vec![1; 8000]);
    }
}
