//! The memory limit of the process's cgroups, in v2 and v1.

use core::fmt::Arguments;
use core::iter;

use super::file::Files;

/// v1 writes "no limit" as a number near `i64::MAX`.
const UNLIMITED: usize = 1 << 62;

/// The lowest limit, or `usize::MAX` if there is none. `None` if `/proc` cannot be read.
pub(super) fn memory_limit(files: &Files) -> Option<usize> {
    let mut buffer = [0; 4096];
    let memberships = files.read_line(format_args!("/proc/self/cgroup"), &mut buffer)?;
    Some(lowest_limit(memberships, |path| files.read_number(path)))
}

/// `memberships` is the text of `/proc/self/cgroup`, and `read` gives the number in a file.
pub(crate) fn lowest_limit(memberships: &str, mut read: impl FnMut(Arguments<'_>) -> Option<usize>) -> usize {
    let mut lowest = usize::MAX;
    for (controllers, group) in memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
    {
        let files: &[&str] = match controllers {
            "" => &["memory.high", "memory.max"],
            _ if controllers.split(',').any(|name| name == "memory") => &["memory.limit_in_bytes"],
            _ => continue,
        };
        // A container may have its own group mounted as the root, which the last ancestor covers.
        let own = group.trim_end_matches('/');
        for group in iter::successors(Some(own), |group| Some(group.rsplit_once('/')?.0)) {
            let limits = files
                .iter()
                .filter_map(|file| read(format_args!("/sys/fs/cgroup/{controllers}{group}/{file}")));
            lowest = limits.filter(|&limit| limit < UNLIMITED).fold(lowest, usize::min);
        }
    }
    lowest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(memberships: &str, files: &[(&str, usize)]) -> usize {
        lowest_limit(memberships, |path| {
            let path = path.to_string().replace("//", "/");
            files.iter().find(|(name, _)| path == format!("/sys/fs/cgroup/{name}")).map(|&(_, limit)| limit)
        })
    }

    #[test]
    fn the_lowest_limit_of_any_ancestor_counts() {
        let files = [("a/b:c/memory.max", 900), ("a/memory.high", 700), ("other/memory.max", 1)];
        assert_eq!(limit("0::/a/b:c\n", &files), 700);
        assert_eq!(limit("0::/a/b:c\n", &files[..1]), 900);
        assert_eq!(limit("0::/\n", &files), usize::MAX);
    }

    #[test]
    fn v1_counts_even_where_a_container_sees_only_its_own_group() {
        let memberships = "5:cpu:/docker/x\n4:memory:/docker/x\n0::/\n";
        assert_eq!(limit(memberships, &[("memory/memory.limit_in_bytes", 500)]), 500);
        assert_eq!(
            limit(memberships, &[("memory/docker/x/memory.limit_in_bytes", (1 << 63) - 4096)]),
            usize::MAX
        );
    }
}
