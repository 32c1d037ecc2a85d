//! vblk, cryptsetup and QEMU read each other's LUKS images, data included.
//!
//! cryptsetup's offline re-encryption works on plain files, so no device-mapper is needed.

use std::fs::File;

use vblk_testkit::{Load, MIB, Process, Stack, assert_same, assert_says, noise};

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
        disk.main = {{ on = "secret", nbd = "disk.nbd", vhost_user = "disk.vhost" }}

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
    let mut stack = stack(&config(&format!("sector_size = {sector_size}\n{pbkdf}")));
    // A generated key would skip the usual hash.
    if pbkdf.is_empty() {
        stack.write("disk.key", "a few words");
    }
    stack.up();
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

const SECRET: &str = "--object secret,id=key,file=disk.key";

/// Runs a load on the stack, through a restart of crypt, and has QEMU decrypt the outcome.
fn qemu_reads_what_a_load_wrote(mut stack: Stack) {
    let load = Load::start(stack.vhost("disk.vhost"), 1, 8, 4 * MIB);
    load.advance(200);
    stack.kill("secret");
    load.advance(200);
    let (_, model) = load.finish();
    stack.down();
    let source = "--image-opts driver=luks,key-secret=key,file.filename=disk.img";
    stack.tool(&format!("qemu-img convert {SECRET} {source} -O raw out.img")).ok();
    model.verify(&stack.read("out.img")[..model.span()]);
}

#[test]
#[ignore = "needs qemu-img"]
fn qemu_reads_the_luks1_volume_that_vblk_made() {
    let mut stack = up(&config("format = 'luks1'"));
    assert!(stack.supervisor().stdout().contains("made a LUKS1 header"));
    assert_eq!(stack.nbd("disk.nbd").size(), HEADER + DATA - 2 * MIB);
    qemu_reads_what_a_load_wrote(stack);
}

#[test]
#[ignore = "needs qemu-img"]
fn vblk_serves_the_volumes_that_qemu_made() {
    for options in [
        "cipher-alg=aes-256",
        "cipher-alg=aes-128,hash-alg=sha1",
        "hash-alg=sha512,ivgen-alg=plain64,ivgen-hash-alg=sha256",
        "hash-alg=ripemd160",
    ] {
        let (mut stack, data) = (stack(&config("")), noise(4, 4 * MIB));
        stack.write("disk.key", "from QEMU");
        stack.write("in.img", &data);
        let options = format!("-O luks -o key-secret=key,iter-time=10,{options}");
        stack.tool(&format!("qemu-img convert {SECRET} {options} in.img disk.img")).ok();
        stack.up();
        assert_same(&stack.nbd("disk.nbd").read_all().unwrap(), &data, &options);
        stack.write("new.key", "from vblk");
        let new = format!("--new-key-file {}", stack.path("new.key").display());
        stack.run(&format!("crypt change-key secret --pbkdf-force-iterations 1000 {new}")).ok();
        stack.rename("new.key", "disk.key");
        qemu_reads_what_a_load_wrote(stack);
    }
}

#[test]
#[ignore = "needs cryptsetup"]
fn each_kind_of_volume_serves_a_load_and_keeps_it() {
    let pbkdf2 = "--pbkdf pbkdf2 --pbkdf-force-iterations 1000";
    let argon2 = "--pbkdf-force-iterations 4 --pbkdf-memory 64";
    for (options, is_damaged) in [
        (format!("--type luks1 -s 256 -h sha1 -S 6 {pbkdf2}"), false),
        (format!("--type luks1 -s 512 -h whirlpool -S 7 --align-payload 4099 {pbkdf2}"), false),
        (format!("-s 256 -h sha512 -S 31 --sector-size 4096 {pbkdf2}"), true),
        (format!("-s 512 -h ripemd160 -S 9 --sector-size 512 --pbkdf argon2i {argon2}"), false),
        (format!("-s 256 -h sha384 --sector-size 512 --pbkdf argon2id {argon2}"), true),
    ] {
        let mut stack = stack(&config(""));
        stack.write("disk.key", "from cryptsetup");
        File::create(stack.path("disk.img")).unwrap().set_len((HEADER + DATA) as u64).unwrap();
        stack
            .tool("cryptsetup luksFormat -q --disable-locks disk.img disk.key")
            .args(&options)
            .ok();
        if is_damaged {
            stack.write_at("disk.img", 0, &noise(5, 8192));
        }
        stack.up();
        let load = Load::start(stack.vhost("disk.vhost"), 2, 8, 4 * MIB);
        load.advance(300);
        let (_, model) = load.finish();
        stack.restart();
        model.verify(&stack.nbd("disk.nbd").read(0, model.span()).unwrap());
    }
}

#[test]
#[ignore = "needs cryptsetup and sfdisk"]
fn a_former_luks2_disk_with_partitions_or_swap_is_refused_as_cryptsetup_refuses_it() {
    for (command, found) in [
        ("echo ,,L | sfdisk --wipe never disk.img", "a partition table"),
        ("echo label: gpt | sfdisk --wipe never disk.img", "a GPT partition table"),
        (
            "truncate -s 8M new && mkswap new && dd if=new of=disk.img bs=4K count=1 conv=notrunc",
            "swap",
        ),
        (
            "truncate -s 8M new && mke2fs new && dd if=new of=disk.img bs=4K count=1 conv=notrunc",
            "ext4",
        ),
    ] {
        let mut stack = up(&config(""));
        let second_copy = stack.read_at("disk.img", 16 << 10, 16 << 10);
        stack.down();
        stack.write_at("disk.img", 0, &[0; 4096]);
        Process::spawn(&mut crate::manual::shell(&stack, command)).wait().ok();
        // A GPT's empty entries reach into it.
        stack.write_at("disk.img", 16 << 10, &second_copy);
        let test = "cryptsetup open --disable-locks --test-passphrase --key-file disk.key disk.img";
        assert_says(&stack.tool(test).run().stderr, &["ambiguous signatures"]);
        stack.refuses("up", 1, &[found, "what is left of a LUKS2 header"]);
    }
}
