//! The full stack through the harness's own vhost-user and NBD clients, which need no tools.

mod network;
mod writers;

use vblk_testkit::{KIB, Load, MIB, assert_same, assert_says, noise};

use crate::{CRYPT, FULL_STACK, SNAP, small, started, up};

#[test]
fn each_front_end_reads_what_the_other_wrote() {
    let stack = up(FULL_STACK);
    let (mut vhost, mut nbd) = (stack.vhost("web.vhost"), stack.nbd("web.nbd"));
    // The volume, less the LUKS2 header.
    assert_eq!((vhost.size(), nbd.size()), (112 * MIB, 112 * MIB));

    let (first, second) = (noise(1, 2 * MIB + 512), noise(2, 4608));
    vhost.write(512, &first).unwrap();
    vhost.flush().unwrap();
    assert_same(&nbd.read(512, first.len()).unwrap(), &first, "NBD's read");

    let end = nbd.size() - second.len();
    nbd.write(end, &second).unwrap();
    nbd.flush().unwrap();
    assert_same(&vhost.read(end, second.len()).unwrap(), &second, "vhost-user's read");
}

#[test]
fn zeroing_is_exact_and_a_discard_spares_its_neighbours() {
    let stack = up(FULL_STACK);
    let (mut vhost, mut nbd) = (stack.vhost("web.vhost"), stack.nbd("web.nbd"));
    let mut want = noise(3, 6 * MIB);
    vhost.write(0, &want).unwrap();

    // Each range has whole clusters and ragged ends.
    let (at, len) = (|index| index * MIB + 512, 200 * KIB + 512);
    vhost.write_zeroes(at(0), len, true).unwrap();
    vhost.write_zeroes(at(1), len, false).unwrap();
    nbd.zero(at(2), len, true).unwrap();
    nbd.zero(at(3), len, false).unwrap();
    vhost.discard(at(4), len).unwrap();
    nbd.trim(at(5), len).unwrap();

    let mut got = vhost.read(0, want.len()).unwrap();
    (0..6).for_each(|index| want[at(index)..][..len].fill(0));
    // What was discarded may read as anything.
    (4..6).for_each(|index| got[at(index)..][..len].fill(0));
    assert_same(&got, &want, "the disk");
}

#[test]
fn a_deep_random_load_reads_back_right_also_after_a_restart() {
    let mut stack = up(FULL_STACK);
    let load = Load::start(stack.vhost("web.vhost"), 4, 32, 32 * MIB);
    load.advance(10_000);
    let (_, model) = load.finish();

    stack.restart();
    model.verify(&stack.vhost("web.vhost").read(0, model.span()).unwrap());
}

#[test]
#[ignore = "needs qemu-img 8.2 and nbdinfo"]
fn nbd_tools_get_extended_headers_and_fast_zero() {
    const URI: &str = "nbd+unix:///?socket=web.nbd";
    for (layer, is_fast) in [(SNAP, true), (CRYPT, false)] {
        let stack = started(small(&[layer]));
        let offer = stack.tool("nbdinfo --can fast-zero").arg(URI).run();
        assert_eq!(offer.code, Some(if is_fast { 0 } else { 2 }));
        let mut nbd = stack.nbd("web.nbd");
        let zeroed = nbd.request(vblk_testkit::Nbd::WRITE_ZEROES, 16, 0, MIB, &[]);
        assert_eq!(zeroed.err().and_then(|it| it.raw_os_error()), (!is_fast).then_some(95));
        drop(nbd);

        stack.write("image", [noise(1, MIB), vec![0; 15 * MIB]].concat());
        stack.tool("qemu-img convert -n -O raw image").arg(URI).ok();
        stack.tool("qemu-img compare image").arg(URI).ok();
        let map = stack
            .tool("qemu-img -T nbd_receive_reply_chunk_header map --output=json")
            .arg(URI)
            .run();
        assert_says(&map.stderr, &["block status (64-bit)"]);
        assert_eq!(map.stdout.contains(r#""zero": true"#), is_fast, "{map:?}");
    }
}

/// Like cloud-hypervisor, libblkio opens no channel for news. Unlike that, it asks again.
#[test]
fn a_vmm_that_takes_no_news_learns_of_a_grow_whenever_it_asks() {
    let stack = started(small(&[]));
    let mut vhost = stack.vhost("web.vhost");
    assert_eq!(vhost.size(), 32 * MIB);
    stack.set("file.a.size = '64M'");
    stack.run("reload").ok();
    assert_eq!(vhost.size(), 64 * MIB);
    vhost.write(63 * MIB, &[1; 512]).unwrap();
}
