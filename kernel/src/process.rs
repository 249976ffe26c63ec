//! What this process uses and may use, and how its children are started.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, getrlimit};

/// Whether [`files`] takes next to no time, however many there are.
pub fn counts_files_quickly() -> bool {
    const FEW: u64 = 4096;
    fs::metadata("/proc/self/fd").is_ok_and(|about| about.len() > 0)
        || getrlimit(Resource::Nofile).current.is_some_and(|it| it <= FEW)
}

/// Descriptors in use, and their limit.
pub fn files() -> (u64, u64) {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    // Since Linux 6.2 the directory's size is that number.
    let open = match fs::metadata("/proc/self/fd").map(|about| about.len()) {
        Ok(0) => fs::read_dir("/proc/self/fd").map_or(limit, |entries| entries.count() as u64),
        size => size.unwrap_or(0),
    };
    (open, limit)
}

/// Resident bytes that no file backs.
pub fn memory() -> Option<u64> {
    let text = fs::read_to_string("/proc/self/statm").ok()?;
    let mut pages = text.split(' ').skip(1).map(str::parse::<u64>);
    let (resident, shared) = (pages.next()?.ok()?, pages.next()?.ok()?);
    Some(resident.saturating_sub(shared) * rustix::param::page_size() as u64)
}

/// The least that any of its control groups allows, or else all that the machine has.
pub fn memory_limit() -> u64 {
    let (system, groups) = (rustix::system::sysinfo(), fs::read_to_string("/proc/self/cgroup").unwrap_or_default());
    let files = groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("", path) => Some(("/sys/fs/cgroup", path, "memory.max")),
        ("memory", path) => Some(("/sys/fs/cgroup/memory", path, "memory.limit_in_bytes")),
        _ => None,
    });
    let limits = files.flat_map(|(root, path, file)| {
        let read = move |group: &std::path::Path| {
            fs::read_to_string(format!("{root}{}/{file}", group.display())).ok()?.trim().parse().ok()
        };
        std::path::Path::new(path).ancestors().filter_map(read)
    });
    limits.fold(system.totalram.saturating_mul(system.mem_unit.into()), u64::min)
}

/// A group that stays in its parent's session is sent SIGHUP if it is stopped when that parent exits.
#[allow(unsafe_code)]
pub fn in_own_session(command: &mut Command) {
    // SAFETY: between fork and exec this makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
}

/// Asks that the calling thread, once it wakes, need not wait for others. It gets short turns on the CPU, which Linux
/// ignores before 6.12, and if the process may raise a priority, nine times their weight.
/// A thread that it starts has ordinary turns, and no negative nice value.
#[allow(unsafe_code)]
pub fn ask_for_precedence() {
    const TURN_NS: u64 = 100_000;
    const NICE_STEPS: i32 = 10;
    let (size, thread, flags) = (size_of::<libc::sched_attr>() as u32, 0, 0);
    // SAFETY: it holds only numbers.
    let mut usual: libc::sched_attr = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes at most `size` bytes.
    let read = unsafe { libc::syscall(libc::SYS_sched_getattr, thread, &raw mut usual, size, flags) };
    if read != 0 || usual.sched_policy != libc::SCHED_OTHER.cast_unsigned() {
        return;
    }
    let brief =
        libc::sched_attr { sched_runtime: TURN_NS, sched_flags: libc::SCHED_FLAG_RESET_ON_FORK as u64, ..usual };
    for wanted in [brief, libc::sched_attr { sched_nice: usual.sched_nice - NICE_STEPS, ..brief }] {
        // SAFETY: the kernel only reads it, and keeps the nice value in its range.
        unsafe { libc::syscall(libc::SYS_sched_setattr, thread, &raw const wanted, flags) };
    }
}

/// Whether an NTP client, or the like, has told the kernel that its clock is right.
#[allow(unsafe_code)]
pub fn is_clock_kept() -> bool {
    // SAFETY: it holds only numbers, and with no mode set the kernel only writes to it.
    unsafe { libc::adjtimex(&mut std::mem::zeroed()) != libc::TIME_ERROR }
}
