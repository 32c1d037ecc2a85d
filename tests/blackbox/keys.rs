//! Each key of `[file]`, `[crypt]` and `[disk]` does what docs/config.md says. Those of `[snap]`
//! and `[mirror]` are tested in their own modules, and `serial` by a guest.

use std::io::ErrorKind::{ConnectionReset, InvalidInput, PermissionDenied, UnexpectedEof};
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;
use vblk_testkit::{
    KIB, Load, MIB, Nbd, Stack, Vhost, assert_same, assert_says, noise, reserve_port,
};

use crate::snap::pool;
use crate::{CRYPT, FILLED, assert_filled, fill, plain_stack, small, started, used};

#[test]
fn allow_admits_the_listed_addresses_only() {
    let (address, _reserved) = reserve_port();
    let mut stack = started(small(&[&format!("disk.web.nbd = '{address}'")]));
    assert_says(&stack.supervisor().stdout(), &[&format!("nbd://{address}/web")]);
    let admits = |host| match Nbd::connect_tcp(Ipv4Addr::new(127, 0, 0, host), address, "web") {
        Ok(mut nbd) => nbd.read(0, 512).is_ok(),
        Err(error) if matches!(error.kind(), UnexpectedEof | ConnectionReset) => false,
        Err(error) => panic!("{error}"),
    };
    assert_eq!([1, 2, 3, 9].map(admits), [true; 4]);

    stack.set("disk.web.allow = ['127.0.0.2/32', '127.0.0.8/29']");
    stack.restart();
    assert_eq!([1, 2, 3, 9].map(admits), [false, true, false, true]);
    stack.wait_for_log(&["127.0.0.1 is not in"]);
}

#[test]
fn block_size_is_offered_and_enforced_and_rounds_the_size_down() {
    let stack = started(small(&["disk.web.block_size = 4096", "file.a.size = '1025K'"]));
    let (vhost, mut nbd) = (stack.vhost("web.vhost"), stack.nbd("web.nbd"));
    assert_eq!((vhost.block_size(), vhost.size(), nbd.size()), (4096, MIB, MIB));
    assert_eq!(nbd.write(512, &[1; 512]).unwrap_err().kind(), InvalidInput);
    nbd.write(4096, &[1; 4096]).unwrap();
}

