//! `megablock run`: what it hands to a program, and what it refuses. Any `malloc` will do for that.
//! `malloc/tests/real-programs` runs it with the real one.

mod support;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use support::command::{command, forwarding_malloc, megablock, run};

static LIBRARY: LazyLock<PathBuf> =
    LazyLock::new(|| forwarding_malloc(Path::new(env!("CARGO_TARGET_TMPDIR"))));

fn with_library(arguments: &[&str]) -> Command {
    let mut command = command();
    command.args(["run", "--library"]).arg(LIBRARY.as_path()).args(arguments);
    command.env_remove("LD_PRELOAD").env_remove("PYTHONMALLOC");
    command
}

fn write_program(path: PathBuf, contents: impl AsRef<[u8]>) -> String {
    fs::write(&path, contents).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path.into_os_string().into_string().unwrap()
}

fn assert_refused(command: &mut Command, status: i32, reason: &str) {
    let (got, stdout, stderr) = run(command);
    assert!(
        got == status && stdout.is_empty() && stderr.contains(reason),
        "{command:?} gave {got}: {stderr}"
    );
}

#[test]
fn the_program_gets_the_library_the_settings_and_its_own_arguments() {
    let folder = tempfile::tempdir().unwrap();
    let show = "grep -c megablock_malloc /proc/$$/maps >/dev/null && echo $0 $1 $2 $MEGABLOCK_PAGES $MEGABLOCK_STATS \
                $PYTHONMALLOC $((MEGABLOCK_MAIN_PID - $$)) $MEGABLOCK_PROFILE $LD_PRELOAD";
    let flags = ["--pages", " Small", "--stats", "--profile", "heap.pb.gz"];
    let mut command = with_library(&[&flags[..], &["sh", "-c", show, "--json", "--", "--help"]].concat());
    let (status, stdout, _) = run(command.current_dir(&folder).env("LD_PRELOAD", "libm.so.6"));
    let [profile, library] = [folder.path(), LIBRARY.as_path()].map(|path| path.canonicalize().unwrap());
    let expected = format!(
        "--json -- --help small 1 malloc 0 {}/heap.pb.gz {}:libm.so.6\n",
        profile.display(),
        library.display()
    );
    assert_eq!((status, stdout), (0, expected));

    let mut command = with_library(&["--", "sh", "-c", "echo $PYTHONMALLOC"]);
    assert_eq!(run(command.env("PYTHONMALLOC", "pymalloc")).1, "pymalloc\n");
}

#[test]
fn the_exit_status_and_signals_are_the_programs() {
    assert_eq!(run(&mut with_library(&["--", "sh", "-c", "exit 42"])), (42, String::new(), String::new()));
    assert_eq!(
        with_library(&["--", "sh", "-c", "kill -TERM $$"]).status().unwrap().signal(),
        Some(libc::SIGTERM)
    );
    for before in ["", "trap '' PIPE;"] {
        let masks = |wrapper: &[&str]| {
            let script = format!("{before} exec \"$@\" grep -E 'Sig(Ign|Blk)' /proc/self/status");
            run(Command::new("sh").args(["-c", &script, "sh"]).args(wrapper))
        };
        let library = LIBRARY.to_str().unwrap();
        assert_eq!(masks(&[env!("CARGO_BIN_EXE_megablock"), "run", "--library", library, "--"]), masks(&[]));
    }
}

#[test]
fn a_program_that_would_not_get_the_library_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name);
    fs::write(file("main.c"), "void _start(void) {} void *malloc(unsigned long size) { return 0; }").unwrap();
    let compile = |name, flags: &[&str]| {
        let mut compiler = Command::new("cc");
        compiler.current_dir(&folder).args(["-nostdlib", "-rdynamic", "main.c", "-o", name]).args(flags);
        assert!(compiler.status().unwrap().success());
        file(name).into_os_string().into_string().unwrap()
    };
    let (fixed, shell) = (compile("static", &["-static"]), fs::read("/bin/sh").unwrap());
    let other_machine = [&shell[..18], &[0xF3, 0], &shell[20..]].concat();
    let cases = [
        (write_program(file("script"), format!("#! {fixed} -x\n")), "static\" is a static program"),
        (write_program(file("by-env"), format!("#!/usr/bin/env -S A=1 {fixed}\n")), "is a static program"),
        (fixed, "it is a static program"),
        (compile("static-pie", &["-static-pie", "-fPIE"]), "link it with libmegablock_malloc.a"),
        (compile("musl", &["-pie", "-fPIE", "-Wl,-dynamic-linker,/lib/ld-musl.so.1"]), "uses musl"),
        (compile("own", &["-pie", "-fPIE", "-Wl,-dynamic-linker,/no/loader"]), "has a malloc of its own"),
        (write_program(file("from-windows"), "#!/bin/sh\r\n"), "\"/bin/sh\\r\" does not exist"),
        (write_program(file("short"), &shell[..40]), "cut short"),
        (write_program(file("other"), other_machine), "another kind of machine"),
        (file("main.c").display().to_string(), "no executable file"),
    ];
    for (program, reason) in cases {
        assert_refused(&mut with_library(&["--", &program]), 126, reason);
    }
    assert_refused(&mut with_library(&["no-such-program"]), 127, "no such program");
    assert_refused(with_library(&["from-windows"]).current_dir(&folder), 127, "try ./from-windows");
}

#[test]
fn wrong_options_are_refused_before_the_program_starts() {
    let folder = tempfile::tempdir().unwrap();
    let spaced = folder.path().join("my libs");
    fs::create_dir(&spaced).unwrap();
    fs::copy(LIBRARY.as_path(), spaced.join("libmegablock_malloc.so")).unwrap();
    let libraries = [
        (Path::new("/no/such.so"), "No such file"),
        (Path::new("/bin/sh"), "no 64-bit shared library"),
        (Path::new("/dev/null"), "no 64-bit shared library"),
        (Path::new("/proc/self/exe"), "with a malloc"),
        (&spaced, "a space"),
    ];
    for (library, reason) in libraries {
        assert_refused(command().args(["run", "--library"]).arg(library).arg("echo"), 1, reason);
    }
    assert_refused(&mut with_library(&["--node", "1000", "echo"]), 1, "cannot use node 1000");
    assert_refused(&mut with_library(&["--profile", "/no/such/file", "echo"]), 1, "No such file");
    assert_refused(&mut with_library(&["--profile", "/tmp", "echo"]), 1, "name a file");
    for wrong in [&["run"][..], &["run", "--pages", "3m", "echo"], &["run", "--node", "0,1", "echo"]] {
        assert_eq!(megablock(wrong).0, 2, "{wrong:?}");
    }
}
