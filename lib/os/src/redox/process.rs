//! Redox's side of [`crate::process`].

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use super::own;
pub use super::spawn::{Child, Executable, installed_path, role, spawn_users, start};

/// Processes go by their executable's name here.
pub fn set_name(_name: &str) -> io::Result<()> {
    Ok(())
}

/// Takes a handle whose number our parent left in the environment. Once for each variable.
pub(super) fn inherited(variable: &'static str) -> Option<File> {
    static TAKEN: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let mut taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
    let number =
        std::env::var(variable).ok()?.parse().ok().filter(|_| !taken.contains(&variable))?;
    taken.push(variable);
    // A variable that has come down from an ancestor may name anything, or nothing.
    let passed =
        libredox::call::fcntl(number, libc::F_GETFD as usize, 0).is_ok_and(|flags| flags == 0);
    (passed && number > 2).then(|| own(Ok(number)).ok()).flatten().map(File::from)
}

/// Tells init, or pcid-spawner, that the stack is up.
pub fn notify_ready() {
    if let Some(Err(error)) = inherited("INIT_NOTIFY").map(|mut pipe| pipe.write_all(&[0])) {
        log::warn!("init cannot be told that the stack is up: {error}");
    }
}

/// How many times slower than real hardware the CPU is, by the cheapest system call. Under an
/// emulator a wake-up takes longer than any unscaled poll would last.
pub fn slowness() -> u32 {
    const FOUR_CLOCK_READS: Duration = Duration::from_nanos(400);
    let times = (0..8).map(|_| [(); 5].map(|()| Instant::now()));
    let best = times.map(|[first, .., last]| last - first).min().unwrap_or_default();
    (best.as_nanos() / FOUR_CLOCK_READS.as_nanos()).clamp(1, 32).try_into().unwrap_or(1)
}

/// There is no limit to raise.
pub fn raise_handle_limit() {}

pub fn handle_limit() -> u64 {
    u64::MAX
}

/// There is no swap, so all memory is as good as locked.
pub fn raise_lock_limit() -> u64 {
    u64::MAX
}

pub fn lock_memory(_start: *const u8, _len: usize) -> io::Result<()> {
    Ok(())
}

/// Runs `make` so that what it makes is open to its owner only. Other threads are affected too.
#[allow(unsafe_code)]
pub fn privately<T>(make: impl FnOnce() -> T) -> T {
    // SAFETY: umask only swaps a number.
    let set = |mask| unsafe { libc::umask(mask) };
    let old = set(0o077);
    let made = make();
    set(old);
    made
}

/// Differs between any two boots of this machine. The first to ask leaves it with ipcd, whose
/// memory lasts for one boot. Before ipcd runs, each process has its own.
pub fn boot_id() -> io::Result<u128> {
    let mut id = [0; 16];
    unique(&mut id)?;
    let fresh = u128::from_le_bytes(id);
    let path = "/scheme/shm/vblk-boot-id";
    match File::create_new(path) {
        Ok(file) => file.write_all_at(&fresh.to_le_bytes(), 0).map(|()| fresh),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            File::open(path)?.read_exact_at(&mut id, 0).map(|()| u128::from_le_bytes(id))
        }
        Err(_) => Ok(fresh),
    }
}

/// Fills `bytes` from the system's cryptographic generator, unless that has no seed.
pub fn random(bytes: &mut [u8]) -> io::Result<()> {
    if !is_seeded() {
        return Err(io::Error::other(
            "this CPU has no working RDRAND, so Redox's random numbers are the same in every boot, \
             and vblk makes no key or salt from them; use a CPU that has it (in QEMU, \
             `-cpu max`), or make the volume on another machine",
        ));
    }
    read_generator(bytes)
}

/// Fills `bytes` so that they differ from any others, as a UUID must. They may be guessable: where
/// the generator has no seed, only the time, the CPU's cycle count and the pid set them apart.
pub fn unique(bytes: &mut [u8]) -> io::Result<()> {
    read_generator(bytes)?;
    let mut hasher = DefaultHasher::new();
    for part in bytes.chunks_mut(8) {
        (SystemTime::now(), Instant::now(), cycles(), std::process::id()).hash(&mut hasher);
        part.iter_mut().zip(hasher.finish().to_le_bytes()).for_each(|(byte, mask)| *byte ^= mask);
    }
    Ok(())
}

#[allow(unsafe_code)]
fn cycles() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has this instruction, which only reads a counter.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

/// Does what needs a path, before the sandbox forbids that.
pub(super) fn prepare_random() -> io::Result<()> {
    is_seeded();
    read_generator(&mut [])
}

/// randd takes its seed from the CPU's generator alone. Without one, the seed is all zeros.
fn is_seeded() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(has_generator)
}

/// Some CPUs claim RDRAND and return one value for ever, which randd does not notice.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn has_generator() -> bool {
    let draw = |_| {
        let mut value = 0;
        // SAFETY: this is called only after the feature has been found.
        (unsafe { std::arch::x86_64::_rdrand64_step(&mut value) } == 1).then_some(value)
    };
    std::is_x86_feature_detected!("rdrand")
        && (0..16).filter_map(draw).collect::<std::collections::BTreeSet<_>>().len() >= 8
}

/// Of the other architectures, randd has a seed only on AArch64, with the feature `rand`.
#[cfg(not(target_arch = "x86_64"))]
fn has_generator() -> bool {
    let cpu = std::fs::read_to_string("/scheme/sys/cpu").unwrap_or_default();
    let features = cpu.lines().find_map(|line| line.strip_prefix("Features:"));
    cfg!(target_arch = "aarch64")
        && features.is_some_and(|all| all.split(' ').any(|it| it == "rand"))
}

fn read_generator(bytes: &mut [u8]) -> io::Result<()> {
    static SOURCE: OnceLock<io::Result<File>> = OnceLock::new();
    let source = SOURCE.get_or_init(|| File::open("/scheme/rand"));
    source.as_ref().map_err(|error| io::Error::from(error.kind()))?.read_exact(bytes)
}
