//! The memory limit of the process's cgroups, in v2 and v1.

use core::fmt::Arguments;
use core::iter;

use super::file::Files;

/// v1 writes "no limit" as a number near `i64::MAX`.
const UNLIMITED: usize = 1 << 62;
/// The bytes of `memory.stat` that are read. The limit comes after some twenty short lines.
const STAT_BYTES: usize = 2048;

/// The lowest limit, or `usize::MAX` if there is none. `None` if `/proc` cannot be read.
pub(super) fn memory_limit(files: &Files) -> Option<usize> {
    let mut buffer = [0; 4096];
    let memberships = files.read_line(format_args!("/proc/self/cgroup"), &mut buffer)?;
    let inherited =
        inherited_limit(memberships, |path| hierarchical_limit(files.read_line(path, &mut [0; STAT_BYTES])?));
    Some(inherited.unwrap_or_else(|| lowest_limit(memberships, |path| files.read_number(path))))
}

/// The controllers and the group of each line of `/proc/self/cgroup`.
fn groups(memberships: &str) -> impl Iterator<Item = (&str, &str)> {
    memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
}

fn is_v1_memory(controllers: &str) -> bool {
    controllers.split(',').any(|name| name == "memory")
}

/// A group and its ancestors. A container may have its own group mounted as the root, which comes last.
fn lineage(group: &str) -> impl Iterator<Item = &str> {
    iter::successors(Some(group.trim_end_matches('/')), |group| Some(group.rsplit_once('/')?.0))
}

/// The limit that v1's `memory.stat` gives for a group with all of its ancestors.
fn hierarchical_limit(stat: &str) -> Option<usize> {
    stat.lines().find_map(|line| line.strip_prefix("hierarchical_memory_limit "))?.parse().ok()
}

/// v1's limit with all ancestors, even those that a container cannot see, as on ECS. So no other file need be read, unless this
/// gives `None`. `read` gives the limit in a `memory.stat`.
fn inherited_limit(memberships: &str, mut read: impl FnMut(Arguments<'_>) -> Option<usize>) -> Option<usize> {
    let (controllers, own) = groups(memberships).find(|(controllers, _)| is_v1_memory(controllers))?;
    let limit = lineage(own)
        .find_map(|group| read(format_args!("/sys/fs/cgroup/{controllers}{group}/memory.stat")))?;
    Some(if limit < UNLIMITED { limit } else { usize::MAX })
}

/// `memberships` is the text of `/proc/self/cgroup`, and `read` gives the number in a file.
pub(crate) fn lowest_limit(memberships: &str, mut read: impl FnMut(Arguments<'_>) -> Option<usize>) -> usize {
    let mut lowest = usize::MAX;
    for (controllers, group) in groups(memberships) {
        let files: &[&str] = match controllers {
            "" => &["memory.high", "memory.max"],
            _ if is_v1_memory(controllers) => &["memory.limit_in_bytes"],
            _ => continue,
        };
        for group in lineage(group) {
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
    fn v1_reports_a_hidden_ancestors_limit_in_its_statistics() {
        let inherited = |memberships, file: &str, limit: usize| {
            let stat = format!(
                "cache 0\nhierarchical_memory_limit {limit}\nhierarchical_memsw_limit 9\ntotal_rss 1"
            );
            inherited_limit(memberships, |path| {
                hierarchical_limit(&stat).filter(|_| path.to_string() == file)
            })
        };
        let (task, root) = ("9:cpu:/ecs/a/b\n4:memory:/ecs/a/b\n", "/sys/fs/cgroup/memory/memory.stat");
        assert_eq!(inherited(task, root, 512 << 20), Some(512 << 20));
        assert_eq!(inherited(task, "/sys/fs/cgroup/memory/ecs/a/b/memory.stat", 700), Some(700));
        assert_eq!(inherited(task, root, (1 << 63) - 4096), Some(usize::MAX));
        assert_eq!(inherited("0::/a\n", root, 700), None);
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
