//! The manual. These are the pages of `docs/`, and their samples are doctests.
//!
//! It exists only in the documentation. A page about a feature is here when that feature is on.

/// The pages link to each other by their file names, which this points at the modules. Files outside the manual are
/// not in the documentation, so their links become text.
macro_rules! links {
    () => {
        r##"<script>for (const link of document.querySelectorAll(".docblock a")) {
    const page = /^([a-z-]+)\.md(#.*)?$/.exec(link.getAttribute("href"));
    if (page) link.href = `../${page[1].replaceAll("-", "_")}/index.html${page[2] ?? ""}`;
    else if (link.getAttribute("href").startsWith("../")) link.removeAttribute("href");
}</script>"##
    };
}

macro_rules! pages {
    ($($(#[$condition:meta])? $name:ident = $text:expr;)*) => {$(
        $(#[$condition])?
        #[doc = $text]
        #[doc = ""]
        #[doc = links!()]
        pub mod $name {}
    )*};
}

pages! {
    setup = include_str!("../../docs/setup.md");
    heap = include_str!("../../docs/heap.md");
    malloc = include_str!("../../docs/malloc.md");
    migrating = include_str!("../../docs/migrating.md");
    #[cfg(feature = "allocator-api2")]
    explicit_heaps = include_str!("../../docs/explicit-heaps.md");
    #[cfg(all(feature = "dma", feature = "metrics"))]
    observing = include_str!("../../docs/observing.md");
    leaks = include_str!("../../docs/leaks.md");
    #[cfg(feature = "dma")]
    pool = include_str!("../../docs/pool.md");
    #[cfg(feature = "storage")]
    storage = include_str!("../../docs/storage.md");
    #[cfg(feature = "gpu")]
    gpu = include_str!("../../docs/gpu.md");
    #[cfg(all(feature = "gpu", feature = "rdma"))]
    rdma = include_str!("../../docs/rdma.md");
    #[cfg(feature = "pmem")]
    pmem = include_str!("../../docs/pmem.md");
    #[cfg(feature = "tokio")]
    tokio = include_str!("../../docs/tokio.md");
    #[cfg(feature = "gpu")]
    errors = include_str!("../../docs/errors.md");
    command = include_str!("../../docs/command.md");
    benchmarks = include_str!("../../docs/benchmarks.md");
    architecture = include_str!("../../docs/architecture.md");
    testing = include_str!("../../docs/testing.md");
    #[cfg(all(doctest, feature = "dma"))]
    readme = include_str!("../../README.md");
}
