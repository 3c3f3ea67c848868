//! The shared libraries that tests load. They are declared as examples, so that the package has them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use super::child::{Isolated, is_isolated};

pub static GPU_STAND_IN: Library = Library::of_example("gpu_stand_in");
pub static HEAP_PLUGIN: Library = Library::of_example("heap_plugin");

macro_rules! enabled {
    ($($feature:literal)*) => { [$(if cfg!(feature = $feature) { $feature } else { "" }),*] };
}

/// The features of this build. With any others, cargo would build the crate a second time.
const FEATURES: &[&str] = &enabled!(
    "allocator-api2" "bytes" "cli" "default" "dma" "gpu" "malloc" "metrics" "pmem" "profile" "rdma" "serde" "storage" "tokio"
);

pub struct Library {
    example: &'static str,
    path: OnceLock<PathBuf>,
}

impl Library {
    const fn of_example(example: &'static str) -> Self {
        Self { example, path: OnceLock::new() }
    }

    /// A process that must not compile gets the path from this variable.
    fn variable(&self) -> String {
        self.example.to_uppercase()
    }

    pub fn path(&self) -> &Path {
        self.path.get_or_init(|| std::env::var_os(self.variable()).map_or_else(|| self.build(), Into::into))
    }

    /// `cargo test --test NAME` builds no examples, so a library that is already there may be stale.
    fn build(&self) -> PathBuf {
        let may_compile = !is_isolated() && std::env::var_os("IN_TEST_GUEST").is_none();
        assert!(may_compile, "this process cannot build the library, and {} is not set", self.variable());
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
        cargo.args(["build", "--offline", "--message-format", "json-render-diagnostics"]);
        cargo.args(["--example", self.example, "--no-default-features", "--features", &FEATURES.join(" ")]);
        cargo.args(["--profile", if cfg!(debug_assertions) { "test" } else { "release" }]);
        // With `--target`, the build lies in a folder that is named after the target.
        let mut folder = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
        let name = folder.file_name().unwrap().to_string_lossy();
        if name.starts_with(std::env::consts::ARCH) && name.contains("-linux-") {
            cargo.args(["--target", &name]);
            folder = folder.parent().unwrap();
        }
        let output = cargo.arg("--target-dir").arg(folder).output().unwrap();
        assert!(output.status.success(), "{cargo:?}: {}", String::from_utf8_lossy(&output.stderr));
        let file = format!("/lib{}.so", self.example);
        let messages = String::from_utf8(output.stdout).unwrap();
        messages
            .split('"')
            .find(|text| text.ends_with(&file))
            .expect("the target has no shared libraries")
            .into()
    }
}

impl Isolated {
    /// Lets the process ask for the library's path.
    pub fn with_library(self, library: &Library) -> Self {
        self.env(&library.variable(), library.path())
    }
}
