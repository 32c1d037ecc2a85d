//! LUKS2 headers that are whole, damaged and hostile. Offsets here are written out by hand, so
//! that they check the crate's layout instead of sharing it.

mod common;

use common::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use vblk_crypt::luks::{self, Argon2Cost, Error, Options, Pbkdf, Volume};

const COPY: usize = 16384;

fn small_device() -> (Volume, Vec<u8>) {
    formatted(1, 512, CHEAP_PBKDFS[0], 8192)
}

fn repair_checksum(copy: &mut [u8]) {
    copy[448..512].fill(0);
    let checksum = Sha256::digest(&copy[..COPY]);
    copy[448..480].copy_from_slice(&checksum);
}

fn json_of(copy: &[u8]) -> Value {
    let text = copy[4096..].split(|&byte| byte == 0).next().unwrap();
    serde_json::from_slice(text).unwrap()
}

fn edit(copy: &mut [u8], change: impl FnOnce(&mut Value)) {
    let mut json = json_of(copy);
    change(&mut json);
    let text = json.to_string();
    copy[4096..COPY].fill(0);
    copy[4096..COPY][..text.len()].copy_from_slice(text.as_bytes());
    repair_checksum(copy);
}

/// Sets or adds the member at a JSON pointer.
fn set(copy: &mut [u8], pointer: &str, value: Value) {
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    edit(copy, |json| json.pointer_mut(parent).unwrap()[key] = value);
}

fn set_seqid(copy: &mut [u8], seqid: u64) {
    copy[16..24].copy_from_slice(&seqid.to_be_bytes());
    repair_checksum(copy);
}

#[test]
fn a_new_header_opens_with_its_passphrase_and_no_other() {
    for pbkdf in CHEAP_PBKDFS {
        for sector_size in [512, 4096] {
            let (volume, device) = formatted(1, sector_size, pbkdf, 4096 + 512);
            assert_eq!((volume.key.len(), volume.sector_size), (64, sector_size));
            assert_eq!(open(&device, PASSPHRASE), Ok(volume));
            assert_eq!(open(&device, b"correct horse"), Err(Error::WrongKey));
        }
    }
}

#[test]
fn only_its_own_volume_key_opens_a_header() {
    let (volume, device) = small_device();
    let header = find(&device).unwrap().unwrap();
    let wrong = header.unlock_with_volume_key(&[7; 64]);
    assert_eq!(wrong, Err(Error::WrongVolumeKey));
    assert_eq!(header.unlock_with_volume_key(&volume.key), Ok(volume));
}

#[test]
fn pbkdfs_are_known_by_name() {
    assert_eq!("argon2id".parse(), Ok(Pbkdf::default()));
    assert_eq!("argon2i".parse(), Ok(Pbkdf::Argon2i(Argon2Cost::default())));
    assert!(matches!("pbkdf2".parse(), Ok(Pbkdf::Pbkdf2 { .. })));
    let error = "scrypt".parse::<Pbkdf>().unwrap_err();
    assert_eq!(error.to_string(), "PBKDF \"scrypt\" is not supported");
}

#[test]
fn format_refuses_a_sector_size_that_dm_crypt_lacks() {
    for sector_size in [0, 256, 520, 8192] {
        let pbkdf = CHEAP_PBKDFS[0];
        let made = luks::format(&Options { sector_size, pbkdf }, b"", |bytes| bytes.fill(1));
        assert!(matches!(made, Err(Error::Unsupported(_))));
    }
}

#[test]
fn a_device_without_magic_has_no_header_whatever_its_size() {
    for size in [0, 512, 4096, COPY + 512, 5 << 20] {
        assert!(find(&vec![0x5a; size]).unwrap().is_none());
    }
}

#[test]
fn either_copy_is_enough_and_none_is_an_error() {
    let (volume, mut device) = small_device();
    for damaged in [0, 9, 200, 5000, COPY, COPY + 5000] {
        device[damaged] ^= 1;
        assert_eq!(open(&device, PASSPHRASE).as_ref(), Ok(&volume));
        device[damaged] ^= 1;
    }
    device[0] ^= 1;
    device[COPY + 5000] ^= 1;
    assert_refused(&device, "first: no LUKS magic; second: wrong checksum");
}

#[test]
fn the_newer_copy_decides_even_when_it_is_unsupported() {
    for newer in [0, COPY] {
        let (_, mut device) = small_device();
        set_seqid(&mut device[newer..], 2);
        set(&mut device[newer..], "/segments/0/iv_tweak", json!("8"));
        assert_eq!(open(&device, PASSPHRASE).unwrap().first_tweak, 8);
        set(&mut device[newer..], "/segments/0/type", json!("linear"));
        assert_refused(&device, "segment type \"linear\"");
    }
}

