//! Compiles the C and C++ programs of `c/`, once each, and runs their cases.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{LazyLock, OnceLock};

/// Cargo builds the libraries beside this test.
pub fn library(extension: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libmegablock_malloc").with_extension(extension)
}

/// Test processes may run side by side, as with cargo-nextest. Each locks a folder until it exits.
pub static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let claim = |number: u32| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("preloaded-{number}"));
        let lock = File::create(folder.with_extension("lock")).unwrap();
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return None,
            result => result.unwrap(),
        }
        std::mem::forget(lock);
        Some(folder)
    };
    let folder = (0..).find_map(claim).unwrap();
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
});

pub struct Program {
    name: &'static str,
    source: &'static str,
    /// Separated by spaces. `ARCHIVE` is the static library, and `SHARED` the other.
    flags: &'static str,
    needs: &'static [&'static Program],
    built: OnceLock<()>,
}

const fn program(
    name: &'static str,
    source: &'static str,
    flags: &'static str,
    needs: &'static [&'static Program],
) -> Program {
    Program { name, source, flags, needs, built: OnceLock::new() }
}

static EARLY: Program = program("libearly.so", "early.c", "-shared", &[]);
static WITH_TLS: Program = program("libwith_tls.so", "with_tls.c", "-shared", &[]);
static LATE_CXX: Program = program("liboperators.so", "operators.cpp", "-shared", &[]);
pub static CALLS: Program = program("calls", "calls.c", "", &[]);
pub static PROCESS: Program = program("process", "process.c", "-learly", &[&EARLY, &WITH_TLS, &LATE_CXX]);
pub static OPERATORS: Program = program("operators", "operators.cpp", "", &[]);
pub static REPLACES: Program = program("replaces", "operators.cpp", "-DREPLACES", &[]);
pub static LINKED: Program = program(
    "linked",
    "process.c",
    "-u megablock_get_counters -learly ARCHIVE",
    &[&EARLY, &WITH_TLS, &LATE_CXX],
);
pub static STATIC: Program = program("static", "calls.c", "-static -u megablock_get_counters ARCHIVE", &[]);
pub static THREADS: Program = program("threads", "helper.c", "", &[]);
pub static LINKED_THREADS: Program = program("linked_threads", "helper.c", "-u megablock_trim ARCHIVE", &[]);
pub static STATIC_THREADS: Program =
    program("static_threads", "helper.c", "-static -u megablock_trim ARCHIVE", &[]);
pub static WRONG_FREES: Program = program("wrong_frees", "wrong_frees.c", "", &[]);
static HOOKS: Program = program("libhooks.so", "hooks.c", "-shared", &[]);
pub static HOST: Program = program("host", "host.c", "", &[&HOOKS]);
static PLUG_INS: [&Program; 5] = [&DEEP, &LATE_CXX, &LINKED_CXX, &SELF_CONTAINED, &SECRETIVE];
static DEEP: Program = program("libdeep.so", "deep.c", "-shared", &[]);
static LINKED_CXX: Program = program("liblinked_operators.so", "operators.cpp", "-shared SHARED", &[]);
static SELF_CONTAINED: Program =
    program("libself_contained.so", "operators.cpp", "-shared -static-libstdc++", &[]);
static SECRETIVE: Program =
    program("libsecretive.so", "catches.cpp", "-shared -static-libstdc++ -Wl,--exclude-libs,ALL SHARED", &[]);
pub static OTHERS: Program = program("others", "others.c", "-rdynamic", &PLUG_INS);
pub static LINKED_OTHERS: Program = program("linked_others", "others.c", "-rdynamic ARCHIVE", &PLUG_INS);
pub static OWN_MALLOC: Program = program("own_malloc", "others.c", "-rdynamic -DOWN_MALLOC", &PLUG_INS);
/// With a static libstdc++, each with its case.
pub static WITH_STATIC_CXX: [(Program, &str); 6] = [
    (program("catches_a", "catches.cpp", "-static-libstdc++ ARCHIVE", &[]), "catches_by_the_base"),
    (program("catches_so", "catches.cpp", "-static-libstdc++ SHARED", &[]), "catches_by_the_base"),
    (program("catches_static", "catches.cpp", "-static ARCHIVE", &[]), "catches_by_the_base"),
    (program("operators_a", "operators.cpp", "-static-libstdc++ -static-libgcc ARCHIVE", &[]), "failures"),
    (program("operators_so", "operators.cpp", "-static-libstdc++ SHARED", &[]), "failures"),
    (
        program("operators_so_gcc", "operators.cpp", "-static-libstdc++ -static-libgcc SHARED", &[]),
        "failures",
    ),
];

impl Program {
    fn build(&self) {
        self.needs.iter().for_each(|library| library.build());
        self.built.get_or_init(|| {
            let package = Path::new(env!("CARGO_MANIFEST_DIR"));
            let is_cxx = self.source.ends_with(".cpp");
            let mut compiler = Command::new(if is_cxx { "c++" } else { "cc" });
            // The compiler must not know what malloc does, nor warn of the wrong calls that are the point.
            compiler.args([
                "-O1",
                "-fno-builtin",
                "-fPIC",
                "-pthread",
                "-w",
                "-L.",
                "-Wl,-rpath,$ORIGIN,--gc-sections",
            ]);
            compiler.args(is_cxx.then_some("-std=c++17")).arg("-I").arg(package.join("include"));
            compiler.arg(package.join("tests/preloaded/c").join(self.source)).args(["-o", self.name]);
            compiler.args(self.flags.split_whitespace().map(|flag| match flag {
                "ARCHIVE" => library("a"),
                "SHARED" => library("so"),
                _ => flag.into(),
            }));
            assert!(
                compiler.args(["-ldl", "-lm"]).current_dir(&*FOLDER).status().unwrap().success(),
                "{compiler:?}"
            );
        });
    }

    /// With no library preloaded.
    pub fn bare(&self, case: &str) -> Command {
        self.build();
        let mut command = Command::new(FOLDER.join(self.name));
        command.arg(case).env_clear().current_dir(&*FOLDER);
        command
    }

    pub fn case(&self, case: &str) -> Command {
        let mut command = self.bare(case);
        command.env("LD_PRELOAD", library("so"));
        command
    }
}

/// What a run that must succeed has printed as errors.
pub fn stderr_of(command: &mut Command) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success(), "{command:?}: {status}\n{stderr}");
    stderr
}

pub fn passes(command: &mut Command) {
    assert_eq!(stderr_of(command), "", "{command:?}");
}
