//! A LUKS header that crypt has made is changed, given a right checksum again, and unlocked.
//! The result must be an error, or the same key for data that lies inside the device. Replacing
//! the passphrase must then be refused, or work without a write to the data.

use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use vblk_crypt::luks::{self, Argon2Cost, Hash, NewKey, Options, Pbkdf, Version, Volume};

use crate::input::{Input, low};

const PASSPHRASE: &[u8] = b"correct horse";
const COPY: usize = 16_384;
const JSON: usize = 4096;
const DATA_OFFSET: u64 = Version::Luks2.data_offset();
const PBKDF2: Pbkdf = Pbkdf::Pbkdf2 { hash: Hash::Sha1, iterations: 1 };
const SLOW_ITERATIONS: std::ops::RangeInclusive<u64> = 4097..=200_000_000;

/// Each volume, with the start of its device.
static VOLUMES: LazyLock<[(Version, Volume, Vec<u8>); 3]> = LazyLock::new(|| {
    let argon2 = Pbkdf::Argon2id(Argon2Cost { memory_kib: 32, passes: 1, lanes: 2 });
    [(Version::Luks2, argon2), (Version::Luks2, PBKDF2), (Version::Luks1, PBKDF2)].map(
        |(version, pbkdf)| {
            let options = Options { version, sector_size: 512, pbkdf };
            let mut rng = fastrand::Rng::with_seed(1);
            let (volume, image) = luks::format(&options, PASSPHRASE, |it| rng.fill(it)).unwrap();
            (version, volume, image)
        },
    )
});

/// Returns whether the changed header gave a volume.
pub fn luks(bytes: &[u8]) -> bool {
    let volumes = &*VOLUMES;
    crate::in_bounded_memory(bytes, |input| {
        let (version, original, image) = input.pick(volumes);
        let mut device = Device { size: 0, writes: vec![(0, image)] };
        let image = &mut device.writes[0].1;
        let header_end = image.len() as u64;
        let may_hash = match version {
            Version::Luks1 => change_luks1(image, input),
            Version::Luks2 => change_luks2(image, input),
        };
        device.size = input.mostly(&[8192, 8192, 8192, 512, 0].map(|it| original.data_offset + it));
        let Some(header) = device.find().filter(|_| may_hash) else { return false };
        let Ok(volume) = device.unlock(&header, PASSPHRASE) else { return false };
        let least = volume.data_size.unwrap_or(volume.sector_size.into());
        assert!(volume.key == original.key);
        assert!(volume.data_offset >= header_end - 4096, "the data overlaps its key slot");
        assert!(volume.data_offset + least <= device.size, "the data ends outside the device");
        if input.one_in(2) {
            replace_passphrase(device, &header, &volume);
        }
        true
    })
}

fn replace_passphrase(mut device: Device, header: &luks::Header, volume: &Volume) {
    let slot_key = PBKDF2.derive(b"new", &[1; 32], volume.key.len()).unwrap();
    let new = NewKey { pbkdf: PBKDF2, salt: &[1; 32], slot_key: &slot_key };
    let old = [header.slots().unwrap()[0].0];
    let Ok(steps) = header.change(&volume.key, Some(new), &old, |it| it.fill(7)) else { return };
    for step in steps {
        assert!(step.offset + step.bytes.len() as u64 <= volume.data_offset, "data is overwritten");
        device.writes.push((step.offset, step.bytes));
    }
    assert_eq!(device.unlock(&device.find().unwrap(), b"new").as_ref(), Ok(volume));
}

/// Zeros, under these writes.
struct Device {
    size: u64,
    writes: Vec<(u64, Vec<u8>)>,
}

impl Device {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), String> {
        let end = offset + into.len() as u64;
        assert!((offset | end).is_multiple_of(4096), "a misaligned read");
        assert!(end <= self.size, "a read outside the device");
        into.fill(0);
        for (at, bytes) in &self.writes {
            let (from, to) = (offset.max(*at), end.min(at + bytes.len() as u64));
            if from < to {
                let within = |base| [from, to].map(|it| usize::try_from(it - base).unwrap());
                let ([a, b], [c, d]) = (within(offset), within(*at));
                into[a..b].copy_from_slice(&bytes[c..d]);
            }
        }
        Ok(())
    }

    fn find(&self) -> Option<luks::Header> {
        finish(luks::find(async |at, into: &mut [u8]| self.read(at, into), self.size)).ok()?
    }

    fn unlock(&self, header: &luks::Header, passphrase: &[u8]) -> Result<Volume, luks::Error> {
        finish(header.unlock(async |at, into: &mut [u8]| self.read(at, into), passphrase))
    }
}

