//! vblk and cryptsetup read each other's LUKS2 images, data included.
//!
//! cryptsetup's offline re-encryption works on plain files, so no device-mapper is needed.

use std::fs::File;

use vblk_testkit::{MIB, Stack, assert_same, noise};

use crate::{stack, up};

const HEADER: usize = 16 * MIB;
/// More than cryptsetup's own header, which is the least that it can shift data by.
const DATA: usize = 20 * MIB;
/// Only root can take cryptsetup's locks.
const REENCRYPT: &str =
    "cryptsetup reencrypt -q --disable-locks --force-offline-reencrypt --key-file disk.key";

fn config(crypt_keys: &str) -> String {
    let size = HEADER + DATA;
    format!(
        r#"
        file.image = {{ path = "disk.img", size = {size} }}
        disk.main = {{ on = "secret", nbd = "disk.nbd" }}

        [crypt.secret]
        on = "image"
        key_file = "disk.key"
        {crypt_keys}
        "#
    )
}

/// Decrypts the image in place, and gives its data.
fn decrypt(stack: &Stack) -> Vec<u8> {
    stack.tool(REENCRYPT).args("--decrypt --header old-header disk.img").ok();
    let mut image = stack.read("disk.img");
    image.truncate(DATA);
    image
}

fn cryptsetup_decrypts(sector_size: usize, pbkdf: &str) {
    let mut stack = up(&config(&format!("sector_size = {sector_size}\n{pbkdf}")));
    let mut nbd = stack.nbd("disk.nbd");
    assert_eq!(nbd.size(), DATA);
    let mut data = noise(1, DATA);
    for (index, piece) in data.chunks(MIB).enumerate() {
        nbd.write(index * MIB, piece).unwrap();
    }
    // Zeros are data like any other, and must be stored encrypted.
    nbd.zero(MIB + sector_size, 3 * MIB, true).unwrap();
    data[MIB + sector_size..][..3 * MIB].fill(0);
    drop(nbd);
    stack.down();

    let dump = stack.tool("cryptsetup luksDump --type luks2 disk.img").ok();
    assert!(dump.contains("cipher: aes-xts-plain64"), "{dump}");
    assert!(dump.contains(&format!("sector: {sector_size} [bytes]")), "{dump}");
    assert_same(&decrypt(&stack), &data, "what cryptsetup decrypted");
}

fn vblk_opens(sector_size: usize, pbkdf: &str) {
    // The config says nothing of the format: it all comes from the header.
    let mut stack = stack(&config(""));
    let mut data = noise(2, DATA);
    stack.write("disk.key", "the whole file is the passphrase,\nnewlines too\n");
    stack.write("disk.img", &data);
    let image = File::options().write(true).open(stack.path("disk.img")).unwrap();
    // cryptsetup needs twice the header's size as room, and leaves the other half at the end.
    image.set_len((DATA + 2 * HEADER) as u64).unwrap();
    let options = format!("--sector-size {sector_size} {pbkdf} disk.img");
    stack
        .tool(REENCRYPT)
        .args("--encrypt --type luks2 --reduce-device-size 32M")
        .args(&options)
        .ok();
    image.set_len((DATA + HEADER) as u64).unwrap();

    stack.up();
    let mut nbd = stack.nbd("disk.nbd");
    assert_same(&nbd.read_all().unwrap(), &data, "what vblk decrypted");

    // And back: the image is still cryptsetup's after vblk has written to it.
    let patch = noise(3, 9 * sector_size);
    nbd.write(5 * sector_size, &patch).unwrap();
    data[5 * sector_size..][..patch.len()].copy_from_slice(&patch);
    drop(nbd);
    stack.down();
    assert_same(&decrypt(&stack), &data, "what cryptsetup decrypted");
}

#[test]
#[ignore = "needs cryptsetup"]
fn cryptsetup_decrypts_what_vblk_wrote_in_512_byte_sectors() {
    cryptsetup_decrypts(512, "");
}

#[test]
#[ignore = "needs cryptsetup"]
fn cryptsetup_decrypts_what_vblk_wrote_in_4096_byte_sectors() {
    cryptsetup_decrypts(4096, r#"pbkdf = "pbkdf2""#);
}

#[test]
#[ignore = "needs cryptsetup"]
fn vblk_reads_what_cryptsetup_wrote_in_512_byte_sectors() {
    vblk_opens(512, "--pbkdf pbkdf2 --pbkdf-force-iterations 1000");
}

#[test]
#[ignore = "needs cryptsetup"]
fn vblk_reads_what_cryptsetup_wrote_in_4096_byte_sectors() {
    vblk_opens(4096, "--pbkdf argon2id --pbkdf-force-iterations 4 --pbkdf-memory 8192");
}
