//! Slices, stripes and caches: together here, and each by itself below.

mod cache;
mod slice;
mod stripe;

use std::os::unix::fs::MetadataExt;

use vblk_testkit::{KIB, MIB, Signal, Stack, assert_says, noise};

use crate::reload::load;
use crate::{small, started};

/// [`crate::BARE`]'s disk on three members of 31 MiB each.
const STRIPE: &str = r#"
file.b = { path = "b.img", size = "32M" }
file.c = { path = "c.img", size = "32M" }
stripe.wide = { on = ["a", "b", "c"], chunk_size = "64K" }
disk.web.on = "wide"
"#;

const SLICE: &str = r#"
slice.part = { on = "a", offset = "4M", size = "16M" }
disk.web.on = "part"
"#;

const CACHE: &str = r#"
cache.hot = { on = "a", size = "4M" }
disk.web.on = "hot"
"#;

/// How much of a file is no hole.
fn allocated(stack: &Stack, file: &str) -> usize {
    usize::try_from(stack.open(file).metadata().unwrap().blocks()).unwrap() * 512
}

#[test]
fn a_load_on_all_three_notices_no_death() {
    let layers = "slice.part = { on = 'wide', offset = 1536 }\ncache.hot.on = 'part'";
    let mut stack = started(small(&[STRIPE, SLICE, CACHE, layers]));
    let load = load(&stack);
    for node in ["hot", "part", "wide"] {
        stack.kill(node);
        load.advance(200);
        stack.freeze_and_kill(node);
        load.advance(200);
    }
    let (_, model) = load.finish();
    assert_eq!(stack.stop(Signal::KILL).code, None);
    stack.up();
    model.verify(&stack.nbd("web.nbd").read(0, model.span()).unwrap());
}

#[test]
fn a_warm_request_calls_neither_slice_nor_stripe() {
    const SPAN: usize = 8 * MIB;
    let stack = started(small(&[STRIPE, SLICE, "slice.part.on = 'wide'"]));
    let (mut vhost, mut nbd) = (stack.vhost("web.vhost"), stack.nbd("web.nbd"));
    let calls = || ["part", "wide"].map(|node| stack.calls(node));
    let [slice, stripe] = calls();
    for offset in (0..SPAN).step_by(64 * KIB) {
        nbd.write(offset, &noise(1, 64 * KIB)).unwrap();
        nbd.read(offset, 64 * KIB).unwrap();
    }
    // One call leases 32 chunks, for reading or for writing.
    assert_eq!(calls(), [slice, stripe + 8]);
    for offset in (0..200).map(|index| index * 37 * 4 * KIB % (SPAN - MIB)) {
        vhost.write(offset, &[1; 96 * KIB]).unwrap();
        vhost.write_zeroes(offset, 4 * KIB, false).unwrap();
        assert_eq!(nbd.read(offset + 4 * KIB - 512, 1024).unwrap()[511..513], [0, 1]);
    }
    assert_eq!(calls(), [slice, stripe + 8]);
}

#[test]
fn a_pool_is_made_through_them_only_on_what_is_blank() {
    const POOL: &str = "snap.pool.volumes.v = '1M'\ndisk.web.on = 'pool/v'";
    for (layer, name) in [(SLICE, "part"), (STRIPE, "wide"), (CACHE, "hot")] {
        let on = format!("snap.pool.on = '{name}'");
        // Started once, so that nothing is fresh and the question goes down to the files.
        let mut blank = started(small(&[layer]));
        blank.down();
        [POOL, &on].into_iter().for_each(|change| blank.set(change));
        blank.up();
        assert!(blank.supervisor().stdout().contains("made a thin pool"));

        // The layer has only just been started, and must not pass for new.
        let mut used = started(small(&[layer]));
        used.nbd("web.nbd").write(9 * MIB + 64 * KIB, &noise(1, 512)).unwrap();
        [POOL, &on].into_iter().for_each(|change| used.set(change));
        used.refuses("reload", 1, &["other data", "vblk format pool"]);
        used.down();
        // A stripe's own headers move on at each start.
        let kept = if layer == STRIPE { MIB } else { 0 };
        let before = used.read("a.img");
        assert_says(&used.up_refused().fails(1), &["other data", "vblk format pool"]);
        assert!(used.read("a.img")[kept..] == before[kept..]);
        used.run(&format!("format {name} --yes")).ok();
        used.up();
        assert_eq!(used.nbd("web.nbd").read_all().unwrap(), [0; MIB]);
    }
}

#[test]
#[ignore = "needs nbdinfo"]
fn holes_show_through_a_slice_and_a_stripe() {
    let stack = started(small(&[STRIPE, SLICE, "slice.part.on = 'wide'"]));
    stack.nbd("web.nbd").write(MIB, &noise(1, 256 * KIB)).unwrap();
    let map = stack.tool("nbdinfo --map nbd+unix:///?socket=web.nbd").ok();
    assert_eq!(
        crate::unaligned(&map),
        "0 1048576 3 hole,zero 1048576 262144 0 data 1310720 15466496 3 hole,zero"
    );
}
