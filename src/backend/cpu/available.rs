//! How much more memory Linux would let this process have.

use std::fs::read_to_string;
use std::path::Path;

/// The address space that each thread reserves beyond what it uses: glibc's heap for it, and a stack.
const THREAD_ADDRESS_SPACE: usize = 66 << 20;

/// The least of what the machine has, and what its control groups and `ulimit` leave.
pub(crate) fn host_memory() -> Option<usize> {
    // A job has a thread that reads and one that writes, beside those that compute.
    let threads = std::thread::available_parallelism().map_or(1, usize::from) + 2;
    available(Path::new("/"), threads)
}

/// What each of so many `processes` can have of the machine. `ulimit` is each one's own, so is not divided.
#[cfg(feature = "extract")]
pub(crate) fn share_of_host_memory(processes: usize) -> Option<usize> {
    Some(left_on_machine(Path::new("/"))? / processes.max(1))
}

fn left_on_machine(root: &Path) -> Option<usize> {
    let read = |name: &str| read_to_string(root.join(name)).unwrap_or_default();
    let mut least = number_after(&read("proc/meminfo"), "MemAvailable:")? * 1024;

    let mount = root.join("sys/fs/cgroup");
    for line in read("proc/self/cgroup").lines() {
        least = least.min(left_in_cgroup(&mount, line).unwrap_or(usize::MAX));
    }
    Some(least)
}

fn available(root: &Path, threads: usize) -> Option<usize> {
    let read = |name: &str| read_to_string(root.join(name)).unwrap_or_default();
    let mut least = left_on_machine(root)?;

    let limits = read("proc/self/limits");
    let status = read("proc/self/status");
    let left_of = |limit: &str, used: &str| {
        Some(number_after(&limits, limit)?.saturating_sub(number_after(&status, used)? * 1024))
    };
    if let Some(left) = left_of("Max data size", "VmData:") {
        least = least.min(left);
    }
    if let Some(left) = left_of("Max address space", "VmSize:") {
        // Where there is no room for a thread's heap, glibc does without.
        let reserved = (threads * THREAD_ADDRESS_SPACE).min(left / 2);
        least = least.min(left - reserved);
    }
    Some(least)
}

/// The files and the entries of `memory.stat` in one version of control groups.
struct Version {
    folder: &'static str,
    limits: &'static [&'static str],
    /// What cannot be dropped to make room, unlike the cache of files.
    held: [&'static str; 2],
}

const V1: Version = Version {
    folder: "memory",
    limits: &["memory.limit_in_bytes"],
    held: ["total_rss ", "total_shmem "],
};
const V2: Version =
    Version { folder: "", limits: &["memory.max", "memory.high"], held: ["anon ", "shmem "] };

/// What is left in the group that a line of `/proc/self/cgroup` names, and in those above it.
fn left_in_cgroup(mount: &Path, line: &str) -> Option<usize> {
    let (_, line) = line.split_once(':')?;
    let (controllers, group) = line.split_once(":/")?;
    let version = match controllers {
        "" => V2,
        _ if controllers.split(',').any(|name| name == "memory") => V1,
        _ => return None,
    };
    // In a container only the top one may exist, and it is the container's own.
    let top = mount.join(version.folder);
    Path::new(group).ancestors().filter_map(|group| version.left_in(&top.join(group))).min()
}

impl Version {
    fn left_in(&self, group: &Path) -> Option<usize> {
        let read = |name: &str| read_to_string(group.join(name)).unwrap_or_default();
        let stat = read("memory.stat");
        let own = self.limits.iter().filter_map(|name| number_after(&read(name), ""));
        // Version 1 also tells the limit of groups above that are out of sight.
        let limit = own.chain(number_after(&stat, "hierarchical_memory_limit ")).min()?;
        let held: usize = self.held.iter().filter_map(|key| number_after(&stat, key)).sum();
        Some(limit.saturating_sub(held))
    }
}

/// The number that follows `key` at the start of a line. `None` for `max` or `unlimited`.
fn number_after(text: &str, key: &str) -> Option<usize> {
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::available;

    /// What is available on a machine with 4 GiB, and these files.
    fn available_with(files: &[(&str, &str)]) -> usize {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemAvailable: 4194304 kB")].iter().chain(files) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        available(root.path(), 4).unwrap()
    }

    #[test]
    fn a_limit_of_cgroup_v1_counts_on_the_host_and_in_a_container() {
        let groups = ("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/\n");
        let stat = "rss 1\ntotal_cache 500\ntotal_rss 200\ntotal_rss_huge 9\ntotal_shmem 30\n";
        let on_host = [
            groups,
            ("sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/slurm/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/slurm/memory.stat", stat),
            ("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "5\n"),
        ];
        assert_eq!(available_with(&on_host), 770);
        let contained = [groups, ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n")];
        assert_eq!(available_with(&contained), 900);
    }

    #[test]
    fn a_limit_of_cgroup_v2_counts() {
        let files = [
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "2000\n"),
            ("sys/fs/cgroup/pod/memory.high", "1000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 100\nfile 700\nshmem 50\nanon_thp 4\n"),
        ];
        assert_eq!(available_with(&files), 850);
        assert_eq!(available_with(&files[..2]), 4 << 30);
    }

    #[test]
    fn ulimit_counts() {
        let status = ("proc/self/status", "VmSize:\t  102400 kB\nVmData:\t   10240 kB\n");
        let with = |data: &str, space: &str| {
            let limits = format!(
                "Max data size  {data}  unlimited  bytes\nMax address space  {space}  unlimited  bytes"
            );
            available_with(&[status, ("proc/self/limits", &limits)]) >> 20
        };
        assert_eq!(with("unlimited", "unlimited"), 4096);
        assert_eq!(with("1073741824", "unlimited"), 1024 - 10);
        assert_eq!(with("unlimited", "1073741824"), 1024 - 100 - 4 * 66);
        assert_eq!(with("unlimited", "209715200"), 50);
    }
}
