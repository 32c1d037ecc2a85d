//! Test data: making it from a seed, and comparing megabytes of it with a readable failure.

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// `len` bytes that look random and depend only on `seed`.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Like `assert_eq!`, but says where the first difference is instead of printing everything.
#[track_caller]
pub fn assert_same(got: &[u8], want: &[u8], what: &str) {
    assert_eq!(got.len(), want.len(), "{what}: wrong length");
    if got == want {
        return;
    }
    let at = got.iter().zip(want).take_while(|(a, b)| a == b).count();
    let sectors = got.chunks(512).zip(want.chunks(512));
    let wrong = sectors.filter(|(a, b)| a != b).count();
    let near = at..got.len().min(at + 16);
    panic!(
        "{what}: {wrong} wrong sectors, from byte {at:#x}: got {:02x?}, want {:02x?}",
        &got[near.clone()],
        &want[near]
    );
}

pub fn contains(haystack: &[u8], needle: &[u8]) -> bool {
    memchr::memmem::find(haystack, needle).is_some()
}

/// Asserts a message's substance, and leaves its wording free.
#[track_caller]
pub fn assert_says(message: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(message.contains(phrase), "{phrase:?} is not in:\n{message}");
    }
}
