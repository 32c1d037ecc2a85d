//! LUKS headers that are whole, damaged and hostile. Offsets here are written out by hand, so
//! that they check the crate's layout instead of sharing it.

mod common;

use common::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use vblk_crypt::luks::{self, Argon2Cost, Error, Options, Pbkdf, Version, Volume};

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
        let options = Options { version: Version::Luks2, sector_size, pbkdf };
        let made = luks::format(&options, b"", |bytes| bytes.fill(1));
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
        ("/keyslots/0/af/hash", json!("md5"), "md5"),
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
    assert_eq!(open_with(33), Err("invalid LUKS header: it has 33 key slots".into()));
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

#[test]
fn a_luks1_header_that_is_unsupported_or_unsafe_is_refused_by_name() {
    let cases: [(usize, &[u8], &str); 11] = [
        (4, b"\xde\xad", "re-encryption is unfinished"),
        (8, b"twofish", "cipher \"twofish-xts-plain64\""),
        (40, b"xts-plain\0", "cipher \"aes-xts-plain\""),
        (72, b"md5\0", "hash \"md5\""),
        (104, &[0; 4], "detached header"),
        (104, &[255; 4], "does not fit"),
        (108, &[0, 0, 0, 48], "not 48"),
        (208, &[0, 0, 0xde, 0xad], "no key slot in use"),
        (212, &[255; 4], "iterations"),
        (248, &[255; 4], "overlaps"),
        (252, &[255; 4], "stripes"),
    ];
    let (volume, intact) = luks1(4096);
    assert_eq!(open(&intact, PASSPHRASE), Ok(volume));
    for (offset, bytes, words) in cases {
        let mut device = intact.clone();
        device[offset..][..bytes.len()].copy_from_slice(bytes);
        assert_refused(&device, words);
    }
}

#[test]
fn every_slot_can_be_filled_and_all_but_the_last_emptied() {
    for ((volume, mut device), slots) in [(luks1(4096), 8), (small_device(), 32)] {
        let key = &volume.key;
        (1..slots).for_each(|slot| change(&mut device, key, Some(&[slot]), &[]).unwrap());
        assert!(matches!(change(&mut device, key, Some(b"more"), &[]), Err(Error::NoRoom(_))));
        // Only LUKS2 has an area to spare, so that the old slot is not overwritten in place.
        assert_eq!(change(&mut device, key, Some(b"other"), &[3]).is_ok(), slots == 32);
        let last = slots - 1;
        (0..last).for_each(|slot| change(&mut device, key, None, &[slot]).unwrap());
        assert_eq!(change(&mut device, key, None, &[last]), Err(Error::LastKey));
        assert_eq!(change(&mut device, key, None, &[0]), Err(Error::NoSuchSlot(0)));
        assert_eq!(open(&device, PASSPHRASE), Err(Error::WrongKey));
        assert_eq!(open(&device, &[last]), Ok(volume));
    }
}

#[test]
fn an_old_header_does_not_bring_a_removed_passphrase_back() {
    for ((volume, mut device), len) in [(luks1(4096), 4096), (small_device(), 2 * COPY)] {
        let old = device[..len].to_vec();
        change(&mut device, &volume.key, Some(b"new"), &[0]).unwrap();
        assert_eq!(open(&device, b"new"), Ok(volume));
        device[..len].copy_from_slice(&old);
        assert_eq!(open(&device, PASSPHRASE), Err(Error::WrongKey));
    }
}

#[test]
fn a_change_keeps_what_it_does_not_know_and_mends_a_damaged_copy() {
    let (volume, mut device) = small_device();
    edit(&mut device[COPY..], |json| {
        json["tokens"]["3"] = json!({"type": "x", "keyslots": ["0"], "more": [u64::MAX, "é"]});
        json["config"]["flags"] = json!(["allow-discards"]);
        json["keyslots"]["0"]["priority"] = json!(2);
        json["future"] = json!({"a": null});
    });
    device[..4096].fill(0);
    let mut before = json_of(&device[COPY..]);
    change(&mut device, &volume.key, Some(b"new"), &[0]).unwrap();
    let after = json_of(&device);
    for part in ["kdf", "area"] {
        before["keyslots"]["0"][part] = after["keyslots"]["0"][part].clone();
    }
    assert_eq!([&after, &json_of(&device[COPY..])], [&before; 2]);
    device[COPY..2 * COPY].fill(0);
    assert_eq!(open(&device, b"new"), Ok(volume));
}

#[test]
fn a_change_that_could_harm_another_slot_or_does_not_fit_is_refused() {
    let refused = |(volume, mut device): (Volume, Vec<u8>), words: &str| {
        let error = change(&mut device, &volume.key, Some(b"new"), &[]).unwrap_err().to_string();
        assert!(error.contains(words), "{words:?} is not in: {error}");
    };
    let twin = json_of(&small_device().1)["keyslots"]["0"].clone();
    for (pointer, value, words) in [
        ("/keyslots/1", twin, "overlap"),
        ("/config/keyslots_size", json!("262144"), "key slot area cannot take"),
        ("/config/filler", json!("x".repeat(11_400)), "JSON area cannot take"),
    ] {
        let (volume, mut device) = small_device();
        set(&mut device, pointer, value);
        refused((volume, device), words);
    }
    for (sector, words) in [(9u32, "overlap"), (4000, "overlap"), (5000, "outside")] {
        let (volume, mut device) = luks1(4096);
        device[296..300].copy_from_slice(&sector.to_be_bytes());
        refused((volume, device), words);
    }
}

/// The fixture is an image from `qemu-img convert -O luks`, less the seven slots that are unused.
#[test]
fn a_luks1_volume_that_qemu_made_opens_and_decrypts() {
    let fixture = include_bytes!("qemu-luks1.bin");
    let (header, sector) = fixture.split_at(fixture.len() - 512);
    let mut device = header.to_vec();
    device.resize(2 << 20, 0);
    let (volume, mut plain) = (open(&device, PASSPHRASE).unwrap(), [0; 512]);
    vblk_crypt::xts::Xts::new(&volume.key).unwrap().decrypt(0, 512, sector, &mut plain);
    assert_eq!((volume.data_offset, plain), (2056 * 512, [b'q'; 512]));
}
