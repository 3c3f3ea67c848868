//! A disk that loses all that was not flushed, at any moment that a test likes.
//!
//! Device-mapper's `log-writes` logs a write only once a flush has covered it. So each prefix of its log is
//! a state that a loss of power could leave.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use super::RAM_DISKS;
use crate::guest::{Mapped, map, shell};
use crate::support::MIB;

pub const DISK: &str = "/dev/mapper/logged";
pub const DISK_LEN: usize = 4 * MIB;
const SECTOR: usize = 512;

pub struct WriteLog {
    /// The disk before the first logged write.
    image: Vec<u8>,
    control: File,
    disk: Mapped,
}

/// What a loss of power leaves.
pub struct Crash<'a> {
    pub image: &'a [u8],
    /// How many times `mark` had been called.
    pub marks: usize,
}

impl WriteLog {
    /// Makes `DISK`, after `prepare` has run on the blank `$disk` below it.
    pub fn new(prepare: &str) -> Self {
        shell(&format!(
            "{RAM_DISKS}; disk=/dev/ram1; blkdiscard -zf -l {DISK_LEN} $disk 2>/dev/null; {prepare}"
        ));
        let mut image = vec![0; DISK_LEN];
        File::open("/dev/ram1").unwrap().read_exact_at(&mut image, 0).unwrap();
        let disk = map("logged", &format!("0 {} log-writes /dev/ram1 /dev/ram2", DISK_LEN / SECTOR));
        Self { image, control: File::open("/dev/mapper/control").unwrap(), disk }
    }

    /// Notes in the log that one more thing has been acknowledged. `dmsetup message` would take too long.
    pub fn mark(&self) {
        // `struct dm_ioctl` with its version, size, start of data and name, and then `struct dm_target_msg`.
        const TARGET_MESSAGE: u32 = 0xc138_fd0e;
        let mut message = [0u8; 352];
        for (at, bytes) in [
            (0, &4u32.to_ne_bytes()[..]),
            (12, &352u32.to_ne_bytes()),
            (16, &312u32.to_ne_bytes()),
            (48, b"logged"),
            (320, b"mark ack"),
        ] {
            message[at..][..bytes.len()].copy_from_slice(bytes);
        }
        // SAFETY: the message is live, and has the length that it states.
        let result =
            unsafe { libc::ioctl(self.control.as_raw_fd(), TARGET_MESSAGE as _, message.as_mut_ptr()) };
        assert_eq!(result, 0);
    }

    /// Calls `check` before each entry of the log, and after the last. Nothing may have the disk open.
    pub fn replay(self, mut check: impl FnMut(Crash<'_>)) {
        const DISCARD: usize = 4;
        const MARK: usize = 8;
        let Self { mut image, disk, .. } = self;
        // Removing the device completes the log.
        drop(disk);
        let (log, mut header) = (File::open("/dev/ram2").unwrap(), [0; SECTOR]);
        let word = |header: &[u8; SECTOR], index: usize| usize::from_le_bytes(header.as_chunks().0[index]);
        log.read_exact_at(&mut header, 0).unwrap();
        let (mut at, mut marks) = (SECTOR, 0);
        for _ in 0..word(&header, 2) {
            check(Crash { image: &image, marks });
            log.read_exact_at(&mut header, at as u64).unwrap();
            at += SECTOR;
            let (written, flags) =
                (&mut image[word(&header, 0) * SECTOR..][..word(&header, 1) * SECTOR], word(&header, 2));
            if flags & MARK != 0 {
                marks += usize::from(header[32..].starts_with(b"ack"));
            } else if flags & DISCARD == 0 {
                log.read_exact_at(written, at as u64).unwrap();
                at += written.len();
            }
        }
        check(Crash { image: &image, marks });
    }
}

impl Crash<'_> {
    /// Mounts the image as ext4, which replays its journal, and reads a file. A missing one is empty.
    pub fn read_file(&self, name: &str) -> Vec<u8> {
        std::fs::create_dir_all("/run/crashed").unwrap();
        File::options().write(true).open("/dev/ram3").unwrap().write_all_at(self.image, 0).unwrap();
        let (disk, point) = (c"/dev/ram3".as_ptr(), c"/run/crashed".as_ptr());
        // SAFETY: the names are C strings, and the options may be null.
        assert_eq!(unsafe { libc::mount(disk, point, c"ext4".as_ptr(), 0, std::ptr::null()) }, 0);
        let bytes = std::fs::read(format!("/run/crashed/{name}")).unwrap_or_default();
        // SAFETY: the name is a C string.
        assert_eq!(unsafe { libc::umount(point) }, 0);
        bytes
    }
}
