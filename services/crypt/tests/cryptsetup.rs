//! Real cryptsetup judges the headers and the ciphertext, in both directions.
//!
//! Offline re-encryption moves data through cryptsetup's own cipher code, so these tests need no
//! device-mapper.

mod common;

use std::fs;
use std::process::Command;

use common::*;
use tempfile::TempDir;
use vblk_crypt::luks::{Error, Pbkdf, Volume};
use vblk_crypt::xts::Xts;

const DATA_SIZE: usize = 1 << 20;
const PBKDF2: &str = "--pbkdf pbkdf2 --pbkdf-force-iterations 1000";
const ARGON2_COST: &str = "--pbkdf-force-iterations 4 --pbkdf-memory 64 --pbkdf-parallel 2";
const REENCRYPT: &str = "reencrypt disk --force-offline-reencrypt";

/// A folder with the files `disk`, `key` and `other-key`.
struct Bench(TempDir);

impl Bench {
    fn new(disk: &[u8]) -> Bench {
        let bench = Bench(TempDir::new().unwrap());
        bench.write("disk", disk);
        bench.write("key", PASSPHRASE);
        bench.write("other-key", b"other");
        bench
    }

    fn luks_format(options: &str) -> Bench {
        let bench = Bench::new(&vec![0; 17 << 20]);
        bench.cryptsetup(&format!("luksFormat disk {PBKDF2} {options}"));
        bench
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn disk(&self) -> Vec<u8> {
        fs::read(self.0.path().join("disk")).unwrap()
    }

    #[track_caller]
    fn cryptsetup(&self, arguments: &str) -> String {
        let output = Command::new("cryptsetup")
            .args(["--batch-mode", "--key-file", "key"])
            .args(arguments.split_whitespace())
            .current_dir(self.0.path())
            .output()
            .expect("cryptsetup is installed");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "cryptsetup {arguments}: {errors}");
        String::from_utf8(output.stdout).unwrap()
    }
}

/// Never the same twice: cryptsetup locks a re-encryption by UUID, across the whole machine.
fn fresh_volume(sector_size: u32, pbkdf: Pbkdf) -> (Volume, Vec<u8>) {
    formatted(fastrand::u64(..), sector_size, pbkdf, DATA_SIZE)
}

fn plaintext() -> Vec<u8> {
    let mut bytes = vec![0; DATA_SIZE];
    fastrand::Rng::with_seed(2).fill(&mut bytes);
    bytes
}

fn data_range(volume: &Volume) -> std::ops::Range<usize> {
    let start = usize::try_from(volume.data_offset).unwrap();
    start..start + DATA_SIZE
}

fn decrypt(volume: &Volume, disk: &[u8]) -> Vec<u8> {
    let mut plain = vec![0; DATA_SIZE];
    let (xts, sector_size) = (Xts::new(&volume.key).unwrap(), volume.sector_size as usize);
    xts.decrypt(volume.first_tweak, sector_size, &disk[data_range(volume)], &mut plain);
    plain
}

fn encrypt(volume: &Volume, disk: &mut [u8]) {
    let (xts, sector_size) = (Xts::new(&volume.key).unwrap(), volume.sector_size as usize);
    xts.encrypt(volume.first_tweak, sector_size, &plaintext(), &mut disk[data_range(volume)]);
}

#[test]
#[ignore = "needs cryptsetup"]
fn we_read_what_cryptsetup_encrypted() {
    let variants = [
        (64, format!("--pbkdf argon2id {ARGON2_COST}")),
        (32, format!("--pbkdf argon2i {ARGON2_COST}")),
        (64, format!("{PBKDF2} --hash sha1")),
        (32, format!("{PBKDF2} --hash sha256")),
        (64, format!("{PBKDF2} --hash sha512")),
    ];
    for (key_size, pbkdf) in variants {
        for sector_size in [512, 4096] {
            let mut disk = plaintext();
            disk.resize(DATA_SIZE + (4 << 20), 0);
            let bench = Bench::new(&disk);
            bench.cryptsetup(&format!(
                "{REENCRYPT} --encrypt --reduce-device-size 4M --sector-size {sector_size} \
                 --key-size {} {pbkdf}",
                key_size * 8
            ));
            let disk = bench.disk();
            let volume = open(&disk, PASSPHRASE).unwrap();
            assert_eq!((volume.key.len(), volume.sector_size), (key_size, sector_size));
            assert!(decrypt(&volume, &disk) == plaintext(), "{sector_size} {pbkdf}");
        }
    }
}

#[test]
#[ignore = "needs cryptsetup"]
fn cryptsetup_decrypts_what_we_encrypted() {
    for pbkdf in CHEAP_PBKDFS {
        for sector_size in [512, 4096] {
            let (volume, mut disk) = fresh_volume(sector_size, pbkdf);
            encrypt(&volume, &mut disk);
            let bench = Bench::new(&disk);
            bench.cryptsetup(&format!("{REENCRYPT} --decrypt --header exported"));
            assert!(bench.disk()[..DATA_SIZE] == plaintext(), "{sector_size} {pbkdf:?}");
        }
    }
}

