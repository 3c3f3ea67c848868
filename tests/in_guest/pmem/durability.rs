//! What a server and its clients are told of real stacks.

use megablock::pmem::Durability::{Durable, Unknown, Volatile};
use megablock::pmem::{ErrorKind, Method, Server, Target};

use super::{RAM_DISKS, connect};
use crate::rdma::ADDRESS;
use crate::stacks;

guest_tests! {
    fn the_whole_stack_is_judged_and_the_client_is_told() {
        let _stacks = stacks::build(&format!(
            r#"{RAM_DISKS}; modprobe -a dm_zero dm_flakey; split nvme1n1; p=/dev/nvme1n1p
            map() {{ name=$1; shift; printf '%s\n' "$@" | dmsetup create $name; }}
            put() {{ mkdir -p /run/m/$1; mount ${{3:+-o $3}} $2 /run/m/$1; truncate -s 1M /run/m/$1/file; }}
            map sound "0 2048 linear ${{p}}1 0" "2048 2048 linear /dev/vda 0"
            map half "0 2048 linear ${{p}}2 0" "2048 2048 linear /dev/ram0 0"
            map zero "0 2048 zero"
            map flakey "0 2048 flakey ${{p}}3 0 9999 0"
            map above "0 2048 linear /dev/mapper/flakey 0"
            mkfs.ext4 -qF ${{p}}4 8M; put plain ${{p}}4
            mkfs.ext4 -qF ${{p}}5 8M; put nobarrier ${{p}}5 nobarrier
            mkfs.ext4 -qF -b 1024 -O journal_dev /dev/ram1 4M; mkfs.ext4 -qF -b 1024 -J device=/dev/ram1 ${{p}}6 8M >/dev/null
            put journal ${{p}}6
            cd /run/m; truncate -s 1M plain/looped nobarrier/looped plain/deleted
            losetup /dev/loop0 plain/looped; losetup /dev/loop1 nobarrier/looped; losetup /dev/loop2 plain/deleted
            rm plain/deleted"#
        ));
        let cases = [
            ("/dev/mapper/sound", Durable, ""),
            ("/dev/nvme4n1", Durable, ""),
            ("/run/m/plain/file", Durable, ""),
            ("/dev/loop0", Durable, ""),
            ("/dev/mapper/above", Unknown, "dm-flakey"),
            ("/run/m/nobarrier/file", Unknown, "without nobarrier"),
            ("/dev/loop1", Unknown, "without nobarrier"),
            ("/run/m/journal/file", Unknown, "other devices"),
            ("/dev/mapper/half", Volatile, "ram0"),
            ("/dev/mapper/zero", Volatile, "dm-zero"),
            ("/dev/loop2", Volatile, "deleted"),
        ];
        for (path, expected, reason) in cases {
            let refusal = Target::open(path).err();
            assert_eq!(refusal.as_ref().map(|error| error.kind()), (expected != Durable).then_some(ErrorKind::Volatile), "{path}");
            if let Some(message) = refusal.map(|error| error.to_string()) {
                let fix = if expected == Unknown { "allow unknown durability" } else { "allow a volatile target" };
                assert!(message.contains(reason) && message.contains(fix), "{message}");
            }
            assert_eq!(Target::options().allow_unknown_durability(true).open(path).is_ok(), expected != Volatile, "{path}");
            let server = Server::builder().start(Target::options().allow_volatile(true).open(path).unwrap(), (ADDRESS, 0)).unwrap();
            let (target, client) = (server.target(), connect(&server, Method::Rpc));
            let told = (client.durability(), client.is_durable(), client.durability_reason());
            assert_eq!(told, (target.durability(), target.is_durable(), target.durability_reason()), "{path}");
            assert!((told.0, told.1) == (expected, expected == Durable) && told.2.unwrap_or("").contains(reason), "{path}: {told:?}");
        }
        crate::guest::shell("losetup -D");
    }
}