#[test]
fn a_read_error_is_survived_or_reported_but_never_taken_for_a_blank_device() {
    let find_failing = |device: &[u8], bad: u64| {
        let read = async |offset, buffer: &mut [u8]| match offset == bad {
            true => Err("media error".to_owned()),
            false => reader(device)(offset, buffer).await,
        };
        finish(luks::find(read, device.len() as u64))
    };
    let (_, device) = small_device();
    for bad in [0, COPY as u64] {
        assert!(find_failing(&device, bad).unwrap().is_some());
        let blank = find_failing(&[0; 4 * COPY], bad);
        assert!(matches!(blank, Err(Error::Read { offset, .. }) if offset == bad));
    }
}

#[test]
fn a_truncated_device_is_refused() {
    let (_, device) = small_device();
    assert_refused(&device[..8192], "the device ends inside it");
    for size in [COPY, 3 * COPY, 16 << 20] {
        assert_refused(&device[..size], "does not fit");
    }
}

#[test]
fn what_is_unsupported_unsafe_or_too_costly_is_refused_by_name() {
    let required = |name| json!({ "mandatory": [name] });
    let pbkdf2 = json!({"type": "pbkdf2", "hash": "sha1", "iterations": u32::MAX});
    let cases = [
        ("/config/requirements", required("opal"), "\"opal\""),
        ("/config/requirements", required("\x1b[2J"), "\\u{1b}[2J"),
        ("/config/keyslots_size", json!("4096"), "outside the key"),
        ("/segments/0/integrity", json!({"type": "aead"}), "integrity"),
        ("/segments/0/offset", json!("0"), "overlaps"),
        ("/segments/0/offset", json!("16776704"), "overlaps"),
        ("/segments/0/offset", json!("16777217"), "misaligned"),
        ("/segments/0/size", json!("8704"), "does not fit"),
        ("/segments/0/size", json!("18446744073709551104"), "not fit"),
        ("/segments/0/size", json!("100"), "whole sectors"),
        ("/segments/0/sector_size", json!(0), "sector size 0"),
        ("/digests/0/digest", json!(""), "digest has 0 bytes"),
        ("/digests/0/iterations", json!(u32::MAX), "iterations"),
        ("/digests/0/keyslots", json!([]), "no key slot in use"),
        ("/keyslots/0/priority", json!(0), "no key slot in use"),
        ("/keyslots/0/key_size", json!(48), "not 48"),
        ("/keyslots/0/area/offset", json!("4096"), "outside the key"),
        ("/keyslots/0/area/size", json!("4096"), "too small"),
        ("/keyslots/0/af/stripes", json!(u32::MAX), "stripes"),
        ("/keyslots/0/af/stripes", json!(4001), "4001 stripes"),
        ("/keyslots/0/af/hash", json!("whirlpool"), "whirlpool"),
        ("/keyslots/0/kdf", pbkdf2, "iterations"),
        ("/keyslots/0/kdf/memory", json!(4194305), "Argon2 memory"),
        ("/keyslots/0/kdf/time", json!(u32::MAX), "Argon2 passes"),
        ("/keyslots/0/kdf/cpus", json!(u32::MAX), "Argon2 lanes"),
    ];
    let (_, mut device) = small_device();
    let intact = device[..COPY].to_vec();
    for (pointer, value, words) in cases {
        device[..COPY].copy_from_slice(&intact);
        set(&mut device, pointer, value);
        assert_refused(&device, words);
    }
}

#[test]
fn an_unusable_slot_neither_hides_a_later_one_nor_passes_for_a_wrong_key() {
    let (volume, mut device) = small_device();
    edit(&mut device, |json| {
        json["keyslots"]["7"] = json["keyslots"]["0"].clone();
        json["keyslots"]["0"]["kdf"]["type"] = json!("scrypt");
        json["digests"]["0"]["keyslots"] = json!(["0", "7"]);
    });
    assert_eq!(open(&device, PASSPHRASE), Ok(volume));
    let other = open(&device, b"other");
    assert!(matches!(other, Err(Error::UnusableSlot { slot: 0, .. })));
}

#[test]
fn a_slot_that_starts_inside_a_block_opens() {
    let (volume, mut device) = small_device();
    device.copy_within(32768..32768 + 256_000, 36352);
    set(&mut device, "/keyslots/0/area/offset", json!("36352"));
    assert_eq!(open(&device, PASSPHRASE), Ok(volume));
}

#[test]
fn a_header_is_refused_past_32_key_slots() {
    let (volume, mut device) = small_device();
    let mut open_with = |slots: u8| {
        edit(&mut device, |json| {
            for slot in 1..slots {
                json["keyslots"][slot.to_string()] = json["keyslots"]["0"].clone();
            }
        });
        open(&device, PASSPHRASE).map_err(|error| error.to_string())
    };
    assert_eq!(open_with(32), Ok(volume));
    assert_eq!(open_with(33), Err("invalid LUKS2 header: it has 33 key slots".into()));
}

#[test]
fn a_copy_over_4_mib_is_refused_unread() {
    let (_, mut device) = small_device();
    device[COPY..2 * COPY].fill(0);
    for (size, words) in [(4u64 << 20, "wrong checksum"), (8 << 20, "impossible size")] {
        device[8..16].copy_from_slice(&size.to_be_bytes());
        assert_refused(&device, words);
    }
}
