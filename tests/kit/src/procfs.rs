//! What the kernel says of a process that a test started: its rights, handles, memory and use of
//! the CPU. None of it needs root, as the process is our descendant.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::fs::OFlags;
use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::contains;

/// A process, or one of its threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Proc(pub u32);

/// What a thread has cost since it began.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Activity {
    pub name: String,
    pub cpu: Duration,
    /// How often it was put on a core.
    pub switches: u64,
}

struct Mapping {
    addresses: Range<u64>,
    rights: String,
    inode: u64,
    name: String,
}

impl Proc {
    pub fn path(self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.0).into()
    }

    pub fn kill(self) {
        self.signal(Signal::KILL);
    }

    pub fn signal(self, signal: Signal) {
        kill_process(Pid::from_raw(self.0.try_into().unwrap()).unwrap(), signal).unwrap();
    }

    fn text(self, entry: &str) -> Option<String> {
        fs::read_to_string(self.path(entry)).ok()
    }

    fn field(self, entry: &str, key: &str) -> Option<String> {
        let text = self.text(entry)?;
        let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
        Some(value.trim().to_owned())
    }

    fn numbers(self, folder: &str) -> impl Iterator<Item = u32> {
        let entries = fs::read_dir(self.path(folder)).expect(folder);
        entries.map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap())
    }

    /// An orphan stays a zombie where nothing reaps it, as in many containers.
    pub fn has_ended(self) -> bool {
        self.field("status", "State").is_none_or(|state| state.starts_with(['Z', 'X']))
    }

    /// The values that its threads have for one line of `status`.
    pub fn status(self, key: &str) -> Vec<String> {
        let values = self.numbers("task").filter_map(|thread| Self(thread).field("status", key));
        values.collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn activity(self) -> BTreeMap<Self, Activity> {
        let of = |thread: Self| {
            let text = thread.text(&format!("task/{}/schedstat", thread.0))?;
            let numbers: Vec<u64> = text.split_whitespace().map(|n| n.parse().unwrap()).collect();
            let (name, cpu) = (thread.field("status", "Name")?, Duration::from_nanos(numbers[0]));
            Some((thread, Activity { name, cpu, switches: numbers[2] }))
        };
        self.numbers("task").map(Self).filter_map(of).collect()
    }

    /// The processes that any of its threads has started.
    pub fn children(self) -> Vec<Self> {
        let lists = self.numbers("task").filter_map(|it| self.text(&format!("task/{it}/children")));
        let ids: String = lists.collect();
        ids.split_whitespace().map(|id| Self(id.parse().unwrap())).collect()
    }

    /// A line of one of its files that counts kibibytes, in bytes.
    pub fn bytes(self, entry: &str, key: &str) -> usize {
        self.try_bytes(entry, key).expect(key)
    }

    /// Like [`Self::bytes`], for a process that may have ended.
    pub fn try_bytes(self, entry: &str, key: &str) -> Option<usize> {
        Some(self.field(entry, key)?.trim_end_matches(" kB").parse::<usize>().unwrap() * 1024)
    }

    /// What each descriptor refers to: a path, `socket:[INODE]`, `anon_inode:[eventfd]`.
    pub fn handles(self) -> BTreeMap<u32, String> {
        let target = |number| fs::read_link(self.path(&format!("fd/{number}"))).ok();
        let entry = |number| Some((number, target(number)?.display().to_string()));
        self.numbers("fd").filter_map(entry).collect()
    }

    /// How it has opened a file, if it has.
    pub fn open_flags(self, file: &Path) -> Option<OFlags> {
        let file = file.canonicalize().unwrap();
        let (number, _) = self.handles().into_iter().find(|(_, held)| Path::new(held) == file)?;
        let flags = self.field(&format!("fdinfo/{number}"), "flags").unwrap();
        Some(OFlags::from_bits_retain(u32::from_str_radix(&flags, 8).unwrap()))
    }

    fn mappings(self) -> Vec<Mapping> {
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let text = self.text("maps").expect("the process has ended");
        let lines = text.lines().map(|line| {
            let words: Vec<_> = line.split_whitespace().collect();
            let (start, end) = words[0].split_once('-').unwrap();
            Mapping {
                addresses: hex(start)..hex(end),
                rights: words[1].into(),
                inode: words[4].parse().unwrap(),
                name: words.get(5).copied().unwrap_or_default().into(),
            }
        });
        lines.collect()
    }

    /// The name and inode of all that it maps shared.
    pub fn shared_memory(self) -> BTreeSet<(String, u64)> {
        let shared = self.mappings().into_iter().filter(|mapping| mapping.rights.ends_with('s'));
        shared.map(|mapping| (mapping.name, mapping.inode)).collect()
    }

    /// Each piece of memory that it can write or shares, whose name has `part` in it.
    pub fn contents(self, part: &str) -> Vec<Vec<u8>> {
        let memory = File::open(self.path("mem")).unwrap();
        let mut all = Vec::new();
        for Mapping { addresses, rights, name, .. } in self.mappings() {
            // The kernel lets nobody else read an io_uring's queues.
            if rights.contains(['w', 's']) && name.contains(part) && !name.contains("io_uring") {
                let mut bytes = vec![0; (addresses.end - addresses.start).try_into().unwrap()];
                match memory.read_exact_at(&mut bytes, addresses.start) {
                    Ok(()) => all.push(bytes),
                    // A thread that ends takes its stacks with it.
                    Err(_) if self.mappings().iter().all(|it| it.addresses != addresses) => {}
                    Err(error) => panic!("cannot read {name} at {addresses:x?}: {error}"),
                }
            }
        }
        all
    }

    /// How many of `needles` are somewhere in that memory.
    pub fn finds(self, needles: &[&[u8]]) -> usize {
        let all = self.contents("");
        needles.iter().filter(|needle| all.iter().any(|bytes| contains(bytes, needle))).count()
    }
}

/// Whether the kernel would let `command` make a user namespace and mount in it. Containers and
/// some distributions forbid one or the other. The command itself never runs.
#[allow(unsafe_code)]
pub fn allows_namespaces(command: &mut Command) -> bool {
    // No system call fails so, and an error is the only way to return from here without an exec.
    const ALLOWED: i32 = 4000;
    let probe = || {
        // SAFETY: the descriptor table is not among what is unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?;
        mount(c"none", c"/proc", c"tmpfs", MountFlags::RDONLY, None)?;
        Err(io::Error::from_raw_os_error(ALLOWED))
    };
    // SAFETY: the closure makes two system calls and allocates nothing.
    let refusal = unsafe { command.pre_exec(probe) }.status().unwrap_err();
    refusal.raw_os_error() == Some(ALLOWED)
}
