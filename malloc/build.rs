//! Keeps the shared library from needing `libgcc_s`. `src/unwinder.rs` says why, and has the stand-ins.

include!("src/unwinder_names.rs");

macro_rules! names {
    ($($name:ident),*) => { [$(stringify!($name)),*] };
}

fn main() {
    println!("cargo::rerun-if-changed=src/unwinder_names.rs");
    let is = |key: &str, values: &[&str]| {
        std::env::var(format!("CARGO_CFG_TARGET_{key}")).is_ok_and(|value| values.contains(&value.as_str()))
    };
    // This is the condition of `REPLACES_MALLOC`.
    if is("OS", &["linux"])
        && is("ENV", &["gnu"])
        && is("POINTER_WIDTH", &["64"])
        && is("ARCH", &["x86_64", "aarch64"])
    {
        for name in with_unwinder_names!(names) {
            println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap={name}");
        }
    }
}
