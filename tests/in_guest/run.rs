//! `megablock run` with nodes, pools and privileges. Any `malloc` will do for that.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::guest::set_pools;
use crate::support::MIB;
use crate::support::command::{forwarding_malloc, run};

/// Another user must be able to reach the command and the library.
fn megablock_run(folder: &std::path::Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(folder.join("megablock"));
    command.arg("run").args(arguments).current_dir(folder);
    command
}

guest_tests! {
    fn run_binds_to_a_node_and_refuses_privileged_programs() {
        let folder = tempfile::tempdir().unwrap();
        forwarding_malloc(folder.path());
        let script = "chmod 755 . && cp \"$0\" megablock && \
                      install -m 4755 /bin/true setuid && install -m 2755 /bin/true setgid && cp /bin/true capable";
        let mut prepare = Command::new("sh");
        prepare.args(["-c", script, env!("CARGO_BIN_EXE_megablock")]);
        assert!(prepare.current_dir(&folder).status().unwrap().success());
        // Revision 2, effective, and CAP_NET_RAW permitted.
        let capabilities = [0x0200_0001u32, 1 << 13, 0, 0, 0].map(u32::to_le_bytes).concat();
        xattr::set(folder.path().join("capable"), "security.capability", &capabilities).unwrap();

        let _pools = set_pools(2 * MIB, 0);
        let show = ["grep", "-hE", "Cpus_allowed_list|stack", "/proc/self/status", "/proc/self/numa_maps"];
        let (status, stdout, stderr) = run(megablock_run(folder.path(), &["--node", "1", "--pages", "2m"]).args(show));
        assert!(status == 0 && stdout.contains("list:\t1\n") && stdout.contains("bind:1"), "{stdout}{stderr}");
        assert!(stderr.contains("megablock doctor"), "{stderr}");

        for (program, reason) in [("./setuid", "set-user-ID"), ("./setgid", "set-group-ID"), ("./capable", "capabilities")] {
            let (status, _, stderr) = run(megablock_run(folder.path(), &[program]).uid(65534).gid(65534));
            assert!(status == 126 && stderr.contains(reason), "{stderr}");
        }
        // For its owner, such a program is like any other.
        assert_eq!(run(&mut megablock_run(folder.path(), &["./setuid"])).0, 0);
    }
}