#[test]
fn sector_size_is_the_least_block_size_and_is_fixed_by_the_header() {
    let mut stack = used(small(&[CRYPT, "crypt.secret.sector_size = 2048"]));
    stack.set("crypt.secret.sector_size = 4096");
    stack.refuses("up", 1, &[r#"crypt "secret""#, "sector_size = 4096", "made with 2048"]);

    stack.unset("crypt.secret.sector_size");
    stack.set("disk.web.block_size = 512");
    stack.refuses("up", 1, &[r#"disk "web""#, "block_size = 512", "2048-byte blocks of secret"]);

    stack.unset("disk.web.block_size");
    stack.up();
    assert_eq!(stack.vhost("web.vhost").block_size(), 2048);
    assert_filled(&stack, 1);
}

#[test]
fn queues_limits_what_a_guest_is_offered() {
    assert_eq!(started(small(&[])).vhost("web.vhost").max_queues(), 256);
    assert_eq!(started(small(&["disk.web.queues = 3"])).vhost("web.vhost").max_queues(), 3);
}

fn assert_read_only(stack: &Stack) {
    let mut nbd = stack.nbd("web.nbd");
    assert!(nbd.is_read_only());
    let results =
        stack.unchanged_by(|| [nbd.write(0, &[1; 512]), nbd.trim(0, MIB), nbd.zero(0, MIB, true)]);
    assert_eq!(results.map(|result| result.unwrap_err().kind()), [PermissionDenied; 3]);
    assert_filled(stack, 1);

    assert!(Vhost::connect(&stack.path("web.vhost")).is_err(), "a guest is offered writes");
    let mut vhost = Vhost::connect_read_only(&stack.path("web.vhost")).unwrap();
    assert_same(&vhost.read(0, FILLED).unwrap(), &noise(1, FILLED), "the guest's read");
}

#[test]
fn a_read_only_disk_refuses_every_kind_of_write() {
    let stack = used(plain_stack());
    stack.set("disk.web.read_only = true");
    assert_read_only(&started(stack));
}

#[test]
fn a_read_only_file_is_opened_so_and_makes_all_above_it_read_only() {
    let stack = used(plain_stack());
    stack.set("file.a.read_only = true\nfile.b.read_only = true");
    let stack = started(stack);
    let flags = stack.proc("router").open_flags(&stack.path("a.img")).unwrap();
    assert_eq!(flags & OFlags::RWMODE, OFlags::RDONLY);
    assert_read_only(&stack);
    stack.refuses("snap create pool/web@now", 1, &["read-only"]);
}

#[test]
fn direct_bypasses_the_page_cache_even_for_misaligned_guest_buffers() {
    // The temporary folder may be a tmpfs, which has no direct I/O to speak of.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let image = folder.path().join("a.img");
    let mut stack = started(small(&[&format!("file.a = {{ path = {image:?}, direct = true }}")]));
    assert!(stack.proc("router").open_flags(&image).unwrap().contains(OFlags::DIRECT));

    for (seed, skew) in [(1, 0), (2, 1), (3, 512)] {
        let load = Load::start(stack.vhost("web.vhost").misaligned(skew), seed, 8, 4 * MIB);
        load.advance(300);
        let (_, model) = load.finish();
        model.verify(&std::fs::read(&image).unwrap()[..model.span()]);
    }
    fill(&stack, 4);
    stack.restart();
    assert_filled(&stack, 4);
}

#[test]
fn an_image_format_is_refused_if_name_and_content_agree_unless_declared_raw() {
    for (format, magic) in [("qcow2", &b"QFI\xfb"[..]), ("vmdk", b"KDMV"), ("vhdx", b"vhdxfile")] {
        let (name, mut image) = (format!("guest.{format}"), magic.to_vec());
        image.resize(MIB, 0);
        let with = |name: &str, content: &[u8]| {
            let stack = small(&[&format!("file.a = {{ path = '{name}', size = '1M' }}")]);
            stack.write(name, content);
            stack
        };
        let serves = |stack| started(stack).nbd("web.nbd").read_all().unwrap();

        let stack = with(&name, &image);
        stack.refuses("up", 1, &[&name, &format!("qemu-img convert -f {format} -O raw")]);
        stack.set("file.a.format = 'raw'");
        assert!(serves(stack) == image);
        // A guest can write any magic to a raw disk.
        assert!(serves(with("guest.img", &image)) == image);
        assert!(serves(with(&name, &noise(1, MIB))) == noise(1, MIB));
    }
}

#[test]
fn discards_pass_crypt_only_with_allow_discards() {
    for (allowed, left) in [(false, FILLED), (true, FILLED - 512 * KIB)] {
        let stack = plain_stack();
        stack.set(&format!("crypt.secret.allow_discards = {allowed}"));
        let stack = started(stack);
        fill(&stack, 1);
        stack.nbd("web.nbd").trim(MIB, 512 * KIB).unwrap();
        assert_eq!(pool(&stack)["volumes"][0]["mapped"], left);
    }
}

#[test]
fn generated_keys_are_private_random_and_announced() {
    let keys = [(); 2].map(|()| {
        let stack = started(small(&[CRYPT]));
        assert_eq!(stack.path("web.key").metadata().unwrap().mode() & 0o777, 0o600);
        stack.wait_for_log(&["back up", "web.key"]);
        stack.read("web.key")
    });
    assert!(keys[0].len() >= 32 && keys[0] != keys[1]);
}

#[test]
fn crypt_opens_on_a_size_that_is_no_multiple_of_its_sectors() {
    for (sector, block) in [(512, 512), (512, 4096), (4096, 4096)] {
        let keys = format!("crypt.secret.sector_size = {sector}\ndisk.web.block_size = {block}");
        let mut stack = small(&[CRYPT, &keys]);
        stack.unset("file.a.size");
        stack.write("a.img", []);
        stack.open("a.img").set_len((20 * MIB + 1536 + 100) as u64).unwrap();
        stack.up();
        let (mut nbd, last) = (stack.nbd("web.nbd"), noise(1, block));
        // The file is rounded up to whole sectors of 512 bytes.
        assert_eq!(nbd.size(), 4 * MIB + 2048 / block * block);
        let end = nbd.size() - block;
        nbd.write(end, &last).unwrap();
        stack.restart();
        assert_eq!(stack.nbd("web.nbd").read(end, block).unwrap(), last);
    }
}