/// Each of these two returns whether the header is quick to try.
fn change_luks1(image: &mut [u8], input: &mut Input) -> bool {
    let words = image[..592].as_chunks_mut::<4>().0;
    for _ in 0..input.pick(&[1, 1, 0, 2, 3, 6]) {
        // Any word; the data's offset, the key's size or the digest's cost; or a slot's number.
        let (any, slot) = (input.below(words.len()), 52 + 12 * input.below(8));
        let word = input.pick(&[any, any, 26, 27, 41, slot, slot + 1, slot + 10, slot + 11]);
        let value = match input.below(4) {
            0 => input.pick(&[0x00ac_71f3, 0xdead, 32, 4000]),
            1 => u32::from_be_bytes(words[word]).wrapping_add_signed(input.pick(&[1, -1, 8, -8])),
            _ => low(input.number()),
        };
        words[word] = value.to_be_bytes();
    }
    let mut costs = (53..words.len()).step_by(12).chain([41]);
    costs.all(|word| !SLOW_ITERATIONS.contains(&u32::from_be_bytes(words[word]).into()))
}

fn change_luks2(image: &mut [u8], input: &mut Input) -> bool {
    let (first, second) = image[..2 * COPY].split_at_mut(COPY);
    match input.below(4) {
        // Without its twin, the changed copy is the only one to go by.
        0 | 1 => (change(first, input), second.fill(0)),
        2 => (first.fill(0), change(second, input)),
        _ => (change(first, input), change(second, input)),
    };
    [first, second].into_iter().all(|copy| {
        text(copy).is_empty() || serde_json::from_slice(text(copy)).is_ok_and(|it| is_quick(&it))
    })
}

fn finish<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("it waits for ever"),
    }
}

fn text(copy: &[u8]) -> &[u8] {
    copy[JSON..].split(|byte| *byte == 0).next().unwrap()
}

/// Whether each cost is either small or past its limit. One in between is rightly slow.
fn is_quick(json: &Value) -> bool {
    let slow = [("iterations", SLOW_ITERATIONS), ("memory", 257..=4 << 20), ("time", 9..=16 << 20)];
    let is_slow = |(key, range): &(&str, std::ops::RangeInclusive<u64>)| {
        json[key].as_u64().is_some_and(|cost| range.contains(&cost))
    };
    !slow.iter().any(is_slow) && json.as_object().is_none_or(|all| all.values().all(is_quick))
}

fn change(copy: &mut [u8], input: &mut Input) {
    let mut json = serde_json::from_slice(text(copy)).unwrap();
    for _ in 0..input.pick(&[1, 1, 0, 2, 3, 6]) {
        change_member(&mut json, input);
    }
    let mut new = json.to_string().into_bytes();
    new.truncate(COPY - JSON);
    input.spoil(8, &mut new);
    new.resize(COPY - JSON, 0);
    copy[JSON..].copy_from_slice(&new);
    // The magic, version, size and sequence number; the hash's name; and where it belongs.
    for field in [0..24, 72..80, 256..264] {
        input.spoil(12, &mut copy[field]);
    }
    copy[448..512].fill(0);
    let checksum = Sha256::digest(&*copy);
    copy[448..480].copy_from_slice(&checksum);
}

/// Replaces, removes, copies or adds a member, at any depth.
fn change_member(json: &mut Value, input: &mut Input) {
    if let Some(members) = json.as_object_mut().filter(|members| !members.is_empty()) {
        let key = members.keys().nth(input.below(members.len())).unwrap().clone();
        match input.below(24) {
            ..20 => return change_member(&mut members[&key], input),
            20 => return drop(members.remove(&key)),
            21 => return drop(members.insert(input.below(40).to_string(), members[&key].clone())),
            22 => {
                let optional = ["priority", "requirements", "integrity", "hash", "iterations"];
                return drop(members.insert(input.pick(&optional).into(), value(false, input)));
            }
            _ => {}
        }
    }
    *json = value(json.is_string(), input);
}

fn value(was_string: bool, input: &mut Input) -> Value {
    let words = ["", "dynamic", "pbkdf2", "argon2i", "sha1", "sha512", "AAAA", "\x1b[2J"];
    match input.below(12) {
        0..7 if was_string => input.number().to_string().into(),
        0..7 => input.number().into(),
        7 => (DATA_OFFSET - 8192 + 512 * input.below(40) as u64).to_string().into(),
        8 => input.pick(&words).into(),
        9 => (0..input.below(4)).map(|_| input.below(40).to_string()).collect(),
        10 => {
            json!({"type": input.pick(&words), "mandatory": [input.pick(&["online-reencrypt", ""])]})
        }
        _ => input.pick(&[json!(null), json!(-1), json!(0.5), json!({})]),
    }
}