#[test]
#[ignore = "needs cryptsetup"]
fn cryptsetup_finds_nothing_to_repair_in_our_header() {
    let (_, disk) = fresh_volume(512, CHEAP_PBKDFS[0]);
    let bench = Bench::new(&disk);
    let uuid = bench.cryptsetup("luksUUID disk");
    assert_eq!(uuid.trim(), find(&disk).unwrap().unwrap().uuid());
    bench.cryptsetup("repair disk");
    assert!(bench.disk() == disk);
}

#[test]
#[ignore = "needs cryptsetup"]
fn cryptsetup_adds_and_removes_keys_in_our_header() {
    let (volume, disk) = fresh_volume(512, CHEAP_PBKDFS[0]);
    let bench = Bench::new(&disk);
    bench.cryptsetup(&format!(
        "luksAddKey disk other-key --new-key-slot 31 {PBKDF2} \
         --keyslot-cipher aes-xts-plain64 --keyslot-key-size 256"
    ));
    assert_eq!(open(&bench.disk(), b"other").as_ref(), Ok(&volume));
    bench.cryptsetup("luksRemoveKey disk");
    assert_eq!(open(&bench.disk(), PASSPHRASE), Err(Error::WrongKey));
    assert_eq!(open(&bench.disk(), b"other"), Ok(volume));
}

#[test]
#[ignore = "needs cryptsetup"]
fn our_volume_is_refused_during_re_encryption_and_reads_the_same_after_it() {
    let (old, mut disk) = fresh_volume(512, CHEAP_PBKDFS[0]);
    encrypt(&old, &mut disk);
    let bench = Bench::new(&disk);
    bench.cryptsetup(&format!("{REENCRYPT} --init-only --sector-size 2048 {PBKDF2}"));
    assert_eq!(open(&bench.disk(), PASSPHRASE), Err(Error::Reencrypting));
    bench.cryptsetup(&format!("{REENCRYPT} --resume-only"));
    let new = open(&bench.disk(), PASSPHRASE).unwrap();
    assert!(new.key != old.key && new.sector_size == 2048);
    assert!(decrypt(&new, &bench.disk()) == plaintext());
}

#[test]
#[ignore = "needs cryptsetup"]
fn the_second_copy_is_found_at_every_offset() {
    for size in (14..=22).map(|power| 1 << power) {
        let options = format!("--luks2-metadata-size {size} --luks2-keyslots-size 256k");
        let mut disk = Bench::luks_format(&options).disk();
        let volume = open(&disk, PASSPHRASE).unwrap();
        disk[..4096].fill(0);
        assert_eq!(open(&disk, PASSPHRASE), Ok(volume), "{size}");
    }
}

#[test]
#[ignore = "needs cryptsetup"]
fn any_slot_opens_and_changes_with_each_hash_and_key_size() {
    let hashes = ["sha1", "sha224", "sha256", "sha384", "sha512", "ripemd160", "whirlpool"];
    for (version, slots) in [("luks1", 8), ("luks2", 32)] {
        for (hash, slot) in hashes.into_iter().zip((0..slots).rev()) {
            let bits = 256 << (slot % 2);
            let options = format!("--type {version} --hash {hash} -s {bits} --key-slot {slot}");
            let bench = Bench::luks_format(&options);
            bench.cryptsetup("luksDump disk --dump-volume-key --volume-key-file volume-key");
            let mut disk = bench.disk();
            let key = open(&disk, PASSPHRASE).unwrap().key;
            assert_eq!(*key, fs::read(bench.0.path().join("volume-key")).unwrap(), "{options}");

            change(&mut disk, &key, Some(b"new"), &[slot]).unwrap();
            bench.write("disk", &disk);
            bench.write("key", b"new");
            bench.cryptsetup("open --test-passphrase disk");
            assert!(bench.disk() == disk, "cryptsetup has mended {options}");
        }
    }
}

#[test]
#[ignore = "needs cryptsetup"]
fn cryptsetup_adds_keys_to_our_luks1_header_and_converts_it() {
    let (volume, disk) = luks1(DATA_SIZE);
    let bench = Bench::new(&disk);
    bench.cryptsetup("repair disk");
    assert!(bench.disk() == disk);
    bench.cryptsetup(&format!("luksAddKey disk other-key --new-key-slot 7 {PBKDF2}"));
    assert_eq!(open(&bench.disk(), b"other").as_ref(), Ok(&volume));
    bench.cryptsetup("convert disk --type luks2");
    assert_eq!(open(&bench.disk(), PASSPHRASE), Ok(volume));
}

#[test]
#[ignore = "needs cryptsetup"]
fn another_cipher_is_refused_by_name() {
    for version in ["luks1", "luks2"] {
        let options = format!("--type {version} --cipher aes-cbc-essiv:sha256 --key-size 256");
        assert_refused(&Bench::luks_format(&options).disk(), "cipher \"aes-cbc-essiv:sha256\"");
    }
}
