//! A LUKS2 header that crypt has made is changed, given a right checksum again, and unlocked.
//! The result must be an error, or the same key for data that lies inside the device.

use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use vblk_crypt::luks::{self, Argon2Cost, DATA_OFFSET, Hash, Options, Pbkdf, Volume};

use crate::input::Input;

const PASSPHRASE: &[u8] = b"correct horse";
const COPY: usize = 16_384;
const JSON: usize = 4096;
const SIZE: u64 = DATA_OFFSET + 8192;

/// Each volume, with the start of its device.
static VOLUMES: LazyLock<[(Volume, Vec<u8>); 2]> = LazyLock::new(|| {
    let argon2 = Pbkdf::Argon2id(Argon2Cost { memory_kib: 32, passes: 1, lanes: 2 });
    [argon2, Pbkdf::Pbkdf2 { hash: Hash::Sha1, iterations: 1 }].map(|pbkdf| {
        let (options, mut rng) = (Options { sector_size: 512, pbkdf }, fastrand::Rng::with_seed(1));
        let (volume, image) = luks::format(&options, PASSPHRASE, |it| rng.fill(it)).unwrap();
        (volume, [image.primary, image.secondary, image.key_slot].concat())
    })
});

/// Returns whether the changed header gave a volume.
pub fn luks(bytes: &[u8]) -> bool {
    let volumes = &*VOLUMES;
    crate::in_bounded_memory(bytes, |input| {
        let (original, mut device) = input.pick(volumes);
        let header_end = device.len() as u64;
        let (first, second) = device[..2 * COPY].split_at_mut(COPY);
        match input.below(4) {
            // Without its twin, the changed copy is the only one to go by.
            0 | 1 => (change(first, input), second.fill(0)),
            2 => (first.fill(0), change(second, input)),
            _ => (change(first, input), change(second, input)),
        };
        let may_hash = [first, second].into_iter().all(|copy| {
            text(copy).is_empty()
                || serde_json::from_slice(text(copy)).is_ok_and(|it| is_quick(&it))
        });
        let size = input.mostly(&[SIZE, SIZE, SIZE, DATA_OFFSET + 512, DATA_OFFSET]);
        let read = async |offset: u64, into: &mut [u8]| {
            assert!((offset | into.len() as u64).is_multiple_of(4096), "a misaligned read");
            assert!(offset + into.len() as u64 <= size, "a read outside the device");
            let stored = device.get(offset.try_into().unwrap()..).unwrap_or_default();
            let len = stored.len().min(into.len());
            into[..len].copy_from_slice(&stored[..len]);
            into[len..].fill(0);
            Ok(())
        };
        let Ok(Some(header)) = finish(luks::find(read, size)) else { return false };
        let unlocked = match input.one_in(4) {
            _ if !may_hash => return false,
            true => header.unlock_with_volume_key(&original.key),
            false => finish(header.unlock(read, PASSPHRASE)).inspect(|volume| {
                assert!(volume.data_offset >= header_end - 4096, "the data overlaps its key slot");
            }),
        };
        let Ok(volume) = unlocked else { return false };
        let least = volume.data_size.unwrap_or(volume.sector_size.into());
        assert!(volume.key == original.key && volume.data_offset >= 2 * COPY as u64);
        assert!(volume.data_offset + least <= size, "the data ends outside the device");
        true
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
    let slow =
        [("iterations", 4097..=200_000_000), ("memory", 257..=4 << 20), ("time", 9..=16 << 20)];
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
