//! A device in memory that insists on aligned reads inside its bounds, and helpers around it.

#![allow(dead_code, reason = "each test program uses a part of it")]

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use vblk_crypt::luks::{self, Argon2Cost, Error, Hash, NewKey, Options, Pbkdf, Version, Volume};

pub const PASSPHRASE: &[u8] = b"correct horse\n";

const CHEAP_ARGON2: Argon2Cost = Argon2Cost { memory_kib: 64, passes: 4, lanes: 2 };

pub const fn cheap_pbkdf2(hash: Hash) -> Pbkdf {
    let iterations = 1000;
    Pbkdf::Pbkdf2 { hash, iterations }
}

pub const CHEAP_PBKDFS: [Pbkdf; 5] = [
    Pbkdf::Argon2id(CHEAP_ARGON2),
    Pbkdf::Argon2i(CHEAP_ARGON2),
    cheap_pbkdf2(Hash::Sha1),
    cheap_pbkdf2(Hash::Sha256),
    cheap_pbkdf2(Hash::Sha512),
];

/// Runs a future that never has to wait.
pub fn finish<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("the future waited"),
    }
}

pub fn reader(device: &[u8]) -> impl AsyncFn(u64, &mut [u8]) -> Result<(), String> {
    async move |offset, buffer: &mut [u8]| {
        assert!(offset.is_multiple_of(4096) && buffer.len().is_multiple_of(4096));
        buffer.copy_from_slice(&device[usize::try_from(offset).unwrap()..][..buffer.len()]);
        Ok(())
    }
}

pub fn find(device: &[u8]) -> Result<Option<luks::Header>, Error> {
    finish(luks::find(reader(device), device.len() as u64))
}

pub fn open(device: &[u8], passphrase: &[u8]) -> Result<Volume, Error> {
    let header = find(device)?.expect("the device has a header");
    finish(header.unlock(reader(device), passphrase))
}

/// A new device with `data_size` bytes after the header.
pub fn formatted(seed: u64, sector_size: u32, pbkdf: Pbkdf, data_size: usize) -> (Volume, Vec<u8>) {
    made(seed, Options { version: Version::Luks2, sector_size, pbkdf }, data_size)
}

pub fn luks1(data_size: usize) -> (Volume, Vec<u8>) {
    let pbkdf = cheap_pbkdf2(Hash::Sha256);
    made(1, Options { version: Version::Luks1, sector_size: 512, pbkdf }, data_size)
}

fn made(seed: u64, options: Options, data_size: usize) -> (Volume, Vec<u8>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (volume, header) = luks::format(&options, PASSPHRASE, |bytes| rng.fill(bytes)).unwrap();
    assert!(header.len().is_multiple_of(4096));
    let mut device = vec![0; usize::try_from(volume.data_offset).unwrap() + data_size];
    device[..header.len()].copy_from_slice(&header);
    (volume, device)
}

/// Adds the passphrase `new`, and removes the slots `old`.
pub fn change(device: &mut [u8], key: &[u8], new: Option<&[u8]>, old: &[u8]) -> Result<(), Error> {
    let header = find(device)?.expect("the device has a header");
    let (pbkdf, salt) = (cheap_pbkdf2(header.luks1_hash()?.unwrap_or(Hash::Sha256)), &[5; 32]);
    let slot_key = new.map(|new| pbkdf.derive(new, salt, key.len()).unwrap());
    let new = slot_key.as_ref().map(|slot_key| NewKey { pbkdf, salt, slot_key });
    for step in header.change(key, new, old, fastrand::fill)? {
        let offset = usize::try_from(step.offset).unwrap();
        device[offset..][..step.bytes.len()].copy_from_slice(&step.bytes);
    }
    Ok(())
}

#[track_caller]
pub fn assert_refused(device: &[u8], words: &str) {
    let message = open(device, PASSPHRASE).unwrap_err().to_string();
    assert!(message.contains(words), "{words:?} is not in: {message}");
}
